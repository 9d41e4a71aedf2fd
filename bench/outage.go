package main

import (
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// outageSuite has a node admit many keys without its store, and times their way back, under load.
func outageSuite(s *session) {
	const keys = 100_000
	binary, redis, postgres := s.buildCaddy(), testserver.StartRedis(s), testserver.StartPostgres(s, "-c", "fsync=on")
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}
	zones := 0
	heading("Writing 100,000 keys back after an outage", "Store", "Seconds", "Live requests a second meanwhile", "Of those, decided without the store", "Dropped")
	for _, store := range []struct {
		name, options string
		*testserver.Process
	}{
		{"Redis", fmt.Sprintf(`"redis": {"addresses": [%q]}`, redis.Address), redis.Process},
		{"PostgreSQL", fmt.Sprintf(`"postgres": {"url": %q}`, postgres.URL), postgres.Process},
	} {
		var seconds, live, alone, dropped series
		interleave(1, func(int) {
			zones++
			node := caddyCase(s, binary, fmt.Sprintf(
				`{"handler": "sliding_ratelimit", "zone": "case%d", "limit": 1000, "window": "1d", "key": "{header.X-Key}", %s}`, zones, store.options))()
			defer node.Kill()
			ask := func(key string) {
				request, _ := http.NewRequest(http.MethodGet, "http://"+node.address, nil)
				request.Header.Set("X-Key", key)
				response, err := client.Do(request)
				s.check(err)
				_, _ = io.Copy(io.Discard, response.Body)
				s.check(response.Body.Close())
			}
			await := func(series string, want float64) {
				for node.metrics(s).count(series) != want {
					time.Sleep(50 * time.Millisecond)
				}
			}

			store.Stop(syscall.SIGINT)
			callers(new(atomic.Int64), func(n int64) bool { return n >= keys }, func(n int64) { ask(fmt.Sprint("missed", n)) })
			store.Start()
			await("store_up", 1)

			var written atomic.Bool
			began, before := time.Now(), node.metrics(s)
			go func() { await("journal_changes", 0); written.Store(true) }()
			asked := callers(new(atomic.Int64), func(int64) bool { return written.Load() }, func(n int64) { ask(fmt.Sprint("live", n%2000)) })
			took, after := time.Since(began).Seconds(), node.metrics(s)
			if got := after.count("journal_written_total") + after.count("journal_dropped_total"); got < keys {
				s.Fatalf("only %.0f changes were in the journal", got)
			}
			seconds, live = append(seconds, took), append(live, float64(asked)/took)
			alone = append(alone, after.count("fallback_decisions_total")-before.count("fallback_decisions_total"))
			dropped = append(dropped, after.count("journal_dropped_total"))
		})
		row(store.name, seconds.spread(1), live.spread(0), fmt.Sprint(alone.quantile(1)), fmt.Sprint(dropped.quantile(1)))
	}
}
