package slidingratelimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// slowBackend is obedient, or a model if it is asked for usage, but keeps each request with hold in its query until the
// test lets it go. That is how these tests make requests overlap.
type slowBackend struct {
	f       *fixture
	proxy   string // the directive that leads to it
	reached atomic.Int64
	arrived chan arrival
}

// arrival is a request at the backend.
type arrival struct {
	id      string
	release func()
}

func (f *fixture) slowBackend() *slowBackend {
	b := &slowBackend{f: f, arrived: make(chan arrival, 1000)}
	b.proxy = f.backend(func(w http.ResponseWriter, r *http.Request) {
		b.reached.Add(1)
		if r.URL.Query().Has("hold") {
			held, release := context.WithCancel(f.Context())
			defer release()
			b.arrived <- arrival{r.URL.Query().Get("hold"), release}
			<-held.Done()
		}
		if r.URL.Query().Has("usage") {
			model(w, r)
		} else {
			obedient(w, r)
		}
	}) + "\n"
	return b
}

// slowAuth returns a forward_auth that asks the backend of a proxy directive.
func slowAuth(proxy string) string {
	return "forward_auth " + strings.TrimSpace(strings.TrimPrefix(proxy, "reverse_proxy ")) + " {\nuri /?{query}\n}\n"
}

func (b *slowBackend) next() arrival {
	b.f.Helper()
	select {
	case a := <-b.arrived:
		return a
	case <-time.After(30 * time.Second):
		b.f.Fatal("no request reached the backend")
		return arrival{}
	}
}

// hold returns once n requests are at the backend. finish lets them go, and counts their statuses.
func (b *slowBackend) hold(n int, target string) (finish func() map[int]int) {
	b.f.Helper()
	wait := b.f.parallel(n, target)
	var held []arrival
	for range n {
		held = append(held, b.next())
	}
	return func() map[int]int {
		for _, a := range held {
			a.release()
		}
		return wait()
	}
}

func (f *fixture) zone(name string) *zone.Zone {
	running, _ := caddy.ActiveContext().App(moduleName)
	return running.(*app).Zone(name)
}

