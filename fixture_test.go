package slidingratelimit

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// These tests run Caddy in this process, on a clock that they set. Caddy has
// one config at a time, so they do not run in parallel.

var (
	now atomic.Int64

	// epoch is midnight, so that counters' buckets start with each test.
	epoch = time.Date(2025, 4, 18, 0, 0, 0, 0, time.UTC).UnixMilli()
)

func TestMain(m *testing.M) {
	clock.Injected, testPrelude = now.Load, testserver.KeepKeys
	m.Run()
}

func at(sinceEpoch time.Duration) { now.Store(epoch + sinceEpoch.Milliseconds()) }

// fixture is Caddy with one listener.
type fixture struct {
	*testing.T
	dir     string
	address string
	store   string        // the body of the global option
	options string        // more global options
	proxies string        // the server's options about whom to trust
	dump    func() string // describes what the shared store holds
	server  *caddyhttp.Server
	app     *slowBackend // the backend of a recipe
}

func newFixture(t *testing.T) *fixture {
	at(0)
	// Caddy may still be cleaning its storage when a short test ends, which would fail t.TempDir.
	f := &fixture{T: t, dir: testserver.Dir(t), address: testserver.Address(testserver.Port(t)), dump: func() string { return "" }}
	f.proxies = "trusted_proxies static 10.0.0.1/32"
	t.Cleanup(f.stop)
	return f
}

func (f *fixture) stop() {
	if err := caddy.Stop(); err != nil {
		f.Error(err)
	}
}

// everyStore runs the cases against each store, with one server for them all.
func everyStore(t *testing.T, cases map[string]func(f *fixture)) {
	run := func(t *testing.T, prepare func(f *fixture, namespace string)) {
		for i, name := range slices.Sorted(maps.Keys(cases)) {
			t.Run(name, func(t *testing.T) {
				f := newFixture(t)
				prepare(f, fmt.Sprint("case", i))
				cases[name](f)
			})
		}
	}
	t.Run("memory", func(t *testing.T) { run(t, func(*fixture, string) {}) })
	t.Run("redis", func(t *testing.T) {
		server := testserver.StartRedis(t)
		run(t, func(f *fixture, namespace string) {
			f.store = fmt.Sprintf("redis %s {\nprefix %s\ntimeout 20s\n}\non_error deny", server.Address, namespace)
			f.dump = func() string {
				keys := server.Client.Keys(t.Context(), namespace+":v1:*").Val()
				return strings.Join(slices.DeleteFunc(keys, func(key string) bool { return strings.Contains(key, ".probe") }), " ")
			}
		})
	})
	t.Run("postgres", func(t *testing.T) {
		server := testserver.StartPostgres(t)
		run(t, func(f *fixture, namespace string) {
			f.store = fmt.Sprintf("postgres %s {\ntable %s\ntimeout 20s\n}\non_error deny", server.URL, namespace)
			f.dump = func() string {
				server.Await(namespace, "SELECT to_regclass('"+namespace+"')")
				return server.Query("SELECT string_agg(key, ' ') FROM " + namespace + " WHERE key NOT LIKE '%.probe%'")
			}
		})
	})
}

// site returns a site block for the host, or for any host.
func (f *fixture) site(host, directives string) string {
	_, port, _ := net.SplitHostPort(f.address)
	return fmt.Sprintf("http://%s:%s {\n%s\n}\n", host, port, directives)
}

func (f *fixture) adapt(sites string) []byte {
	f.Helper()
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt(fmt.Appendf(nil, `{
		admin off
		persist_config off
		default_bind 127.0.0.1
		storage file_system %[1]s
		log {
			output file %[1]s/log
			format json
		}
		servers {
			protocols h1 h2c
			%s
		}
		sliding_ratelimit {
			%s
		}
		%s
	}
	%s`, f.dir, f.proxies, f.store, f.options, sites), nil)
	if err != nil {
		f.Fatal(err)
	}
	return config
}

func (f *fixture) loadJSON(config []byte) {
	f.Helper()
	if err := caddy.Load(config, true); err != nil {
		f.Fatal(err)
	}
	httpApp, _ := caddy.ActiveContext().App("http")
	f.server = httpApp.(*caddyhttp.App).Servers["srv0"]
}

func (f *fixture) loadSites(sites string) { f.Helper(); f.loadJSON(f.adapt(sites)) }

// load serves the directives for any host. Where none answers, Caddy says 200.
func (f *fixture) load(directives string) { f.Helper(); f.loadSites(f.site("", directives)) }

// withRoutes returns a config with routes written in JSON.
func (f *fixture) withRoutes(routes string) []byte {
	return []byte(strings.Replace(string(f.adapt(f.site("", "abort"))), `[{"handle":[{"abort":true,"handler":"static_response"}]}]`, routes, 1))
}

// onAnotherNode carries on with nothing but what a shared store holds.
func (f *fixture) onAnotherNode(directives string) {
	f.Helper()
	if f.store != "" {
		f.stop()
	}
	f.load(directives)
}

