package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// longestScripts sends the batches that give one script the most to do, and reads
// its time from the server's slow log.
func longestScripts(s *session, server *testserver.Redis) {
	ctx, now := context.Background(), int64(epoch)
	backend := redis.Options{Addresses: []string{server.Address}, Prefix: "srl", Clock: func() int64 { return now }}.Open(func(string) {})
	conn, err := backend.Connect(ctx, "")
	s.check(err)
	defer conn.Close()
	run := func(calls []*shared.Call) {
		conn.Run(ctx, calls)
		for _, call := range calls {
			s.check(call.Err)
		}
	}
	takes := func(limits *store.Limits, keys int, cost int64) (calls []*shared.Call) {
		for _, key := range digests(keys) {
			calls = append(calls, &shared.Call{Op: store.Op{Key: key, Limits: limits, Cost: cost, Amount: cost}})
		}
		return calls
	}
	// refunds fills logs with entries, and returns the refunds of the first few.
	refunds := func(keys, first, later int, cost int64) func(*store.Limits) []*shared.Call {
		return func(limits *store.Limits) (batch []*shared.Call) {
			for i := range first + later {
				now++
				calls := takes(limits, keys, cost)
				run(calls)
				for _, call := range calls {
					if i < first {
						call.Op.Kind, call.Op.Amount, call.Op.Receipt = store.Settle, -cost, call.Result.Receipt()
						batch = append(batch, call)
					}
				}
			}
			return batch
		}
	}
	// removals opens charges on one key, which hold slots too, and returns the refunds of the newest few.
	removals := func(open, last int) func(*store.Limits) []*shared.Call {
		return func(limits *store.Limits) (calls []*shared.Call) {
			limits.Slots, limits.HasSlots = int64(open), true
			for range open {
				call := takes(limits, 1, 1)[0]
				call.Op.Tracking = &store.Tracking{InFlight: store.InFlight{ID: rand.Uint64() | 1, Amount: 1, Slot: true}, Claim: true, Life: hour}
				calls = append(calls, call)
			}
			run(calls)
			for _, call := range calls {
				call.Op.Kind, call.Op.Amount, call.Op.Receipt = store.Settle, -1, call.Result.Receipt()
				call.Op.Tracking = &store.Tracking{InFlight: store.InFlight{ID: call.Op.Tracking.ID}, Life: hour}
			}
			return calls[open-last:]
		}
	}
	cases := []struct {
		name    string
		prepare func(*store.Limits) []*shared.Call
		longest series
	}{
		{name: "8,000 new keys", prepare: func(limits *store.Limits) []*shared.Call { return takes(limits, 8000, 1) }},
		{name: "256 refunds before 5,000 entries", prepare: refunds(1, 256, 5000, 1)},
		{name: "256 refunds before 9,700 entries, with costs", prepare: refunds(1, 256, 9700, 3)},
		{name: "A refund before 9,999 entries, with costs, on each of 8 keys", prepare: refunds(8, 1, 9999, 3)},
		{name: "The newest 256 of a key's 10,000 slots and open charges end", prepare: removals(10_000, 256)},
	}
	interleave(len(cases), func(i int) {
		now++
		limits := limitsOf(fmt.Sprint("longest", now), algorithms.Log, 100_000, hour)
		limits.MaxEntries = 100_000 // so that no entries merge
		batch := cases[i].prepare(limits)
		server.Do("config", "set", "slowlog-log-slower-than", 100)
		server.Do("slowlog", "reset")
		run(batch)
		var longest time.Duration
		for _, entry := range server.Client.SlowLogGet(ctx, 128).Val() {
			longest = max(longest, entry.Duration)
		}
		cases[i].longest = append(cases[i].longest, longest.Seconds()*1000)
	})
	heading("The longest script of a batch", "Batch", "ms", "Worst round")
	for _, c := range cases {
		row(c.name, c.longest.spread(1), fmt.Sprintf("%.1f", c.longest.quantile(1)))
	}
}
