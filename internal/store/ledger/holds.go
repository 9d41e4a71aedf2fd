package ledger

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// ApplyHolding runs op.Holding on a ledger that keeps a key's holds. It follows
// Apply on the key's own ledger, and completes that result.
func (l *Ledger) ApplyHolding(op *store.Op, clock int64, result *store.Result) (changed bool) {
	if op.Kind == store.Reset {
		return l.Apply(op, clock, result)
	}
	h := op.Holding
	var after store.Result
	if h.Release > 0 {
		changed = l.Apply(&store.Op{Kind: store.Settle, Limits: h.Limits, Amount: -h.Release, Receipt: h.Receipt}, clock, &after)
	}
	if held := op.Held(result); held > 0 {
		changed = l.Apply(&store.Op{Kind: store.Settle, Limits: h.Limits, Amount: held}, clock, &after)
	} else if h.Release == 0 {
		l.Apply(&store.Op{Kind: store.Take, Limits: h.Limits}, clock, &after)
	}
	for i, r := range after.Readings {
		after.Readings[i].Reading = algorithms.Reading{Current: r.Current, Previous: r.Previous}
	}
	result.Holds = store.Holds{Generation: after.Generation, Readings: after.Readings}
	return changed
}
