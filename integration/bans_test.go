package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestBans(t *testing.T) {
	cases := bothAlgorithms(map[string]func(*fixture, string){
		"a ban holds on every node and is not prolonged": func(f *fixture, algorithm string) {
			site := zoneOf("api", "10/1s 100/1h", algorithm, "ban 1m")
			f.Load(site)
			f.Expect("200*10 429", "/").Has("Retry-After", "60", "RateLimit", `"api_1s";r=0;t=60, "api_1h";r=0;t=60`)
			f.At(30 * time.Second)
			f.OnAnotherNode(site)
			f.Expect("429*5", "/").Has("Retry-After", "30", "RateLimit-Remaining", "0", "RateLimit-Reset", "30")
			f.At(61 * time.Second)
			f.Expect("200", "/")
		},
		"removing the option suspends its bans": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "1/1m", algorithm, "ban 1d"))
			f.Expect("200 429", "/")
			f.Load(zoneOf("api", "2/1m", algorithm))
			f.Expect("200", "/")
			f.At(time.Hour)
			f.Load(zoneOf("api", "2/1m", algorithm, "ban 1d"))
			f.Expect("429", "/").Has("Retry-After", "82800")
		},
	})
	cases["a ban lasts until the refused request would fit"] = func(f *fixture) {
		f.Load(zoneOf("api", "10/1h", "cost {query.cost}", "ban 1m"))
		f.Expect("200 429", "/?cost=6").Has("Retry-After", "3600")
		f.At(59 * time.Minute)
		f.Expect("429", "/?cost=1").Has("Retry-After", "60")
	}
	everyStore(t, cases)
}

func TestRepeatBans(t *testing.T) {
	const week = 7 * 24 * time.Hour
	bannedAt := func(f *fixture, when time.Duration, seconds string) {
		f.Helper()
		f.At(when)
		f.Expect("200 429*2", "/").Has("Retry-After", seconds)
	}
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"each is longer, on any node, until a week has passed": func(f *fixture, algorithm string) {
			site := zoneOf("z", "1/1s", algorithm, "ban 1m 1h")
			f.Load(site)
			bannedAt(f, 0, "60")
			f.OnAnotherNode(site)
			bannedAt(f, time.Minute, "3600")
			bannedAt(f, time.Minute+time.Hour+week-time.Second, "3600")
			bannedAt(f, time.Minute+2*time.Hour+2*week-time.Second, "60")
			f.Expect("200 429", "/", "from", "192.0.2.2").Has("Retry-After", "60")
		},
		"reset forgets them, and a good request does not": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "1/1s", algorithm, "count status 401", "reset_on 2xx", "ban 1m 1h 1d") + f.Backend(obedient))
			for i, seconds := range []string{"60", "3600", "86400"} {
				f.At(time.Duration(i) * 2 * time.Hour)
				f.Expect("200", "POST /")
				f.Expect("401 429", "POST /?status=401").Has("Retry-After", seconds)
			}
			f.operate("z/reset", "")
			f.Expect("401 429", "POST /?status=401").Has("Retry-After", "60")
		},
		"a crowd starts one ban": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "1/1s", algorithm, "ban 1m 1h 1d"))
			equal(f, "the statuses", f.parallel(40, "/")(), map[int]int{200: 1, 429: 39})
			bannedAt(f, time.Minute, "3600")
		},
	}))

	f := newFixture(t)
	site := persisting(f.Dir, "z", "1/1s", "ban 1m 1h", "redis "+testserver.Address(testserver.Port(t)))
	f.Load(site)
	bannedAt(f, 0, "60")
	f.At(time.Hour)
	f.Stop()
	f.Load(site)
	bannedAt(f, 2*time.Hour, "3600")
}

// Every later release must read this key.
func TestTheStoredHistoryOfBansNeverChanges(t *testing.T) {
	f, redis := newFixture(t), testserver.StartRedis(t)
	f.Load(zoneOf("z", "1/1s", "key global", "ban 1m 1h", "redis "+redis.KeepingKeys()+" {\ntimeout 20s\n}"))
	f.Expect("200 429", "/")
	equal(t, "the history", redis.Do("get", "srl:v1:z:.bans:{zQqphWFHtsW0_yt9_uXaIA}"), fmt.Sprint("v1 1 ", testcaddy.Epoch.UnixMilli()+60_000+7*24*3_600_000))
}