func (f *fixture) awaitWaiters(zone string, want int) {
	f.Helper()
	testserver.Eventually(f, fmt.Sprint(want, " waiters"), func() error {
		if got := f.zone(zone).Limiter.Waiting(); got != want {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	})
}

// inspect reads what the store holds of the usual client.
func (f *fixture) inspect(zone string) decision.Decision {
	f.Helper()
	z := f.zone(zone)
	k, mistake := z.Key.FromAddress("192.0.2.1")
	d, err := z.Limiter.Inspect(k.Digest, z.Limits())
	if err := errors.Join(mistake, err); err != nil {
		f.Fatal(err)
	}
	return d
}

// used returns that client's usage of the zone's longest window.
func (f *fixture) used(zone string) int64 {
	d := f.inspect(zone)
	return d.Status(d.Rates() - 1).Used
}

// standing checks it, as "used" or "used, banned for d".
func (f *fixture) standing(zone, want string) {
	f.Helper()
	got := fmt.Sprint(f.used(zone))
	if d := f.inspect(zone); d.Banned() {
		got += fmt.Sprint(", banned for ", time.Duration(d.BanLeft)*time.Millisecond)
	}
	equal(f, "the standing in "+zone, got, want)
}

func TestLateCostsAreOpenCharges(t *testing.T) {
	tokens := func(rates string, options ...string) string {
		return zoneOf("tokens", rates, append(options, "cost 1000", "cost_header X-Cost")...)
	}
	cases := bothAlgorithms(map[string]func(*fixture, string){
		"reservations bring no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(tokens("3000/1d", algorithm, "ban 5s") + b.proxy)
			finish := b.hold(3, "/?hold&cost=1")
			f.expect("429", "/?cost=1").has("Retry-After", "1", "RateLimit", `"tokens";r=0;t=1`)
			equal(f, "the slow requests", finish(), map[int]int{200: 3})
			f.expect("200", "/?cost=1")
			f.standing("tokens", "4")
			equal(f, "lines", f.logged("key refused")+f.logged("key banned"), 0)
		},
		"nor a long wait in a zone without bans": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(tokens("1000/1d", algorithm) + b.proxy)
			finish := b.hold(1, "/?hold")
			f.expect("429", "/").has("Retry-After", "1")
			finish()
			if wait := f.expect("429", "/").Header().Get("Retry-After"); len(wait) < len("86400") {
				f.Errorf("once the charge stands, the wait is %s", wait)
			}
		},
		"nor a ban where attempts count": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(tokens("3000/1d", algorithm, "ban 5s", "count attempts") + b.proxy)
			finish := b.hold(3, "/?hold&cost=1")
			f.expect("429*5", "/").has("Retry-After", "1")
			finish()
			f.standing("tokens", "3")
			f.expect("200 429", "/?cost=2500")
			equal(f, "bans", f.metric("bans_total"), 1)
			equal(f, "used, with the attempt that was over", f.used("tokens"), 3503)
		},
		"they stay open over a reload": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(tokens("2000/1d", algorithm) + b.proxy)
			finish := b.hold(2, "/?hold&cost=1")
			f.load(tokens("2500/1d", algorithm, "ban 5s") + b.proxy)
			f.expect("429", "/").has("Retry-After", "1")
			finish()
			f.standing("tokens", "2")
		},
		"an observed request would be refused, and not banned": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(tokens("1000/1d", algorithm, "ban 5s", "mode observe") + b.proxy)
			finish := b.hold(1, "/?hold&cost=1")
			f.expect("200", "/")
			finish()
			f.standing("tokens", "1")
			equal(f, "would_refuse", f.metric("decisions_total", "would_refuse"), 1)
		},
	})
	cases["a window that only open charges fill does not lengthen a ban"] = func(f *fixture) {
		b := f.slowBackend()
		f.load(tokens("1500/10s 3000/1d", "ban 5s") + b.proxy)
		finish := b.hold(1, "/?hold&cost=1")
		at(10 * time.Second)
		f.expect("200", "/?cost=1500")
		f.expect("429", "/").has("Retry-After", "10")
		finish()
		f.standing("tokens", "1501, banned for 10s")
	}
	cases["nor do open charges in the window that is over"] = func(f *fixture) {
		b := f.slowBackend()
		f.load(tokens("4000/1m", "ban 5s") + b.proxy)
		f.expect("200", "/?cost=1000")
		at(10 * time.Second)
		f.expect("200", "/?cost=500")
		at(20 * time.Second)
		finish := b.hold(1, "/?hold&cost=0")
		f.expect("200", "/?cost=2000")
		f.expect("429", "/")
		finish()
		f.standing("tokens", "3500, banned for 40s")
	}
	everyStore(t, cases)
}

func TestChargesThatALaterZoneMayGiveBack(t *testing.T) {
	first := func(algorithm string) string { return zoneOf("first", "2/1d", algorithm, "ban 5s") }
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"bring no ban": func(f *fixture, algorithm string) {
			auth := f.slowBackend()
			f.load("route {\n" + first(algorithm) + slowAuth(auth.proxy) + zoneOf("second", "0/1d", "status 403") + "}")
			finish := auth.hold(2, "/?hold")
			f.expect("429", "/").has("Retry-After", "1")
			equal(f, "the slow requests", finish(), map[int]int{403: 2})
			f.standing("first", "0")
			f.expect("403", "/")
		},
		"are settled once the last zone is passed": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load("route {\n" + first(algorithm) + zoneOf("second", "9/1d") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.expect("429", "/")
			equal(f, "bans", f.metric("bans_total"), 1)
			finish()
		},
		"or skipped": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load("route {\n" + first(algorithm) + zoneOf("second", "9/1d", "exempt 192.0.2.1") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.expect("429", "/")
			equal(f, "bans", f.metric("bans_total"), 1)
			finish()
		},
		"or, if there is no telling whether it will be met, once the response begins": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load("route {\n" + first(algorithm) + "@keyed header X-Key *\n" + zoneOf("second", "@keyed 9/1d") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.expect("429", "/").has("Retry-After", "1")
			finish()
			f.expect("429", "/")
			equal(f, "bans", f.metric("bans_total"), 1)
		},
	}))
}

