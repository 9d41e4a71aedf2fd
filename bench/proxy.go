package main

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// proxyCase is a server of its own under one load.
type proxyCase struct {
	name  string
	load  load
	start func() *proxy
	ours  bool

	base   *proxyCase   // the same server with no limiter
	rivals []*proxyCase // what else its target speaks of

	*proxy
	perSecond, p50, p99, cpu, redisCPU, batch series
}

type proxy struct {
	*testserver.Process
	address, admin string
}

func proxyCases(s *session, redis, postgres string) (cases []*proxyCase) {
	binary, earlier := s.buildCaddy(), s.buildEarlier()
	many, busy, lone, flood := load{connections: 64, keys: 2000}, load{connections: 64, keys: 200}, load{connections: 1, keys: 2000}, load{connections: 64, keys: 1, refused: true}
	add := func(name string, l load, start func() *proxy, base *proxyCase, rivals ...*proxyCase) *proxyCase {
		c := &proxyCase{name: name, load: l, start: start, rivals: slices.DeleteFunc(rivals, func(c *proxyCase) bool { return c == nil })}
		c.base, cases = cmp.Or(base, c), append(cases, c)
		return c
	}
	ours := func(name string, l load, options string, base *proxyCase, rivals ...*proxyCase) {
		limit := 1000
		if l.refused {
			limit = 1
		} else if l == busy {
			limit = 1_000_000
		}
		for _, algorithm := range []string{"log", "counter"} {
			start := func(binary string) func() *proxy {
				return caddyCase(s, binary, handler(len(cases), limit, algorithm, options))
			}
			rivals := slices.Clone(rivals)
			if earlier != "" {
				rivals = append(rivals, add(name+", "+algorithm+", at "+*against, l, start(earlier), base))
			}
			add(name+", "+algorithm, l, start(binary), base, rivals...).ours = true
		}
	}
	mholt := func(name string, l load, limit int, base *proxyCase) *proxyCase {
		if *mholtPath == "" {
			return nil
		}
		return add(name, l, caddyCase(s, *mholtPath, fmt.Sprintf(
			`{"handler": "rate_limit", "rate_limits": {"bench": {"key": "{http.request.header.X-Key}", "window": "1m", "max_events": %d}}}`, limit)), base)
	}
	// With deny, a store that fails shows as errors instead of as speed.
	overRedis := fmt.Sprintf(`, "redis": {"addresses": [%q]}, "on_error": "deny"`, redis)
	const daily = `, "rates": [{"limit": 100000, "window": "1d"}]`
	overPostgres := fmt.Sprintf(`, "postgres": {"url": %q}, "on_error": "deny"`, postgres)
	textbook := caddyCase(s, binary, fmt.Sprintf(`{"handler": "baseline", "redis": %q}`, redis))

	bare := add("Bare Caddy", many, caddyCase(s, binary), nil)
	ours("Memory, headers off", many, `, "headers": ["off"]`, bare, mholt("mholt/caddy-ratelimit", many, 1000, bare))
	ours("Memory", many, "", bare, add("Only the five headers", many, caddyCase(s, binary, `{"handler": "baseline"}`), bare))
	ours("Redis", many, overRedis, bare, add("Textbook Redis", many, textbook, bare))
	ours("Redis, two windows", many, overRedis+daily, bare)
	ours("PostgreSQL", many, overPostgres, bare)
	// Only for a long window does a node remember what the store has said.
	ours("Redis, a long window", many, fmt.Sprintf(`, "redis": {"addresses": [%q], "timeout": "5s"}`, redis)+daily, bare)
	logged := func(unlogged bool) func() *proxy {
		return caddyCase(s, binary, handler(len(cases), 1000, "log", fmt.Sprintf(`, "postgres": {"url": %q, "table": "t%d", "unlogged": %t}, "on_error": "deny"`, postgres, len(cases), unlogged)))
	}
	add("PostgreSQL, logged", many, logged(false), bare, add("PostgreSQL, unlogged", many, logged(true), bare))
	ours("Redis, with lease", busy, overRedis+`, "lease": true`, bare)
	// No reply has this status, so every charge is given back.
	const byStatus = `, "count": "status", "count_status": [404]`
	ours("Redis, by status", many, overRedis+byStatus, bare)
	ours("PostgreSQL, by status", many, overPostgres+byStatus, bare)
	const withSlots = `, "rates": [{"limit": 100, "window": "concurrent"}]`
	ours("Memory, with slots", many, withSlots, bare)
	ours("Redis, with slots", many, overRedis+withSlots, bare)
	ours("PostgreSQL, with slots", many, overPostgres+withSlots, bare)
	ours("Memory, with max_wait", many, `, "max_wait": "1s"`, bare)
	capped := func(name, fair, cookie string, rivals ...*proxyCase) *proxyCase {
		return add(name, load{connections: 64, keys: 2000, cookie: cookie},
			caddyCase(s, binary, `{"handler": "sliding_ratelimit", "limit": 100, "window": "concurrent", "key": "global", "max_wait": "5s", "fair": "`+fair+`"}`), bare, rivals...)
	}
	unfair := capped("A cap", "", "")
	capped("A cap, fair to tenants", "{header.X-Key}", "", unfair)
	capped("A cap, fair to strangers", "visitors", "", unfair)
	capped("A cap, fair to a cookie", "visitors", cookieAged(time.Hour), unfair)

	theirFlood := mholt("Flood, mholt/caddy-ratelimit", flood, 1, bare)
	ours("Flood, memory", flood, "", bare, theirFlood)
	ours("Flood, Redis", flood, overRedis, bare, theirFlood)
	ours("Flood, PostgreSQL", flood, overPostgres, bare, theirFlood)

	bareLone := add("One connection, bare Caddy", lone, caddyCase(s, binary), nil)
	ours("One connection, Redis", lone, overRedis, bareLone, add("One connection, textbook Redis", lone, textbook, bareLone))

	if *traefikPath != "" {
		add("Traefik's Redis limiter", many, traefik(s, redis), add("Bare Traefik", many, traefik(s, ""), nil))
	}
	return cases
}

