package integration

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestConcurrentRates(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"beside a window": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("api", "2/concurrent 100/1m", algorithm, "ban 1h", "response problem") + b.proxy)
			f.Expect("200", "/").Has("RateLimit-Policy", `"api";q=100;w=60, "api_concurrent";q=2;qu="concurrent-requests"`, "RateLimit-Limit", "100", "RateLimit-Remaining", "99")
			finish := b.hold(2, "/?hold")
			refusal := f.Expect("429*3", "/").Has("Retry-After", "1", "RateLimit", `"api_concurrent";r=0;t=1`, "RateLimit-Limit", "2", "RateLimit-Remaining", "0")
			equal(f, "the violated policy is named", strings.Contains(refusal.Body.String(), `["api_concurrent"]`), true)
			f.Expect("200", "/", "from", "192.0.2.2")
			equal(f, "running, refusals and lines", fmt.Sprint(f.Metric("running_requests"), f.Metric("refusals_total", "concurrent"), f.Logged("key refused")), "2 3 0")
			equal(f, "the window in top", f.zone("api").Reporter.Top(1)[0].Window, "concurrent")
			finish()
			f.Expect("200", "/").Has("RateLimit-Remaining", "96")
		},
		"alone, and then before another zone": func(f *fixture, algorithm string) {
			f.Load(zoneOf("slots", "1/concurrent", algorithm, "cost 5") + "handle /both {\n" + zoneOf("window", "2/1m") + "}")
			f.Expect("200*3", "/").Has("RateLimit", `"slots_concurrent";r=0;t=0`, "RateLimit-Limit", "1", "RateLimit-Remaining", "0")
			f.Expect("200", "/both").Has("RateLimit-Limit", "2", "RateLimit-Remaining", "1")
			f.Expect("200 429*2", "/both").Has("Retry-After", "60")
			f.Expect("200", "/")
			equal(f, "whether anything is stored for the slots", strings.Contains(f.Dump(), "slots"), false)
		},
		"in plans, across a reload": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := func(pro string) string {
				return zoneOf("api", "1/concurrent", algorithm, "plan {query.plan} {\npro "+pro+"\nbulk 9/1m\n}") + b.proxy
			}
			f.Load(site("2/concurrent"))
			finish := b.hold(2, "/?hold&plan=pro")
			f.Expect("429", "/")
			f.Expect("429", "/?plan=pro")
			f.Expect("200", "/?plan=bulk").Has("RateLimit-Policy", `"api";q=9;w=60`)
			f.Load(site("3/concurrent"))
			f.Expect("200", "/?plan=pro").Has("RateLimit-Remaining", "0")
			finish()
			f.Expect("200", "/")
		},
		"a request that meets the zone again holds one slot": func(f *fixture, algorithm string) {
			gate := func(cost string) string { return zoneOf("api", "1/concurrent 100/1m", algorithm, "cost "+cost) }
			proxy := f.Backend(obedient) + " {\nhandle_response {\nroute {\n" + gate("3") + gate("4") + "copy_response\n}\n}\n}\n"
			f.Load("route {\n" + gate("1") + gate("2") + proxy + "}")
			f.Expect("200*2", "/").Has("RateLimit-Remaining", "92")
			equal(f, "running", f.Metric("running_requests"), 0)
		},
		"observing passes all, and counts those over": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("api", "2/concurrent", algorithm, "mode observe", "max_wait 1m") + b.proxy)
			equal(f, "the statuses", b.hold(5, "/?hold")(), map[int]int{200: 5})
			equal(f, "would_refuse", f.Metric("decisions_total", "would_refuse"), 3)
		},
		"waiters pass in order, across a reload": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := zoneOf("api", "1/concurrent", algorithm, "max_wait 1m") + b.proxy
			f.Load(zoneOf("api", "1/concurrent", algorithm) + b.proxy)
			finish := b.hold(1, "/?hold")
			var waits []func() map[int]int
			for i := range 4 {
				f.Load(site)
				waits = append(waits, f.parallel(1, fmt.Sprint("/?hold=", i)))
				f.awaitWaiters("api", i+1)
			}
			equal(f, "waiting", f.Metric("waiting_requests"), 4)
			finish()
			for i, wait := range waits {
				next := b.next()
				equal(f, "the next", next.id, fmt.Sprint(i))
				next.release()
				equal(f, "its status", wait(), map[int]int{200: 1})
			}
		},
	}))
}

// slotRecorder records how many slots are held whenever a part of the response leaves.
type slotRecorder struct {
	*httptest.ResponseRecorder
	f    *fixture
	held []string
}

func (r *slotRecorder) record() {
	r.held = append(r.held, fmt.Sprint(r.Body.Len(), " bytes with ", r.f.Metric("running_requests")))
}

func (r *slotRecorder) Write(data []byte) (int, error) {
	defer r.record()
	return r.ResponseRecorder.Write(data)
}

func (r *slotRecorder) WriteHeader(status int) {
	r.record()
	r.ResponseRecorder.WriteHeader(status)
}

