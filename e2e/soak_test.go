package e2e

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var soakFor = flag.Duration("soak", 5*time.Second, "how long TestSoak runs; scripts/soak gives it a minute")

// admission brackets the moment at which a request was admitted.
type admission struct{ sent, answered time.Time }

// TestSoak disturbs three nodes and their Redis, and then checks by the
// client's own clock that no key ever passed its limit.
func TestSoak(t *testing.T) {
	const limit, window, keys = 20, time.Second, 4
	redis := testserver.StartRedis(t)
	site := zoneAt("api", fmt.Sprintf("%d/%s", limit, window), "on_error deny", redisServer(redis).block())
	nodes := []*node{startCaddy(t, site), startCaddy(t, site), startCaddy(t, site)}

	var wg sync.WaitGroup
	end := time.Now().Add(*soakFor)
	repeat := func(pause time.Duration, do func()) {
		wg.Go(func() {
			for ; time.Now().Before(end); time.Sleep(pause) {
				do()
			}
		})
	}
	var reloads atomic.Int64
	repeat(50*time.Millisecond, func() {
		// A changed timeout makes new connections, and an unchanged one keeps them.
		block := redisServer(redis).block(fmt.Sprintf("timeout %dms", 250+rand.IntN(2)))
		if nodes[rand.IntN(3)].tryReload(zoneAt("api", fmt.Sprintf("%d/%s", limit, window), "on_error deny", block)).status == http.StatusOK {
			reloads.Add(1)
		}
	})
	repeat(170*time.Millisecond, func() { redis.Client.ScriptFlush(t.Context()) })
	repeat(230*time.Millisecond, func() { redis.Client.ClientKillByFilter(t.Context(), "type", "normal") })

	var mu sync.Mutex
	var admitted [keys][]admission
	statuses := map[int]int{}
	for range 16 {
		repeat(time.Millisecond, func() {
			key, sent := rand.IntN(keys), time.Now()
			status := nodes[rand.IntN(3)].get("/api", "X-Key", fmt.Sprint(key)).status
			answered := time.Now()
			mu.Lock()
			defer mu.Unlock()
			if statuses[status]++; status == http.StatusOK {
				admitted[key] = append(admitted[key], admission{sent, answered})
			}
		})
	}
	wg.Wait()

	t.Logf("%d reloads; statuses (0 is a connection that a reload closed): %v", reloads.Load(), statuses)
	if reloads.Load() == 0 || statuses[http.StatusTooManyRequests] == 0 {
		t.Error("the soak put no pressure on the limit")
	}
	for key, all := range admitted {
		// The store's clock ticks in milliseconds.
		if most := mostWithin(all, window-time.Millisecond); most > limit || len(all) <= limit {
			t.Errorf("key %d: %d of its %d admissions lie within one window; the limit is %d", key, most, len(all), limit)
		}
	}
}

// mostWithin returns the most admissions that certainly lie within one span.
func mostWithin(all []admission, span time.Duration) (most int) {
	slices.SortFunc(all, func(a, b admission) int { return a.sent.Compare(b.sent) })
	for i, first := range all {
		n := 0
		for _, a := range all[i:] {
			if a.answered.Sub(first.sent) < span {
				n++
			}
		}
		most = max(most, n)
	}
	return most
}