// handler limits each X-Key by the minute, in a zone of its own. options are more JSON fields.
func handler(zone, limit int, algorithm, options string) string {
	return fmt.Sprintf(`{"handler": "sliding_ratelimit", "zone": "case%d", "limit": %d, "window": "1m", "key": "{header.X-Key}", "algorithm": %q%s}`,
		zone, limit, algorithm, options)
}

func caddyCase(s *session, binary string, handlers ...string) func() *proxy {
	return func() *proxy {
		p := &proxy{address: testserver.Address(testserver.Port(s)), admin: testserver.Address(testserver.Port(s))}
		config := s.file("caddy.json", fmt.Sprintf(`{"admin": {"listen": %q, "config": {"persist": false}},
			"apps": {"http": {"servers": {"bench": {"listen": [%q], "routes": [{"handle": [%s]}]}}}}}`,
			p.admin, p.address, strings.Join(append(handlers, `{"handler": "static_response", "body": "OK"}`), ",")))
		p.Process = testserver.Run(s, func() *exec.Cmd { return caddyWithKnownSecret(s, binary, config) }, testserver.Listening(p.address))
		return p
	}
}

// traefik answers with its own ping service, behind its limiter if redis is set.
func traefik(s *session, redis string) func() *proxy {
	return func() *proxy {
		config := "http:\n  routers:\n    bench:\n      rule: PathPrefix(`/`)\n      service: ping@internal\n"
		if redis != "" {
			config += fmt.Sprintf(`      middlewares: [limit]
  middlewares:
    limit:
      rateLimit: {average: 1000, period: 1m, burst: 1000, sourceCriterion: {requestHeaderName: X-Key}, redis: {endpoints: [%q]}}
`, redis)
		}
		p := &proxy{address: testserver.Address(testserver.Port(s))}
		args := []string{
			"--global.checkNewVersion=false", "--global.sendAnonymousUsage=false", "--ping.manualRouting",
			"--entryPoints.web.address=" + p.address, "--providers.file.filename=" + s.file("routes.yml", config),
		}
		p.Process = testserver.Run(s, func() *exec.Cmd { return exec.Command(*traefikPath, args...) }, func() error {
			_, err := fetch("http://" + p.address)
			return err
		})
		return p
	}
}

