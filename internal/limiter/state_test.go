package limiter

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
)

func TestOneGoroutineSweepsEveryZone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sweeper := NewSweeper()
		defer sweeper.Close()
		before := runtime.NumGoroutine()
		var nodes []*node
		for range 1000 {
			n := nodeOver(Policy{}, fleettest.Clock(0), nil)
			sweeper.Add(n.state)
			n.take(1)
			nodes = append(nodes, n)
		}
		if more := runtime.NumGoroutine() - before; more > 100 {
			t.Errorf("they take %d goroutines", more)
		}
		sweeper.Remove(nodes[0].state)
		time.Sleep(61 * time.Second)
		for i, n := range nodes {
			if stats := n.state.Table.Stats(); (stats.Bytes > 0) != (i == 0) {
				t.Fatalf("zone %d has %+v", i, stats)
			}
		}
	})
}
