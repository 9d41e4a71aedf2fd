package ledger

import (
	"maps"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (l *Ledger) forgive(op *store.Op, now int64) {
	open := slices.DeleteFunc(op.Spared, func(m store.InFlight) bool { return m.Generation != l.generation })
	for _, limit := range op.Limits.Windows {
		switch w := l.find(limit.Size); {
		case w == nil:
		case l.algorithm == algorithms.Counter:
			w.forgiveCounter(open, now)
		default:
			w.forgiveLog(open, now)
		}
	}
}

func (w *window) forgiveCounter(open []store.InFlight, now int64) {
	start := algorithms.BucketStart(w.size, now)
	spared := map[int64]int64{} // by bucket
	for _, m := range open {
		spared[algorithms.BucketStart(w.size, m.Time)] += m.Amount
	}
	previous, current := w.buckets(now)
	w.newest, w.previous, w.amount = start, min(previous, spared[start-w.size]), min(current, spared[start])
}

// forgiveLog finds an open charge in the first entry that is no older than it. A calendar
// window's one entry may be older, and holds it all the same.
func (w *window) forgiveLog(open []store.InFlight, now int64) {
	first, last := w.firstLive(now), w.entries()-1
	spared := map[int]int64{} // by entry
	for _, m := range open {
		if m.Time > now-w.size && first <= last {
			i := min(last, w.search(first, func(i int) bool { return w.timeOf(i) >= m.Time }))
			spared[i] = min(spared[i]+m.Amount, w.sumFrom(i)-w.sumFrom(i+1))
		}
	}
	kept := window{size: w.size, next: w.next}
	for _, i := range slices.Sorted(maps.Keys(spared)) {
		kept.append(w.timeOf(i), spared[i])
	}
	*w = kept
}