func fetch(url string) ([]byte, error) {
	response, err := http.Get(url)
	if err != nil {
		return nil, err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", url, response.Status)
	}
	return io.ReadAll(response.Body)
}

func matchesOnly(s *session, name string) bool {
	matches, err := regexp.MatchString(*only, name)
	s.check(err)
	return matches
}

func selected(s *session, cases []*proxyCase) []*proxyCase {
	wanted := map[*proxyCase]bool{}
	for _, c := range cases {
		if matchesOnly(s, c.name) {
			for _, needed := range append(c.rivals, c, c.base) {
				wanted[needed] = true
			}
		}
	}
	return slices.DeleteFunc(cases, func(c *proxyCase) bool { return !wanted[c] })
}

func proxySuite(s *session) {
	redis, w := testserver.StartRedis(s), newWrk(s)
	cases := selected(s, proxyCases(s, redis.Address, testserver.StartPostgres(s, "-c", "fsync=on").URL))
	// A process keeps its luck with memory for life, which more rounds would not cancel.
	processes := make([][]*proxy, len(cases))
	for range *replicas {
		for i, c := range cases {
			c.proxy = c.start()
			processes[i] = append(processes[i], c.proxy)
			w.run(c.name, c.address, c.load, time.Second) // warms it up
		}
	}
	interleave(len(cases), func(i int) {
		c := cases[i]
		c.proxy = processes[i][len(c.perSecond)%*replicas]
		calls, cpu, redisCPU := redis.ScriptCalls(), cpuTime(c.PID()), cpuTime(redis.PID())
		r := w.run(c.name, c.address, c.load, *roundTime)
		c.perSecond, c.p50, c.p99 = append(c.perSecond, r.perSecond), append(c.p50, r.p50), append(c.p99, r.p99)
		c.cpu = append(c.cpu, microsEach(cpuTime(c.PID())-cpu, r.requests))
		c.redisCPU = append(c.redisCPU, microsEach(cpuTime(redis.PID())-redisCPU, r.requests))
		c.batch = append(c.batch, float64(r.requests)/float64(max(1, redis.ScriptCalls()-calls)))
	})
	printProxyTables(cases)
	if *chartFile != "" {
		s.check(os.WriteFile(*chartFile, chart(cases), 0o644))
	}
	for _, c := range cases {
		if *profiles != "" && c.ours {
			go w.run(c.name, c.address, c.load, 5*time.Second)
			profile, err := fetch("http://" + c.admin + "/debug/pprof/profile?seconds=6")
			s.check(err)
			s.check(os.WriteFile(filepath.Join(*profiles, regexp.MustCompile(`\W+`).ReplaceAllString(c.name, "-")+".pprof"), profile, 0o644))
		}
	}
}

func printProxyTables(cases []*proxyCase) {
	heading("Through the proxy", "Case", "Requests/s", "Share of bare", "p50 µs", "p99 µs", "Proxy CPU µs", "Redis CPU µs", "Requests a call")
	for _, c := range cases {
		var share, redisCPU, batch string
		if c.base != c {
			share = c.perSecond.over(c.base.perSecond).spread(2)
		}
		if strings.Contains(c.name, "Redis") {
			redisCPU, batch = c.redisCPU.spread(1), fmt.Sprintf("%.0f", c.batch.median())
		}
		row(c.name, c.perSecond.spread(0), share, c.p50.spread(0), c.p99.spread(0), c.cpu.spread(1), redisCPU, batch)
	}
	heading("Against rivals, round by round", "Case", "Rival", "Throughput", "p50", "p99", "Proxy CPU")
	for _, c := range cases {
		for _, r := range c.rivals {
			row(c.name, r.name, c.perSecond.over(r.perSecond).spread(2), c.p50.over(r.p50).spread(2), c.p99.over(r.p99).spread(2), c.cpu.over(r.cpu).spread(2))
		}
	}
}
