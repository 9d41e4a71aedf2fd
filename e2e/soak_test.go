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

// soak is a zone, and the traffic on it.
type soak struct {
	limit, keys int
	window      time.Duration
	lease       bool
}

// TestSoak disturbs three nodes and their Redis, and then checks by the
// client's own clock that no key ever passed its limit.
func TestSoak(t *testing.T) {
	t.Run("without leases", soak{limit: 20, keys: 4, window: time.Second}.run)
	t.Run("with leases", soak{limit: 100, keys: 2, window: 3 * time.Second, lease: true}.run)
}

func (s soak) site(redis *testserver.Redis, timeout string) string {
	options := []string{"on_error deny", redisServer(redis).block(timeout)}
	if s.lease {
		options = append(options, "lease")
	}
	return zoneAt("api", fmt.Sprintf("%d/%s", s.limit, s.window), options...)
}

func (s soak) run(t *testing.T) {
	redis := testserver.StartRedis(t)
	site := s.site(redis, "")
	nodes := []*node{startCaddy(t, site), startCaddy(t, site), startCaddy(t, site)}

	var wg sync.WaitGroup
	began := time.Now()
	repeat := func(pause time.Duration, do func()) {
		wg.Go(func() {
			for ; time.Since(began) < *soakFor; time.Sleep(pause) {
				do()
			}
		})
	}
	var reloads atomic.Int64
	repeat(50*time.Millisecond, func() {
		// A changed timeout makes new connections, and an unchanged one keeps them.
		n := nodes[rand.IntN(3)]
		if n.tryLoad(n.caddyfile(s.site(redis, fmt.Sprintf("timeout %dms", 250+rand.IntN(2))))).status == http.StatusOK {
			reloads.Add(1)
		}
	})
	repeat(170*time.Millisecond, func() { redis.Client.ScriptFlush(t.Context()) })
	repeat(230*time.Millisecond, func() { redis.Client.ClientKillByFilter(t.Context(), "type", "normal") })

	var mu sync.Mutex
	admitted := make([][]admission, s.keys)
	statuses := map[int]int{}
	for range 16 {
		repeat(time.Millisecond, func() {
			key, sent := s.keyAt(time.Since(began)), time.Now()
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

	var leased float64
	if s.lease {
		leased = fleet(nodes).leased("api")
	}
	t.Logf("%d reloads, %v requests from leases; statuses (0 is a connection that a reload closed): %v", reloads.Load(), leased, statuses)
	if reloads.Load() == 0 || statuses[http.StatusTooManyRequests] == 0 || statuses[http.StatusOK] <= s.keys*s.limit || s.lease && leased == 0 {
		t.Error("the soak put too little pressure on the limit")
	}
	for key, all := range admitted {
		// The store's clock ticks in milliseconds.
		if most := mostWithin(all, s.window-time.Millisecond); most > s.limit || !s.lease && len(all) <= s.limit {
			t.Errorf("key %d: %d of its %d admissions lie within one window; the limit is %d", key, most, len(all), s.limit)
		}
	}
}

// keyAt picks a request's key. One that stays at its limit gets no lease, so with leases
// the keys take turns, which drift against the window.
func (s soak) keyAt(elapsed time.Duration) int {
	if s.lease {
		return int(elapsed/(s.window*2/5)) % s.keys
	}
	return rand.IntN(s.keys)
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
