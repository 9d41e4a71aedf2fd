package memory

import (
	"math/rand/v2"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// One table takes the fast path whenever it can, and its twin never does.
func TestTheUsualTakeIsTheSameAsAnyOther(t *testing.T) {
	for seed := range uint64(60) {
		random, now := rand.New(rand.NewPCG(seed, 0)), int64(savingTime)
		short, long := storeAt(&now), storeAt(&now)
		size, usual := []int64{50, 1000, 60_000, calendar.Day}[seed%4], 0
		limits := store.Limits{Algorithm: algorithms.Algorithm(seed % 3 / 2), MaxEntries: []int64{7, 10_000}[seed%5/3]}
		if size == calendar.Day {
			limits.Algorithm = algorithms.Log
		}
		for step := range 1000 {
			now += random.Int64N(size/8) - size/100
			amount := random.Int64N(4)
			op := store.Op{Limits: limits.WithRates([]algorithms.Window{{Limit: random.Int64N(30), Size: size}}), Cost: max(1, amount), Amount: amount}
			switch step % 300 {
			case 100:
				op.Limits.Windows = append(op.Limits.Windows, algorithms.Window{Limit: 30, Size: 2 * size})
			case 200:
				for _, s := range []*Store{short, long} {
					run(s, store.Op{Kind: store.Ban, Limits: op.Limits, Amount: now + size, Receipt: new(run(s, store.Op{Limits: op.Limits, Cost: 1})).Receipt()})
				}
			}

			want := run(long, op)
			got, wasUsual := short.TakeFast(op.Key, op.Limits, op.Cost, op.Amount)
			if !wasUsual {
				run(short, op)
				continue
			}
			usual++
			if got != want.Status(&op, 0) || (got.Wait == 0) != want.OK || short.Table.Stats() != long.Table.Stats() || short.Table.sparedBytes.Load() != long.Table.sparedBytes.Load() {
				t.Fatalf("seed %d, step %d: got %+v and %+v; want %+v and %+v", seed, step, got, short.Table.Stats(), want, long.Table.Stats())
			}
		}
		if usual < 90 {
			t.Errorf("seed %d: only %d takes were usual", seed, usual)
		}
	}
}
