package integration

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func TestStackedZones(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a refusal costs no other zone anything, in either order": func(f *fixture, algorithm string) {
			for _, n := range []string{"1", "2"} {
				site, client := zoneOf("site"+n, "10/1m", "key global", algorithm), zoneOf("client"+n, "3/1m", algorithm)
				f.Load(map[string]string{"1": site + client, "2": client + site}[n])
				f.Expect("200*3 429*17", "/", "from", "192.0.2.1").Has("RateLimit-Limit", "3")
				if got := f.Expect("200", "/", "from", "192.0.2.2").Header().Get("RateLimit"); !strings.Contains(got, `"site`+n+`";r=6;`) {
					f.Errorf("RateLimit is %s; want 6 left site-wide", got)
				}
			}
		},
		"but attempts stay counted": func(f *fixture, algorithm string) {
			f.Load(zoneOf("tries", "4/1m", "count attempts", algorithm) + zoneOf("passes", "1/1m", algorithm))
			f.Expect("200 429*3", "/").Has("RateLimit-Limit", "1")
			f.Expect("429", "/").Has("RateLimit-Limit", "4")
		},
		"a missing key is a refusal too": func(f *fixture, algorithm string) {
			f.Load(zoneOf("first", "1/1m", algorithm) + zoneOf("second", "9/1m", "key {query.k}", "on_missing_key reject"))
			f.Expect("400*3", "/").Has("RateLimit-Remaining", "1")
			f.Expect("200 429", "/?k=1")
		},
		"invented keys of a refused client take no room": func(f *fixture, algorithm string) {
			f.Load(zoneOf("key", "5/1d", "key {query.k}", algorithm) + zoneOf("address", "0/1m"))
			f.Expect("429", "/?k=1")
			equal(f, "what is kept", fmt.Sprint(f.Dump(), f.Metric("keys")), "0")
		},
		"a zone passed twice charges the highest cost once": func(f *fixture, algorithm string) {
			f.Load("route {\n" + zoneOf("api", "10/1m", algorithm) + zoneOf("api", "/big 10/1m", "cost 6", algorithm) + zoneOf("api", "10/1m", "cost 2", algorithm) + "}")
			f.Expect("200", "/big").Has("RateLimit-Remaining", "4", "RateLimit-Policy", `"api";q=10;w=60`)
			f.Expect("429", "/big").Has("RateLimit-Remaining", "4")
			f.Expect("200", "/").Has("RateLimit-Remaining", "2")
			equal(f, "allowed", f.Metric("decisions_total", "allowed"), 3)
		},
		"a refusal in an error route refunds nothing": func(f *fixture, algorithm string) {
			f.Load(zoneOf("guard", "2/1m", algorithm) + "error 401\nhandle_errors {\n" + zoneOf("errors", "0/1m", "status 418") + "}")
			f.Expect("418 418", "/")
			equal(f, "refusals by the guard", f.Metric("decisions_total", "guard", "refused"), 0)
			f.Get("/")
			equal(f, "refusals by the guard", f.Metric("decisions_total", "guard", "refused"), 1)
		},
	}))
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
	f.LoadJSON(f.WithRoutes(`[{"handle": [{"handler": "sliding_ratelimit", "zone": "first", "limit": 2, "window": "1d", "ban": "1h"},
		{"handler": "opaque", "routes": [{"handle": [{"handler": "rewrite", "uri": "/y"}]}]}]},
		{"match": [{"path": ["/y"]}], "handle": [{"handler": "sliding_ratelimit", "zone": "second", "limit": 0, "window": "1d", "status": 403}]}]`))
	f.Expect("403*3", "/x")
}

func TestAZoneInAnotherModulesRoutesRefundsToo(t *testing.T) {
	f := newFixture(t)
	f.LoadJSON(f.WithRoutes(`[{"handle": [{"handler": "sliding_ratelimit", "zone": "first", "limit": 2, "window": "1d"},
		{"handler": "opaque", "routes": [{"handle": [{"handler": "sliding_ratelimit", "zone": "second", "limit": 1, "window": "1d"}]}]}]}]`))
	f.Expect("200 429*3", "/")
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
			f.Load(zoneOf("outer", "2/1h", algorithm) + inResponse(b, inner))
			f.Expect("200 403 429*3", "/")
			equal(f, "requests at the backend", b.reached.Load(), 2)
		},
		"in intercept": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("outer", "2/1h", algorithm, "cost_header X-Cost") + "intercept {\nhandle_response {\n" + inner + "}\n}\n" + b.proxy)
			f.Expect("200 403 429*3", "/")
			equal(f, "requests at the backend", b.reached.Load(), 2)
		},
		"in a named route that is invoked before the backend too": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.LoadSites("&(x) {\n" + zoneOf("inner", "0/1h", "status 403") + "}\n" +
				f.Site("", zoneOf("outer", "2/1h", algorithm)+"invoke /early x\n"+inResponse(b, "invoke x\n")))
			f.Expect("403*3", "/early")
			f.Expect("403*2 429", "/")
		},
		"it settles by what the backend said": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("outer", "9/1h", algorithm, "count status 401", "cost_header X-Cost") + inResponse(b, zoneOf("inner", "0/1h", "status 403")))
			f.Expect("403", "/?status=200")
			f.standing("outer", "0")
			f.Expect("403", "/?status=401&cost=4")
			f.standing("outer", "4")
		},
		"zones behind the backend refund each other": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(inResponse(b, zoneOf("wide", "9/1h", algorithm)+inner))
			f.Expect("200 403*3", "/")
			f.standing("wide", "1")
		},
		"and does not wait for its own pending charge": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			api := func(cost string) string { return zoneOf("api", "5/1h", algorithm, "count status 200", "cost "+cost) }
			f.Load(api("1") + inResponse(b, api("3")))
			if wait := f.Expect("200 429", "/").Header().Get("Retry-After"); wait == "1" {
				f.Error("it was crowded out")
			}
			f.standing("api", "4")
		},
		"the same zone there adds only what it costs more": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("api", "7/1h", algorithm) + inResponse(b, zoneOf("api", "7/1h", algorithm, "cost 5", "status 403")))
			f.Expect("200", "/").Has("RateLimit-Remaining", "2")
			f.Expect("403*2 429", "/")
			equal(f, "requests at the backend", b.reached.Load(), 3)
		},
	}))
}

func TestAZoneThatSkipsARequestLeavesNoTraceOnTheNext(t *testing.T) {
	f := newFixture(t)
	trial := zoneOf("trial", "9/1m", "mode observe", "plan {query.plan} {\nstaff unlimited\n}")
	f.Load(blockOf("route", trial, zoneOf("plain", "2/1m")))
	f.Expect("200", "/?plan=staff").Has("RateLimit-Limit", "2", "RateLimit-Remaining", "1")
	f.Expect("200 429", "/?plan=staff").Has("RateLimit-Limit", "2", "RateLimit-Remaining", "0")
}