func TestOnlyAZoneThatCanFollowKeepsAChargeOpen(t *testing.T) {
	first, second := zoneOf("first", "1/1d", "ban 5s"), zoneOf("second", "9/1d")
	for name, c := range map[string]struct {
		sites   func(f *fixture, proxy string) string
		follows bool
	}{
		"none": {func(f *fixture, proxy string) string { return f.site("", first+proxy) }, false},
		"one in another site": {func(f *fixture, proxy string) string {
			return f.site("example.com", first+proxy) + f.site("", second)
		}, false},
		"one in another handle": {func(f *fixture, proxy string) string {
			return f.site("", "handle / {\n"+first+proxy+"}\nhandle {\n"+second+"}")
		}, false},
		"one before it": {func(f *fixture, proxy string) string { return f.site("", "route {\n"+second+first+proxy+"}") }, false},
		"one in the error routes": {func(f *fixture, proxy string) string {
			return f.site("", first+proxy+"handle_errors {\n"+second+"}")
		}, false},
		"one in handle_response": {func(f *fixture, proxy string) string {
			return f.site("", first+strings.TrimSpace(proxy)+" {\n@failed status 500\nhandle_response @failed {\n"+second+"}\n}")
		}, false},
		"one in a later handle": {func(f *fixture, proxy string) string {
			return f.site("", first+"handle / {\nroute {\n"+slowAuth(proxy)+second+"}\n}")
		}, true},
		"one in a handle that does not match": {func(f *fixture, proxy string) string {
			return f.site("", first+"handle /other {\n"+second+"}\n"+proxy)
		}, false},
		"one in a handle that another comes before": {func(f *fixture, proxy string) string {
			return f.site("", first+"handle / {\n"+proxy+"}\nhandle {\n"+second+"}")
		}, false},
		"one whose matcher rules the request out": {func(f *fixture, proxy string) string {
			return f.site("", "@writes not method GET HEAD\nroute {\n"+first+zoneOf("second", "@writes 9/1d")+proxy+"}")
		}, false},
		"one that a rewrite may lead to": {func(f *fixture, proxy string) string {
			return f.site("", "route {\n"+first+slowAuth(proxy)+"rewrite / /other\n"+zoneOf("second", "/other 9/1d")+"}")
		}, true},
		"or a rewrite in a response's routes": {func(f *fixture, proxy string) string {
			return f.site("", "route {\n"+first+strings.TrimSpace(proxy)+" {\nhandle_response {\nrewrite * /other\n}\n}\n"+zoneOf("second", "/other 9/1d")+"}")
		}, true},
		"or another Host": {func(f *fixture, proxy string) string {
			return f.site("", "@inner host inner\nroute {\n"+first+slowAuth(proxy)+"request_header host inner\n"+zoneOf("second", "@inner 9/1d")+"}")
		}, true},
		"or a placeholder": {func(f *fixture, proxy string) string {
			return f.site("", "@named path /{vars.name}x\nroute {\n"+first+slowAuth(proxy)+zoneOf("second", "@named 9/1d")+"}")
		}, true},
		"one after its handle": {func(f *fixture, proxy string) string {
			return f.site("", "handle / {\n"+first+"}\nroute {\n"+slowAuth(proxy)+second+"}")
		}, true},
		"one in a named route": {func(f *fixture, proxy string) string {
			return "&(x) {\n" + second + "}\n" + f.site("", first+slowAuth(proxy)+"invoke x")
		}, true},
		"one after its named route": {func(f *fixture, proxy string) string {
			return "&(x) {\n" + first + "}\n" + f.site("", "route {\ninvoke x\n"+slowAuth(proxy)+second+"}")
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			b := f.slowBackend()
			f.loadSites(c.sites(f, b.proxy))
			defer b.hold(1, "/?hold")()
			f.expect("429", "/")
			equal(t, "banned", f.metric("bans_total") == 1, !c.follows)
		})
	}
}

// opaque is a handler with routes that the limiter cannot see into.
type opaque struct {
	Routes caddyhttp.RouteList `json:"routes"`
}

func init() { caddy.RegisterModule(opaque{}) }

func (opaque) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.opaque", New: func() caddy.Module { return new(opaque) }}
}

func (o *opaque) Provision(ctx caddy.Context) error { return o.Routes.Provision(ctx) }

func (o *opaque) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return o.Routes.Compile(next).ServeHTTP(w, r)
}

