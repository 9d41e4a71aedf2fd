package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// Every request of the customers suite has statedRates in X-Rates, which are the zones' own as well.
const statedRates = "900000/1m 900000000/1d"

func customersSuite(s *session) {
	if matchesOnly(s, "chain") {
		customersInChain(s)
	}
	if matchesOnly(s, "proxy") {
		customersThroughProxy(s)
	}
}

// fillOverrides gives a zone the most bans and grants, none of them for a key of the load.
func fillOverrides(zone string, post func(path, body string)) {
	for i := range override.Max / 2 {
		post(admin.ZonesPath+"/"+zone+"/ban", fmt.Sprintf(`{"key": "banned-%d", "for": "1d", "reason": "ticket %[1]d"}`, i))
		post(admin.ZonesPath+"/"+zone+"/grant", fmt.Sprintf(`{"key": "granted-%d", "for": "1d", "rates": ["%[1]d/1m"]}`, i))
	}
}

// customersInChain has no network to hide a difference. Its many short rounds resolve a percent.
func customersInChain(s *session) {
	const keys, roundsEach = 2000, 20
	site := func(zone, option string) string {
		return "sliding_ratelimit " + statedRates + " {\nzone " + zone + "\nalgorithm counter\nkey {header.X-Key}\n" + option + "\n}\nrespond ok"
	}
	titles := []string{"A fixed rate", "The same again", "`rate_from`", "10,000 bans and grants"}
	servers := s.loadSites([]string{site("fixed", ""), site("again", ""), site("stated", "rate_from {header.X-Rates}"), site("full", "")})
	module, err := caddy.GetModule("admin.api.sliding_ratelimit")
	s.check(err)
	api := module.New().(caddy.AdminRouter).Routes()[0].Handler
	fillOverrides("full", func(path, body string) {
		s.check(api.ServeHTTP(discard{http.Header{}}, httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))))
	})

	requests, w := make([]*http.Request, keys), discard{http.Header{}}
	for i := range requests {
		requests[i] = httptest.NewRequest(http.MethodGet, "/", nil)
		requests[i].Header = http.Header{"X-Key": {fmt.Sprint("key-", i)}, "X-Rates": {statedRates}}
	}
	// A collection in one round and not in the next would drown the difference.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	nanos := make([]series, len(servers))
	for range roundsEach {
		interleave(len(servers), func(i int) {
			runtime.GC()
			began := time.Now()
			for _, r := range requests {
				clear(w.header)
				r.Body = http.NoBody // Caddy wraps it each time
				servers[i].ServeHTTP(w, r)
			}
			nanos[i] = append(nanos[i], float64(time.Since(began)))
		})
	}
	heading("Customers, inside Caddy's chain", "Case", "Time ÷ a fixed rate's")
	for i, title := range titles[1:] {
		row(title, nanos[i+1].over(nanos[0]).spread(3))
	}
}

func (p *proxy) post(s *session, path, body string) {
	response, err := http.Post("http://"+p.admin+path, "application/json", strings.NewReader(body))
	s.check(err)
	reply, _ := io.ReadAll(response.Body)
	s.check(response.Body.Close())
	if response.StatusCode != http.StatusOK {
		s.Fatalf("%s: %s", path, reply)
	}
}

func customersThroughProxy(s *session) {
	type customerCase struct {
		proxyCase
		calls, checks series // for each request, and in each round
	}
	redis, binary, w := testserver.StartRedis(s), s.buildCaddy(), newWrk(s)
	w.rates = []string{statedRates}
	var cases []*customerCase
	add := func(name, options string, base *customerCase) *customerCase {
		c := &customerCase{proxyCase: proxyCase{name: name, load: load{connections: 64, keys: 2000}}}
		c.proxy = caddyCase(s, binary, handler(len(cases), 900_000, "log", `, "rates": [{"limit": 900000000, "window": "1d"}]`+options))()
		if base != nil {
			c.base = &base.proxyCase
		}
		cases = append(cases, c)
		return c
	}
	for _, store := range [][2]string{{"Memory", ""}, {"Redis", fmt.Sprintf(`, "redis": {"addresses": [%q]}, "on_error": "deny"`, redis.Address)}} {
		fixed := add(store[0]+", a fixed rate", store[1], nil)
		add(store[0]+", `rate_from`", store[1]+`, "rate_from": "{header.X-Rates}"`, fixed)
		full := add(store[0]+", 10,000 bans and grants", store[1], fixed)
		fillOverrides(fmt.Sprint("case", len(cases)-1), func(path, body string) { full.post(s, path, body) })
	}
	for _, c := range cases {
		w.run(c.name, c.address, c.load, time.Second) // warms it up
	}
	interleave(len(cases), func(i int) {
		c := cases[i]
		// A log's script has no use for GET, so each is a check for operators' changes.
		before, gets, cpu := c.metrics(s), redis.Calls("get"), cpuTime(c.PID())
		r := w.run(c.name, c.address, c.load, *roundTime)
		c.perSecond, c.cpu = append(c.perSecond, r.perSecond), append(c.cpu, microsEach(cpuTime(c.PID())-cpu, r.requests))
		after := c.metrics(s)
		grown := func(series string) float64 { return after.count(series) - before.count(series) }
		c.calls = append(c.calls, grown("store_duration_seconds_count")/grown("decisions_total"))
		c.checks = append(c.checks, float64(redis.Calls("get")-gets))
	})
	heading("Customers, through the proxy", "Case", "Throughput ÷ a fixed rate's", "Proxy CPU ÷ its", "Store calls a request", "Checks in a round")
	for _, c := range cases {
		var throughput, cpu string
		if c.base != nil {
			throughput, cpu = c.perSecond.over(c.base.perSecond).spread(2), c.cpu.over(c.base.cpu).spread(2)
		}
		row(c.name, throughput, cpu, fmt.Sprintf("%.4f", c.calls.median()), fmt.Sprint(c.checks.median()))
	}
}