func TestOperatorsBans(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a ban refuses even an unlimited key, on any node, until it is reset": func(f *fixture, algorithm string) {
			site := zoneOf("api", "3/1m", algorithm, fromHeader, "response problem")
			f.Load(site)
			f.operate("api/grant", `"unlimited": true, "for": "48h"`)
			f.operate("api/ban", `"for": "24h", "reason": "secret"`)
			f.operate("api/revoke", "")
			f.OnAnotherNode(site)
			refusal := f.Expect("429*2", "/").Has("Retry-After", "86400", "RateLimit", `"api";r=0;t=86400`)
			equal(f, "whether the client sees the reason", strings.Contains(fmt.Sprint(refusal.Header(), refusal.Body), "secret"), false)
			f.Expect("429", "/", rated("unlimited")...).Has("Retry-After", "86400", "RateLimit", "")
			f.Expect("200", "/", "from", "192.0.2.2")
			equal(f, "refusals by the ban", f.Metric("refusals_total", "ban"), 3)
			f.standing("api", "0")
			f.operate("api/reset", "")
			f.Expect("200*3 429", "/")
		},
		"an unlimited key cannot hide behind a second value": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "3/1m", algorithm, fromHeader, "key {header.X-Key}", "on_missing_key reject"))
			f.Expect("200", "/", rated("unlimited")...)
			f.Expect("400", "/", "X-Rates", "unlimited", "X-Key", "banned", "X-Key", "other")
		},
		"an observing zone only reports a ban, and a reload keeps it": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "3/1m", algorithm, "mode observe"))
			equal(f, "whether the reply says so", strings.Contains(f.operate("api/ban", `"for": "1h"`), `"observing":true`), true)
			f.Expect("200", "/")
			equal(f, "would_refuse", f.Metric("decisions_total", "would_refuse"), 1)
			f.Load(zoneOf("api", "9/1h", "algorithm counter"))
			f.Expect("429", "/").Has("Retry-After", "3600")
		},
	}))
}

func TestChargesThatALaterZoneMayGiveBack(t *testing.T) {
	first := func(algorithm string) string { return zoneOf("first", "2/1d", algorithm, "ban 5s") }
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"bring no ban": func(f *fixture, algorithm string) {
			auth := f.slowBackend()
			f.Load("route {\n" + first(algorithm) + slowAuth(auth.proxy) + zoneOf("second", "0/1d", "status 403") + "}")
			finish := auth.hold(2, "/?hold")
			f.Expect("429", "/").Has("Retry-After", "1")
			equal(f, "the slow requests", finish(), map[int]int{403: 2})
			f.standing("first", "0")
			f.Expect("403", "/")
		},
		"are settled once the last zone is passed": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load("route {\n" + first(algorithm) + zoneOf("second", "9/1d") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.Expect("429", "/")
			equal(f, "bans", f.Metric("bans_total"), 1)
			finish()
		},
		"or skipped": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load("route {\n" + first(algorithm) + zoneOf("second", "9/1d", "exempt 192.0.2.1") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.Expect("429", "/")
			equal(f, "bans", f.Metric("bans_total"), 1)
			finish()
		},
		"or, if there is no telling whether it will be met, once the response begins": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load("route {\n" + first(algorithm) + "@keyed header X-Key *\n" + zoneOf("second", "@keyed 9/1d") + b.proxy + "}")
			finish := b.hold(2, "/?hold")
			f.Expect("429", "/").Has("Retry-After", "1")
			finish()
			f.Expect("429", "/")
			equal(f, "bans", f.Metric("bans_total"), 1)
		},
	}))
}

