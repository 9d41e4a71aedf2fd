// Package testcaddy runs Caddy in a test's own process, on a clock that the test
// sets. Caddy has one config at a time, so such tests do not run in parallel.
//
// It does not import the module, so that the module's own tests can use it.
package testcaddy

import (
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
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

// Epoch is the time at which each test starts. It is midnight, so that counters'
// buckets start with the test.
var Epoch = time.Date(2025, 4, 18, 0, 0, 0, 0, time.UTC)

var now atomic.Int64

// Main runs a package's tests on the clock that At sets.
func Main(m *testing.M) {
	clock.Injected = now.Load
	testserver.Main(m)
}

// Fixture is Caddy with one listener.
type Fixture struct {
	testing.TB
	Dir     string
	Address string
	Store   string        // the body of the global option
	Options string        // more global options
	Proxies string        // the server's options about whom to trust
	Dump    func() string // describes what the shared store holds
	Server  *caddyhttp.Server
}

// New returns a fixture that has no config yet, and stops Caddy when the test ends.
func New(t testing.TB) *Fixture {
	// Caddy may still be cleaning its storage when a short test ends, which would fail t.TempDir.
	f := &Fixture{TB: t, Dir: testserver.Dir(t), Address: testserver.Address(testserver.Port(t)), Dump: func() string { return "" }}
	f.Proxies = "trusted_proxies static 10.0.0.1/32\ntrusted_proxies_strict"
	f.At(0)
	f.useNewDataDirectory()
	return f
}

func (f *Fixture) useNewDataDirectory() {
	f.Setenv("XDG_DATA_HOME", testserver.Dir(f))
	f.Cleanup(f.Stop) // it saves as it stops
}

// Saved returns the default directory of the zones' files.
func (*Fixture) Saved() string { return filepath.Join(caddy.AppDataDir(), "sliding_ratelimit") }

// At sets the clock of every zone and store.
func (f *Fixture) At(sinceEpoch time.Duration) { now.Store(Epoch.Add(sinceEpoch).UnixMilli()) }

// Stop unloads the config.
func (f *Fixture) Stop() {
	if err := caddy.Stop(); err != nil {
		f.Error(err)
	}
}

// EveryStore runs the cases against each store.
func EveryStore(t *testing.T, cases map[string]func(f *Fixture)) {
	run := func(store string, use func(f *Fixture)) {
		t.Run(store, func(t *testing.T) {
			for _, name := range slices.Sorted(maps.Keys(cases)) {
				t.Run(name, func(t *testing.T) {
					f := New(t)
					use(f)
					cases[name](f)
				})
			}
		})
	}
	run("memory", func(*Fixture) {})
	run("redis", (*Fixture).useRedis)
	run("postgres", (*Fixture).usePostgres)
}

// upkeep matches the stored keys that say nothing of any client.
var upkeep = regexp.MustCompile(`:\.(probe|commit|marker|overrides):`)

func (f *Fixture) useRedis() {
	server, prefix := testserver.SharedRedis(f), testserver.Namespace()
	f.Store = fmt.Sprintf("redis %s {\nprefix %s\ntimeout 20s\n}\non_error deny", server.KeepingKeys(), prefix)
	f.Dump = func() string {
		return strings.Join(slices.DeleteFunc(server.Keys(prefix+":v1:*"), func(key string) bool { return upkeep.MatchString(key) }), " ")
	}
	f.Cleanup(f.Stop) // while it can still reach the server
}

func (f *Fixture) usePostgres() {
	server, table := testserver.SharedPostgres(f), testserver.Namespace()
	f.Store = fmt.Sprintf("postgres %s {\ntable %s\ntimeout 20s\n}\non_error deny", server.URL, table)
	f.Dump = func() string {
		server.Await(table, "SELECT to_regclass('"+table+"')")
		return server.Query("SELECT string_agg(key, ' ') FROM " + table + " WHERE key !~ '" + upkeep.String() + "'")
	}
}

// Site returns a site block for the host, or for any host.
func (f *Fixture) Site(host, directives string) string {
	_, port, _ := net.SplitHostPort(f.Address)
	return fmt.Sprintf("http://%s:%s {\n%s\n}\n", host, port, directives)
}

// Adapt returns the JSON of a Caddyfile with the given sites.
func (f *Fixture) Adapt(sites string) []byte {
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
	%s`, f.Dir, f.Proxies, f.Store, f.Options, sites), nil)
	if err != nil {
		f.Fatal(err)
	}
	return config
}

// LoadJSON starts or reloads Caddy.
func (f *Fixture) LoadJSON(config []byte) {
	f.Helper()
	if err := caddy.Load(config, true); err != nil {
		f.Fatal(err)
	}
	httpApp, _ := caddy.ActiveContext().App("http")
	f.Server = httpApp.(*caddyhttp.App).Servers["srv0"]
}

// LoadSites serves the given site blocks.
func (f *Fixture) LoadSites(sites string) { f.Helper(); f.LoadJSON(f.Adapt(sites)) }

// Load serves the directives for any host. Where none answers, Caddy says 200.
func (f *Fixture) Load(directives string) { f.Helper(); f.LoadSites(f.Site("", directives)) }

// WithRoutes returns a config with routes written in JSON.
func (f *Fixture) WithRoutes(routes string) []byte {
	return []byte(strings.Replace(string(f.Adapt(f.Site("", "abort"))), `[{"handle":[{"abort":true,"handler":"static_response"}]}]`, routes, 1))
}

// OnAnotherNode carries on with nothing but what a shared store holds.
func (f *Fixture) OnAnotherNode(directives string) {
	f.Helper()
	if f.Store != "" {
		f.Stop()
		f.useNewDataDirectory()
	}
	f.Load(directives)
}

// Backend starts an upstream, and returns the directive that proxies to it.
func (f *Fixture) Backend(handler http.HandlerFunc) string {
	upstream := httptest.NewServer(handler)
	f.Cleanup(upstream.Close)
	return "reverse_proxy " + upstream.Listener.Addr().String()
}

// Equal compares values as they print.
func Equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %v; want %v", what, got, want)
	}
}
