package main

import (
	"fmt"
	"runtime"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// flowsSuite keeps 10,000 flows waiting, and admits them one by one as a million new ones come.
func flowsSuite(*session) {
	const flows, requests = 10_000, 1_000_000
	queues, limits := queue.New(new(keymap.Budget)), &store.Limits{Windows: []algorithms.Window{{Limit: 1, Size: 1000}}}
	admitted, waiters := decision.OfWindow(limits, algorithms.Status{}), make(chan *queue.Waiter, flows)
	arrivals := 0
	arrive := func() {
		arrivals++
		flow := queue.Flow{ClassWeight: 1, Weight: 1, Guess: 1, ID: store.Key{byte(arrivals), byte(arrivals >> 8), byte(arrivals >> 16)}}
		waiters <- queues.JoinFlow(store.Key{}, 1, limits, flow, queue.Limits{OfKey: flows, OfZone: flows + 1})
	}
	for range flows {
		arrive()
	}
	heading("The fair order, among 10,000 flows", "New addresses", "µs to admit one and add another", "Heap in MiB")
	for arrivals < requests {
		began := time.Now()
		for range requests / 4 {
			w := <-waiters // each is new, so the oldest is next
			w.Leave(admitted)
			w.Served(1)
			arrive()
		}
		took := microsEach(time.Since(began), requests/4)
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		row(fmt.Sprint(arrivals-flows), fmt.Sprintf("%.1f", took), fmt.Sprintf("%.1f", float64(memory.HeapAlloc)/(1<<20)))
	}
}