func TestASlotIsFreeJustBeforeTheClientHasItsLastByte(t *testing.T) {
	f := newFixture(t)
	body := strings.Repeat("0123456789", 10_000)
	if err := os.WriteFile(filepath.Join(f.Dir, "file"), []byte(body), 0o600); err != nil {
		t.Fatal(err)
	}
	proxy := f.Backend(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/empty" {
			w.WriteHeader(http.StatusNoContent)
			return
		}
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(body))
	})
	f.Load(zoneOf("outer", "1/concurrent", "headers off") + zoneOf("inner", "1/concurrent 9/1m") + "file_server /file {\nroot " + f.Dir + "\n}\n" +
		strings.Replace(proxy, " ", " @proxied ", 1) + "\n@proxied not path /file")
	for path, want := range map[string]string{"/file": body, "/proxied": body, "/empty": ""} {
		r := &slotRecorder{ResponseRecorder: httptest.NewRecorder(), f: f}
		f.Server.ServeHTTP(r, testcaddy.NewRequest(path))
		ending := slices.Compact(r.held)
		if r.Body.String() != want || slices.Contains(ending, fmt.Sprint(len(want), " bytes with 2")) ||
			!slices.Contains(ending, fmt.Sprint(len(want), " bytes with 0")) || want != "" && !slices.Contains(ending, "99999 bytes with 2") {
			t.Errorf("%s left as %q", path, ending)
		}
	}
}

// The clock stands still, so a slot that is leaked never expires.
func TestASlotIsNeverLeaked(t *testing.T) {
	t.Run("memory", func(t *testing.T) { endRequestsInEveryWay(newFixture(t), func(bool) {}) })
	outages := func(t *testing.T, relay *testserver.Relay, address string, hangUp func()) func(bool) {
		nowhere := testserver.Address(testserver.Port(t))
		return func(down bool) {
			relay.LeadTo(map[bool]string{false: address, true: nowhere}[down])
			if down {
				hangUp()
			}
		}
	}
	t.Run("redis", func(t *testing.T) {
		server, f := testserver.StartRedis(t), newFixture(t)
		relay := testserver.StartRelay(t, server.KeepingKeys())
		f.Store = "redis " + relay.Address + " {\ntimeout 20s\n}"
		endRequestsInEveryWay(f, outages(t, relay, server.KeepingKeys(), func() { server.Do("client", "kill", "type", "normal") }))
	})
	t.Run("postgres", func(t *testing.T) {
		server, f := testserver.StartPostgres(t), newFixture(t)
		relay := testserver.StartRelay(t, server.Address)
		f.Store = "postgres " + testserver.PostgresURL("postgres", relay.Address) + " {\ntimeout 20s\n}"
		endRequestsInEveryWay(f, outages(t, relay, server.Address, func() {
			server.Query("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()")
		}))
	})
}

func endRequestsInEveryWay(f *fixture, setOutage func(down bool)) {
	proxy := f.Backend(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/no-answer" {
			panic(http.ErrAbortHandler)
		}
		_, _ = io.WriteString(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		switch r.URL.Path {
		case "/panic":
			panic(http.ErrAbortHandler) // and so does the proxy, in the middle of its response
		case "/hang-up":
			<-r.Context().Done()
		}
	})
	load := func(random *rand.Rand) {
		pick := func(options ...string) string { return options[random.IntN(len(options))] }
		f.Load("route {\n" + zoneOf("api", "5/concurrent 1000000/1h", "key global", pick("", "max_wait 50ms", "max_wait 1m"), pick("", "ban 1h"),
			pick("", "count status 502", "count attempts", "cost_header X-Cost"), pick("on_error local", "on_error allow", "on_error deny")) +
			zoneOf("later", "/refused 0/1m") + proxy + " {\nflush_interval -1\n}\n}")
	}
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	random := rand.New(rand.NewPCG(14, 1))
	load(random)

	var mu sync.Mutex
	seen := map[string]bool{}
	for round := range 16 {
		var requests sync.WaitGroup
		for range 24 {
			path := []string{"/finish", "/hang-up", "/panic", "/no-answer", "/refused"}[random.IntN(5)]
			patience := []time.Duration{time.Millisecond, 20 * time.Millisecond, time.Minute}[random.IntN(3)]
			requests.Go(func() {
				ctx, hangUp := context.WithTimeout(f.Context(), patience)
				defer hangUp()
				request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+f.Address+path, nil)
				response, err := client.Do(request)
				if err != nil {
					return
				}
				if path != "/hang-up" {
					_, _ = io.Copy(io.Discard, response.Body)
				}
				_ = response.Body.Close()
				mu.Lock()
				defer mu.Unlock()
				seen[fmt.Sprint(path, response.StatusCode)] = true
			})
		}
		time.Sleep(time.Duration(random.IntN(8000)) * time.Microsecond)
		if round%4 == 3 {
			setOutage(true)
		} else {
			load(random)
		}
		requests.Wait()
		setOutage(false)

		z := f.zone("api")
		global, err := z.Key.FromValues([]string{"global"})
		if err != nil {
			f.Fatal(err)
		}
		testserver.Eventually(f, fmt.Sprint("no slot to be held after round ", round), func() error {
			d, err := z.Limiter.Inspect(global.Digest, z.Limits())
			if err == nil && d.Status(1).Used+z.Limiter.Running()+int64(z.Limiter.Waiting()) > 0 {
				err = fmt.Errorf("the store has %d, the node %d, and %d wait", d.Status(1).Used, z.Limiter.Running(), z.Limiter.Waiting())
			}
			return err
		})
	}
	for _, ending := range []string{"/finish200", "/hang-up200", "/panic200", "/no-answer502", "/refused429"} {
		equal(f, "whether a request ended as "+ending, seen[ending], true)
	}

	// The fallback has none either.
	b := f.slowBackend()
	f.Load(zoneOf("api", "5/concurrent", "key global") + b.proxy)
	setOutage(true)
	equal(f, "five at once", b.hold(5, "/?hold")(), map[int]int{200: 5})
}