func TestAChargeIsGivenBackThoughTheLaterZoneWasNotForeseen(t *testing.T) {
	f := newFixture(t)
	f.loadJSON(f.withRoutes(`[{"handle": [{"handler": "sliding_ratelimit", "zone": "first", "limit": 2, "window": "1d", "ban": "1h"},
		{"handler": "opaque", "routes": [{"handle": [{"handler": "rewrite", "uri": "/y"}]}]}]},
		{"match": [{"path": ["/y"]}], "handle": [{"handler": "sliding_ratelimit", "zone": "second", "limit": 0, "window": "1d", "status": 403}]}]`))
	f.expect("403*3", "/x")
}

func TestAZoneInAnotherModulesRoutesRefundsToo(t *testing.T) {
	f := newFixture(t)
	f.loadJSON(f.withRoutes(`[{"handle": [{"handler": "sliding_ratelimit", "zone": "first", "limit": 2, "window": "1d"},
		{"handler": "opaque", "routes": [{"handle": [{"handler": "sliding_ratelimit", "zone": "second", "limit": 1, "window": "1d"}]}]}]}]`))
	f.expect("200 429*3", "/")
	f.standing("first", "1")
}

func TestARequestPastItsBackendKeepsItsCharges(t *testing.T) {
	inResponse := func(b *slowBackend, routes string) string {
		return strings.TrimSpace(b.proxy) + " {\nhandle_response {\nroute {\n" + routes + "copy_response\n}\n}\n}\n"
	}
	inner := zoneOf("inner", "1/1h", "status 403")
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"in handle_response": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("outer", "2/1h", algorithm) + inResponse(b, inner))
			f.expect("200 403 429*3", "/")
			equal(f, "requests at the backend", b.reached.Load(), 2)
		},
		"in intercept": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("outer", "2/1h", algorithm, "cost_header X-Cost") + "intercept {\nhandle_response {\n" + inner + "}\n}\n" + b.proxy)
			f.expect("200 403 429*3", "/")
			equal(f, "requests at the backend", b.reached.Load(), 2)
		},
		"in a named route that is invoked before the backend too": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.loadSites("&(x) {\n" + zoneOf("inner", "0/1h", "status 403") + "}\n" +
				f.site("", zoneOf("outer", "2/1h", algorithm)+"invoke /early x\n"+inResponse(b, "invoke x\n")))
			f.expect("403*3", "/early")
			f.expect("403*2 429", "/")
		},
		"it settles by what the backend said": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("outer", "9/1h", algorithm, "count status 401", "cost_header X-Cost") + inResponse(b, zoneOf("inner", "0/1h", "status 403")))
			f.expect("403", "/?status=200")
			f.standing("outer", "0")
			f.expect("403", "/?status=401&cost=4")
			f.standing("outer", "4")
		},
		"zones behind the backend refund each other": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(inResponse(b, zoneOf("wide", "9/1h", algorithm)+inner))
			f.expect("200 403*3", "/")
			f.standing("wide", "1")
		},
		"and does not wait for its own open charge": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			api := func(cost string) string { return zoneOf("api", "5/1h", algorithm, "count status 200", "cost "+cost) }
			f.load(api("1") + inResponse(b, api("3")))
			if wait := f.expect("200 429", "/").Header().Get("Retry-After"); wait == "1" {
				f.Error("it was crowded out")
			}
			f.standing("api", "4")
		},
		"the same zone there adds only what it costs more": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("api", "7/1h", algorithm) + inResponse(b, zoneOf("api", "7/1h", algorithm, "cost 5", "status 403")))
			f.expect("200", "/").has("RateLimit-Remaining", "2")
			f.expect("403*2 429", "/")
			equal(f, "requests at the backend", b.reached.Load(), 3)
		},
	}))
}

