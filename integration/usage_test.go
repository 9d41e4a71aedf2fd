package integration

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestTheUsageHandler(t *testing.T) {
	site := func(zones string) string { return "route {\nsliding_ratelimit_usage /usage api other\n" + zones + "}" }
	const untouched = `{"zone":"other","unlimited":false,"banned":false,"windows":[{"limit":9,"window":"1h","used":0,"remaining":9,"reset":0}]}]}`
	other := zoneOf("other", "/other 9/1h")
	everyStore(t, map[string]func(*fixture){
		"a limited caller reads its own numbers, and changes none": func(f *fixture) {
			f.Load(site(zoneOf("api", "60/1m", "key {header.X-Org}", fromHeader) + other))
			acme := []string{"X-Org", "acme", "X-Rates", "3/1m 100/calendar-month 2/concurrent"}
			f.Expect("200*3 429", "/", acme...)
			f.At(10 * time.Second)
			for range 10 {
				f.Expect("200", "/usage", acme...).Has("Cache-Control", "no-store", "Content-Type", "application/json", "RateLimit", "").
					Says(`{"zones":[{"zone":"api","unlimited":false,"banned":false,"windows":[{"limit":3,"window":"1m","used":3,"remaining":0,"reset":50},` +
						`{"limit":100,"window":"calendar-month","used":3,"remaining":97,"reset":1123190},{"limit":2,"window":"concurrent","used":0,"remaining":2,"reset":0}]},` + untouched)
			}
			f.Expect("200", "/usage", "X-Org", "another").
				Says(`{"zones":[{"zone":"api","unlimited":false,"banned":false,"windows":[{"limit":60,"window":"1m","used":0,"remaining":60,"reset":0}]},` + untouched)
			equal(f, "decisions", f.Metric("decisions_total"), 4)
		},
		"it tells of bans and grants, and never of their reasons": func(f *fixture) {
			f.Load(site(zoneOf("api", "2/1m", fromHeader, "ban 1h", "exempt 192.0.2.9") + other))
			answer := func(standing string) string { return `{"zones":[{"zone":"api",` + standing + "}," + untouched }
			f.Expect("200", "/usage", "from", "192.0.2.9").Says(answer(`"unlimited":true,"banned":false,"windows":[]`))
			f.Expect("200*2 429", "/")
			f.Expect("200", "/usage").Says(answer(`"unlimited":false,"banned":true,"windows":[{"limit":2,"window":"1m","used":2,"remaining":0,"reset":3600}]`))
			f.operate("api/reset", "")
			f.operate("api/grant", `"rates": ["7/1m"], "for": "1h", "reason": "secret"`)
			f.Expect("200", "/usage").Says(answer(`"unlimited":false,"banned":false,"windows":[{"limit":7,"window":"1m","used":0,"remaining":7,"reset":0}]`))
			f.operate("api/revoke", "")
			f.operate("api/ban", `"for": "2h", "reason": "secret"`)
			f.Expect("200", "/usage").Says(answer(`"unlimited":false,"banned":true,"windows":[{"limit":2,"window":"1m","used":0,"remaining":0,"reset":7200}]`))
			f.Expect("200", "/usage", rated("unlimited")...).Says(answer(`"unlimited":true,"banned":true,"windows":[]`))
		},
	})

	f := newFixture(t)
	f.Load(site(zoneOf("api", "1/1m", "key {header.X-Org}", "on_missing_key reject", "redis "+testserver.Address(testserver.Port(t))) + other))
	f.Expect("400", "/usage").Has("Cache-Control", "no-store")
	equal(t, "without the store", f.Get("/usage", "X-Org", "acme").Has("Retry-After", "1").Code, http.StatusServiceUnavailable)
}

// Equal reads of a key reach Redis as one, unless each also counts the key's slots. So it
// takes a zone with a concurrent rate for such a flood to fill the way to the store.
func TestARefusedKeyThatFloodsTheUsageHandlerMakesNoOtherKeyFallBack(t *testing.T) {
	const (
		callsASecond, bytesACall = 4000, 40
		flood, others            = 3 * callsASecond, 50
	)
	relay := testserver.StartRelay(t, testserver.SharedRedis(t).KeepingKeys())
	f := newFixture(t)
	f.Store = fmt.Sprintf("redis %s {\nprefix %s\ntimeout 1s\n}", relay.Address, testserver.Namespace())
	f.Load("route {\nsliding_ratelimit_usage /usage api\n" + zoneOf("api", "1/1h 9/concurrent") + "}")
	f.Expect("200 429", "/")
	relay.Throttle(callsASecond * bytesACall)

	var requests sync.WaitGroup
	var admitted atomic.Int64
	for i := range others {
		for range flood / others {
			requests.Go(func() { f.Get("/usage") })
		}
		requests.Go(func() {
			if f.Get("/", "from", fmt.Sprint("203.0.113.", i)).Code == http.StatusOK {
				admitted.Add(1)
			}
		})
	}
	requests.Wait()
	equal(t, "other keys that were admitted", admitted.Load(), others)
	equal(t, "decisions without the store", f.Metric("fallback_decisions_total"), 0)
	usage := f.Expect("200", "/usage").Body.String()
	equal(t, "whether "+usage+" has the refused key's numbers", strings.Contains(usage, `"window":"1h","used":1,"remaining":0,`), true)
}
