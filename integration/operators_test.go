package integration

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

const usualClient = `"key":"192.0.2.1","fingerprint":"596775da6b024301484404012145aaf6"`

func TestGrants(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a grant adds to what was spent, and ends": func(f *fixture, algorithm string) {
			site := zoneOf("api", "3/1m 100/1d", algorithm)
			f.Load(site)
			f.Expect("200*3 429", "/")
			f.operate("api/grant", `"rates": ["10/1m"], "for": "30s"`)
			f.Expect("200*3", "/").Has("RateLimit-Policy", `"api_1m";q=10;w=60, "api_1d";q=100;w=86400`)
			f.OnAnotherNode(site)
			f.Expect("200*4 429", "/").Has("RateLimit-Limit", "10")
			f.Expect("200*3 429", "/", "from", "192.0.2.2")
			f.At(30 * time.Second)
			f.Expect("429", "/").Has("RateLimit-Limit", "3")
			f.standing("api", "10")
		},
		"a grant comes before rate_from and plans": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "3/1m", algorithm, fromHeader, "plan {query.plan} {\npro 5/1m 50/1h\nstaff unlimited\n}"))
			f.operate("api/grant", `"rates": ["9/1m"], "for": "1h"`)
			f.Expect("200", "/?plan=pro").Has("RateLimit-Policy", `"api_1m";q=9;w=60, "api_1h";q=50;w=3600`)
			f.Expect("200", "/?plan=pro", rated("4/1m 7/1s")...).Has("RateLimit-Policy", `"api_1s";q=7;w=1, "api_1m";q=9;w=60`)
			f.Expect("200", "/?plan=staff").Has("RateLimit-Policy", `"api";q=9;w=60`, "RateLimit-Remaining", "6")
			f.operate("api/grant", `"unlimited": true, "for": "1h"`)
			f.Expect("200*20", "/").Has("RateLimit", "")
			f.standing("api", "3")
			equal(f, "revoking twice", fmt.Sprint(strings.Contains(f.operate("api/revoke", ""), `"revoked":true`), strings.Contains(f.operate("api/revoke", ""), `"revoked":true`)), "true false")
			f.Expect("429", "/")
		},
		"a granted request settles, is refunded and holds slots like any": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			api := zoneOf("api", "3/1m", algorithm, "cost_header X-Cost")
			f.Load("route {\n" + api + api + zoneOf("closed", "/closed 0/1m") + b.proxy + "}")
			f.operate("api/grant", `"rates": ["100/1m", "1/concurrent"], "for": "1h"`)
			f.Expect("200", "/?cost=40").Has("RateLimit-Remaining", "60")
			f.Expect("429", "/closed")
			finish := b.hold(1, "/?hold")
			f.Expect("429", "/").Has("Retry-After", "1")
			equal(f, "running", f.Metric("running_requests", "api"), 1)
			finish()
			f.standing("api", "41")
		},
	}))
}

func TestOperatorsLists(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"lists have the whole fleet's, with addresses": func(f *fixture, algorithm string) {
			site := zoneOf("api", "2/1m 9/1h", algorithm, "key {header.X-Key}", "ban 3h", "cost {query.cost}", fromHeader)
			f.Load(site)
			f.Expect("200*2 429", "/")
			f.Expect("200", "/?cost=70", "X-Key", "token", "X-Rates", "99/1d")
			f.admin("api/ban", `{"key": "token", "for": "1h", "reason": "leaked\u001b[2J"}`)
			f.operate("api/grant", `"rates": ["5/1m, 7/1s"], "for": "2h", "reason": "sorry"`)
			f.OnAnotherNode(site)

			const token = `"key":"524e21f72282852fcd347b3508987311","fingerprint":"524e21f72282852fcd347b3508987311"`
			equal(f, "bans", f.admin("api/bans", ""), `[{`+token+`,"ends_in":3600,"reason":"leaked\u001b[2J","automatic":false},`+
				`{`+usualClient+`,"ends_in":10800,"reason":"","automatic":true}]`)
			const granted = `"ends_in":7200,"reason":"sorry","rates":["7/1s","5/1m"],"unlimited":false`
			equal(f, "grants", f.admin("api/grants", ""), `[{`+usualClient+`,`+granted+`}]`)
			equal(f, "top", f.admin("api/top?by=usage", ""), `[{`+token+`,"used":70,"window":"1d"},{`+usualClient+`,"used":2,"window":"1h"}]`)
			equal(f, "inspect", f.admin("api/inspect", `{"key": "token"}`), `{"zone":"api",`+token+`,"windows":[`+
				`{"limit":2,"window":"1m","used":0,"remaining":0,"reset":3600},{"limit":9,"window":"1h","used":0,"remaining":0,"reset":3600},{"window":"1d","used":70}],`+
				`"banned":true,"ban_ends_in":3600,"operator_ban":{"ends_in":3600,"reason":"leaked\u001b[2J"},"rate_from":"{http.request.header.X-Rates}"}`)
			equal(f, "whether inspect has the grant", strings.Contains(f.operate("api/inspect", ""), `"grant":{`+granted), true)

			f.operate("api/revoke", "")
			equal(f, "whether the ban alone names the address", strings.Contains(f.admin("api/bans", ""), usualClient), true)
			f.operate("api/reset", "")
			equal(f, "whether the store keeps the address", strings.Contains(f.Dump(), ".address"), false)
		},
		"a list keeps the leaders of many": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "1000/1m", algorithm, "key {query.cost}", "cost {query.cost}"))
			for cost := range 300 {
				f.Expect("200", fmt.Sprint("/?cost=", 1+cost*7%300))
			}
			top := f.admin("api/top?by=usage&limit=3", "")
			equal(f, "the leaders", regexp.MustCompile(`"used":\d+`).FindAllString(top, -1), []string{`"used":300`, `"used":299`, `"used":298`})
		},
	}))
}

func TestOperatorsChangesAreLoggedAndEmitted(t *testing.T) {
	f := newFixture(t)
	f.LoadJSON(testcaddy.WithEventRecorder(f.Adapt(f.Site("", zoneOf("api", "1/1m")))))
	for _, step := range [][3]string{
		{"ban", `"for": "1h", "reason": "a\nb"`, `operator_banned map[for:3600 key:192.0.2.1 reason:"a\nb" zone:api]`},
		{"grant", `"for": "2d", "rates": ["9/min"]`, "granted map[for:172800 key:192.0.2.1 rates:[9/1m] reason: unlimited:false zone:api]"},
		{"unban", "", "unbanned map[key:192.0.2.1 zone:api]"},
		{"revoke", "", "revoked map[key:192.0.2.1 zone:api]"},
		{"reset", "", "reset map[key:192.0.2.1 zone:api]"},
	} {
		f.operate("api/"+step[0], step[1])
		equal(t, "the event", testcaddy.NextEvent(), "sliding_ratelimit_"+step[2])
	}
	for range 30 {
		f.operate("api/ban", `"for": "1h"`)
		testcaddy.NextEvent()
	}
	equal(t, "lines", f.Logged("operator "), 35)
}