func TestWaitingForOpenCharges(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a failure among slow successes starts no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("z", "5/1m", algorithm, "count status 404", "ban 1h") + b.proxy)
			finish := b.hold(4, "/?hold")
			f.expect("404", "/?status=404")
			finish()
			f.standing("z", "1")
		},
		"waiters are admitted in the order of their arrival": func(f *fixture, algorithm string) {
			const waiters, newcomers = 5, 20
			b := f.slowBackend()
			f.load(zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy)
			requests := []func() map[int]int{f.parallel(1, "/?hold")}
			running := b.next()
			for i := range waiters {
				requests = append(requests, f.parallel(1, fmt.Sprint("/?hold=", i)))
				f.awaitWaiters("z", i+1)
			}
			for i := range waiters {
				// These arrive just as the room comes free.
				requests = append(requests, f.parallel(newcomers, "/?hold=newcomer"))
				running.release()
				running = b.next()
				equal(f, "the next at the backend", running.id, fmt.Sprint(i))
			}
			for range waiters * newcomers {
				running.release()
				running = b.next()
			}
			running.release()
			for _, wait := range requests {
				equal(f, "refusals", wait()[429], 0)
			}
		},
		"a waiter that hangs up is charged nothing": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy)
			finish := b.hold(1, "/?hold")
			ctx, hangUp := context.WithCancel(f.Context())
			gone := make(chan answer)
			go func() { gone <- f.serve(newRequest("/").WithContext(ctx)) }()
			f.awaitWaiters("z", 1)
			hangUp()
			<-gone
			finish()
			f.standing("z", "0")
		},
		"waiters from before a reload keep their places": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := zoneOf("z", "1/1m", algorithm, "count status 404") + b.proxy
			f.load(site)
			finish := b.hold(1, "/?hold")
			early := f.parallel(1, "/?status=404")
			f.awaitWaiters("z", 1)
			f.load(site + "header X-Reloaded yes")
			late := f.parallel(1, "/")
			f.awaitWaiters("z", 2)
			finish()
			equal(f, "the two", fmt.Sprint(early(), late()), "map[404:1] map[429:1]")
		},
	}))
}

func TestWithoutAReservation(t *testing.T) {
	scanners := func(options ...string) string {
		return zoneOf("z", "5/1m", append(options, "count status 4xx", "reserve off", "ban 1h")...)
	}
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"good requests are never delayed, and the fifth failure bans": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(scanners(algorithm) + b.proxy)
			finish := b.hold(20, "/?hold")
			equal(f, "what is kept", fmt.Sprint(f.dump(), f.metric("keys")), "0")
			f.expect("404*4", "/?status=404").has("RateLimit-Remaining", "1")
			f.expect("200", "/").has("RateLimit-Remaining", "1")
			f.expect("404 429", "/?status=404").has("Retry-After", "3600")
			equal(f, "the good requests", finish(), map[int]int{200: 20})
			f.standing("z", "5, banned for 1h0m0s")
		},
		"a hang-up or a panic costs nothing": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(scanners(algorithm) + "abort /panic\n" + b.proxy)
			for range 5 {
				ctx, hangUp := context.WithCancel(f.Context())
				go func() { <-b.arrived; hangUp() }()
				f.serve(newRequest("/?hold").WithContext(ctx))
			}
			func() {
				defer func() { equal[any](f, "panic", recover(), http.ErrAbortHandler) }()
				f.get("/panic")
			}()
			f.standing("z", "0")
		},
		"failures that are under way overshoot": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(scanners(algorithm) + b.proxy)
			equal(f, "the failures", b.hold(8, "/?hold&status=404")(), map[int]int{404: 8})
			f.standing("z", "8, banned for 1h0m0s")
			equal(f, "bans", f.metric("bans_total"), 1)
		},
		"a failure costs what the request or its response says": func(f *fixture, algorithm string) {
			f.load(scanners(algorithm, "cost 2", "cost_header X-Cost") + f.backend(obedient))
			f.expect("200", "/?cost=3")
			f.expect("404", "/?status=404")
			f.expect("404", "/?status=404&cost=1")
			f.standing("z", "3")
		},
		"observing counts alike": func(f *fixture, algorithm string) {
			f.load(scanners(algorithm, "mode observe") + f.backend(obedient))
			f.expect("404*7", "/?status=404")
			f.standing("z", "5, banned for 1h0m0s")
		},
		"reservations from before a reload start no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.load(zoneOf("z", "5/1m", algorithm, "count status 4xx") + b.proxy)
			finish := b.hold(4, "/?hold")
			f.load(scanners(algorithm) + b.proxy)
			f.expect("404", "/?status=404")
			finish()
			f.standing("z", "1")
		},
	}))
}
