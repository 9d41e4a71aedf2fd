package ledger

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// The model is a map from each record's ID to the end of its life.
func TestALongListOfSlotsAgainstAModel(t *testing.T) {
	const life = 3000
	random, limits := rand.New(rand.NewPCG(1, 2)), store.Limits{}.WithRates([]algorithms.Window{{Limit: 1, Size: store.Concurrent}})
	var list InFlightList
	ends, indexed := map[uint64]int64{}, 0
	for clock := range int64(20_000) {
		record := store.InFlight{ID: 1 + random.Uint64N(1000), Slot: random.IntN(3) > 0}
		op, result := &store.Op{Limits: limits, Tracking: &store.Tracking{InFlight: record, Life: life}}, &store.Result{Clock: clock}
		list.Apply(list.Screen(op, clock), result)

		ends[record.ID] = clock + life
		maps.DeleteFunc(ends, func(id uint64, end int64) bool { return end <= clock || id == record.ID && !record.Slot })
		if result.Running != int64(len(ends)) || list.Len() != len(ends) {
			t.Fatalf("at %d, %d records hold %d slots; want %d", clock, list.Len(), result.Running, len(ends))
		}
		if list.index != nil {
			indexed++
		}
		if clock%997 != 996 {
			continue
		}
		data, expires := list.Encode()
		list, _ = DecodeInFlight(data)
		if !slices.IsSortedFunc(list.records, func(a, b expiring) int { return cmp.Compare(a.end, b.end) }) || expires != slices.Max(slices.Collect(maps.Values(ends))) {
			t.Fatalf("at %d, the stored records are out of order, or their end is not %d", clock, expires)
		}
	}
	if indexed < 10_000 {
		t.Errorf("the index was in use for only %d steps", indexed)
	}
}
