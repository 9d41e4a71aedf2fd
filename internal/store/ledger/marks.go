package ledger

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// ApplyMarking runs op.Marking on a ledger that keeps a key's marks. It follows
// Apply on the key's own ledger, and completes that result.
func (l *Ledger) ApplyMarking(op *store.Op, clock int64, result *store.Result) (changed bool) {
	if op.Kind == store.Reset {
		return l.Apply(op, clock, result)
	}
	h := op.Marking
	var after store.Result
	if h.Release > 0 {
		changed = l.Apply(&store.Op{Kind: store.Settle, Limits: h.Limits, Amount: -h.Release, Receipt: h.Receipt}, clock, &after)
	}
	if marked := op.Marked(result); marked > 0 {
		changed = l.Apply(&store.Op{Kind: store.Settle, Limits: h.Limits, Amount: marked}, clock, &after)
	} else if h.Release == 0 {
		l.Apply(&store.Op{Kind: store.Take, Limits: h.Limits}, clock, &after)
	}
	for i, r := range after.Readings {
		after.Readings[i].Reading = algorithms.Reading{Current: r.Current, Previous: r.Previous}
	}
	result.Marks = store.Marks{Generation: after.Generation, Readings: after.Readings}
	return changed
}
