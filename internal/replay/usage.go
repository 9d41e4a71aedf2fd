package replay

import (
	"math"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// minSweepInterval is the fewest requests between two sweeps for idle keys.
const minSweepInterval = 50_000

// usage is a zone's memory store on the log's clock. It evicts nothing, since
// that would hide refusals.
type usage struct {
	store      memory.Store
	now        int64
	untilSweep int64

	op     store.Op
	result store.Result
}

// newUsage returns a store that runs the given kind of operation for each request.
func newUsage(kind store.Kind, limits store.Limits) *usage {
	u := &usage{op: store.Op{Kind: kind, Limits: &limits, Cost: 1, Amount: 1}, untilSweep: minSweepInterval}
	u.store = memory.Store{Table: memory.NewTable(func() int64 { return u.now }), MaxBytes: math.MaxInt64}
	u.store.Table.Offset = func(int64) int64 { return 0 } // a log's times owe nothing to this machine's clock
	return u
}

// newMeter returns a log that counts every request, as a zone with the given
// limit and max_entries would in windows of these sizes.
func newMeter(limit, maxEntries int64, sizes []int64) *usage {
	windows := make([]algorithms.Window, len(sizes))
	for i, size := range sizes {
		windows[i] = algorithms.Window{Limit: limit, Size: size}
	}
	return newUsage(store.Attempt, store.Limits{Algorithm: algorithms.Log, Windows: windows, MaxEntries: maxEntries})
}

// count returns a result that is valid until the next call.
func (u *usage) count(a arrival) *store.Result {
	u.now, u.op.Key = a.at, a.client.key.Digest
	_ = u.store.Do(&u.op, &u.result) // the memory store never fails
	u.untilSweep--
	if u.untilSweep == 0 {
		u.store.Table.Sweep()
		u.untilSweep = max(minSweepInterval, u.store.Table.Stats().Keys)
	}
	return &u.result
}