func TestOnlyAZoneThatCanFollowKeepsAChargePending(t *testing.T) {
	first, second := zoneOf("first", "1/1d", "ban 5s"), zoneOf("second", "9/1d")
	for name, c := range map[string]struct {
		sites   func(f *fixture, proxy string) string
		follows bool
	}{
		"none": {func(f *fixture, proxy string) string { return f.Site("", first+proxy) }, false},
		"one in another site": {func(f *fixture, proxy string) string {
			return f.Site("example.com", first+proxy) + f.Site("", second)
		}, false},
		"one in another handle": {func(f *fixture, proxy string) string {
			return f.Site("", "handle / {\n"+first+proxy+"}\nhandle {\n"+second+"}")
		}, false},
		"one before it": {func(f *fixture, proxy string) string { return f.Site("", "route {\n"+second+first+proxy+"}") }, false},
		"one in the error routes": {func(f *fixture, proxy string) string {
			return f.Site("", first+proxy+"handle_errors {\n"+second+"}")
		}, false},
		"one in handle_response": {func(f *fixture, proxy string) string {
			return f.Site("", first+strings.TrimSpace(proxy)+" {\n@failed status 500\nhandle_response @failed {\n"+second+"}\n}")
		}, false},
		"one in a later handle": {func(f *fixture, proxy string) string {
			return f.Site("", first+"handle / {\nroute {\n"+slowAuth(proxy)+second+"}\n}")
		}, true},
		"one in a handle that does not match": {func(f *fixture, proxy string) string {
			return f.Site("", first+"handle /other {\n"+second+"}\n"+proxy)
		}, false},
		"one in a handle that another comes before": {func(f *fixture, proxy string) string {
			return f.Site("", first+"handle / {\n"+proxy+"}\nhandle {\n"+second+"}")
		}, false},
		"one whose matcher rules the request out": {func(f *fixture, proxy string) string {
			return f.Site("", "@writes not method GET HEAD\nroute {\n"+first+zoneOf("second", "@writes 9/1d")+proxy+"}")
		}, false},
		"one that a rewrite may lead to": {func(f *fixture, proxy string) string {
			return f.Site("", "route {\n"+first+slowAuth(proxy)+"rewrite / /other\n"+zoneOf("second", "/other 9/1d")+"}")
		}, true},
		"or a rewrite in a response's routes": {func(f *fixture, proxy string) string {
			return f.Site("", "route {\n"+first+strings.TrimSpace(proxy)+" {\nhandle_response {\nrewrite * /other\n}\n}\n"+zoneOf("second", "/other 9/1d")+"}")
		}, true},
		"or another Host": {func(f *fixture, proxy string) string {
			return f.Site("", "@inner host inner\nroute {\n"+first+slowAuth(proxy)+"request_header host inner\n"+zoneOf("second", "@inner 9/1d")+"}")
		}, true},
		"or a placeholder": {func(f *fixture, proxy string) string {
			return f.Site("", "@named path /{vars.name}x\nroute {\n"+first+slowAuth(proxy)+zoneOf("second", "@named 9/1d")+"}")
		}, true},
		"one after its handle": {func(f *fixture, proxy string) string {
			return f.Site("", "handle / {\n"+first+"}\nroute {\n"+slowAuth(proxy)+second+"}")
		}, true},
		"one in a named route": {func(f *fixture, proxy string) string {
			return "&(x) {\n" + second + "}\n" + f.Site("", first+slowAuth(proxy)+"invoke x")
		}, true},
		"one after its named route": {func(f *fixture, proxy string) string {
			return "&(x) {\n" + first + "}\n" + f.Site("", "route {\ninvoke x\n"+slowAuth(proxy)+second+"}")
		}, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			b := f.slowBackend()
			f.LoadSites(c.sites(f, b.proxy))
			defer b.hold(1, "/?hold")()
			f.Expect("429", "/")
			equal(t, "banned", f.Metric("bans_total") == 1, !c.follows)
		})
	}
}

func TestABanOutlastsItsWindowAndIsNotProlonged(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "2/1m", "ban 10m"))
	f.Expect("200*2", "/")
	f.At(10 * time.Second)
	f.Expect("429", "/").Has("Retry-After", "600")
	f.At(5*time.Minute + 10*time.Second)
	f.Expect("429", "/").Has("Retry-After", "300")
	f.At(10*time.Minute + 10*time.Second)
	f.Expect("200", "/")
}