// backend starts an upstream, and returns the directive that proxies to it.
func (f *fixture) backend(handler http.HandlerFunc) string {
	upstream := httptest.NewServer(handler)
	f.Cleanup(upstream.Close)
	return "reverse_proxy " + upstream.Listener.Addr().String()
}

// newRequest takes headers as names and values in turn. The name "from" sets
// the peer's address.
func newRequest(target string, headers ...string) *http.Request {
	method, path, explicit := strings.Cut(target, " ")
	if !explicit {
		method, path = http.MethodGet, target
	}
	r := httptest.NewRequest(method, path, nil)
	for pair := range slices.Chunk(headers, 2) {
		if pair[0] == "from" {
			r.RemoteAddr = net.JoinHostPort(pair[1], "1234")
		} else {
			r.Header.Add(pair[0], pair[1])
		}
	}
	return r
}

// answer is a recorded response.
type answer struct {
	*httptest.ResponseRecorder
	t *testing.T
}

func (f *fixture) serve(r *http.Request) answer {
	recorder := httptest.NewRecorder()
	f.server.ServeHTTP(recorder, r)
	return answer{recorder, f.T}
}

func (f *fixture) get(target string, headers ...string) answer {
	return f.serve(newRequest(target, headers...))
}

// expect sends requests one after another, as many as the statuses in want:
// "200*3 429" is four.
func (f *fixture) expect(want, target string, headers ...string) answer {
	f.Helper()
	return f.expectOf(want, func() *http.Request { return newRequest(target, headers...) })
}

func (f *fixture) expectOf(want string, request func() *http.Request) (last answer) {
	f.Helper()
	for word := range strings.FieldsSeq(want) {
		status, times := 0, 1
		_, _ = fmt.Sscanf(word, "%d*%d", &status, &times)
		for i := range times {
			r := request()
			if last = f.serve(r); last.Code != status {
				f.Fatalf("%.60s %.60q: request %d of %s in %q got %d %v", r.URL, r.Header, i+1, word, want, last.Code, last.Header())
			}
		}
	}
	return last
}

// has checks fields as they were when the response began. Several lines are
// joined by " | ", and "" means none.
func (a answer) has(namesAndValues ...string) answer {
	a.t.Helper()
	for pair := range slices.Chunk(namesAndValues, 2) {
		if got := strings.Join(a.Result().Header.Values(pair[0]), " | "); got != pair[1] {
			a.t.Errorf("%s is %q; want %q", pair[0], got, pair[1])
		}
	}
	return a
}

func (a answer) says(want string) answer {
	a.t.Helper()
	if got := a.Body.String(); got != want {
		a.t.Errorf("the body is %s; want %s", got, want)
	}
	return a
}

// parallel sends n requests at once. The function that it returns waits for
// them and counts their statuses.
func (f *fixture) parallel(n int, target string) (wait func() map[int]int) {
	statuses := map[int]int{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			status := f.get(target).Code
			mu.Lock()
			defer mu.Unlock()
			statuses[status]++
		})
	}
	return func() map[int]int { wg.Wait(); return statuses }
}

// logged counts the log's messages that contain text.
func (f *fixture) logged(text string) (n int) {
	log, _ := os.ReadFile(filepath.Join(f.dir, "log"))
	for line := range strings.Lines(string(log)) {
		var entry struct{ Msg string }
		if json.Unmarshal([]byte(line), &entry) == nil && strings.Contains(entry.Msg, text) {
			n++
		}
	}
	return n
}

// metric returns the value of the module's series that has all these label values.
func (f *fixture) metric(name string, labels ...string) (value float64) {
	ctx := caddy.ActiveContext()
	families, err := ctx.GetMetricsRegistry().Gather()
	if err != nil {
		f.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			missing := slices.Clone(labels)
			for _, label := range m.GetLabel() {
				missing = slices.DeleteFunc(missing, func(want string) bool { return want == label.GetValue() })
			}
			if family.GetName() == "caddy_sliding_ratelimit_"+name && len(missing) == 0 {
				value += cmp.Or(m.GetCounter().GetValue(), m.GetGauge().GetValue())
			}
		}
	}
	return value
}

// series counts the module's.
func (f *fixture) series() (n int) {
	ctx := caddy.ActiveContext()
	families, _ := ctx.GetMetricsRegistry().Gather()
	for _, family := range families {
		if strings.HasPrefix(family.GetName(), "caddy_sliding_ratelimit_") {
			n += len(family.GetMetric())
		}
	}
	return n
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %v; want %v", what, got, want)
	}
}

// basicAuth admits ada and bob, both with the password "right".
const basicAuth = `basic_auth {
	ada $2a$04$GljasfuLrj1ExMG3/dzfaemvKr5W31.lAWILMBJFCyamE3LjHt4Bm
	bob $2a$04$GljasfuLrj1ExMG3/dzfaemvKr5W31.lAWILMBJFCyamE3LjHt4Bm
}
`

func login(user, password string) []string {
	r := http.Request{Header: http.Header{}}
	r.SetBasicAuth(user, password)
	return []string{"Authorization", r.Header.Get("Authorization")}
}
