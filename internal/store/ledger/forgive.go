package ledger

import (
	"maps"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (l *Ledger) forgive(op *store.Op, now int64) {
	pending := slices.DeleteFunc(op.Spared, func(record store.InFlight) bool { return record.Generation != l.generation })
	for _, limit := range op.Limits.Windows {
		switch w := l.find(limit.Size); {
		case w == nil:
		case l.algorithm == algorithms.Counter:
			w.forgiveCounter(pending, now)
		default:
			w.forgiveLog(pending, now)
		}
	}
}

func (w *window) forgiveCounter(pending []store.InFlight, now int64) {
	start := algorithms.BucketStart(w.size, now)
	spared := map[int64]int64{} // by bucket
	for _, record := range pending {
		spared[algorithms.BucketStart(w.size, record.Time)] += record.Amount
	}
	previous, current := w.buckets(now)
	w.newest, w.previous, w.amount = start, min(previous, spared[start-w.size]), min(current, spared[start])
}

// forgiveLog finds each pending charge in the first entry that is no older than the charge.
// A calendar window's only entry may be older, and still holds the charge.
func (w *window) forgiveLog(pending []store.InFlight, now int64) {
	first, last := w.firstLive(now), w.entries()-1
	spared := map[int]int64{} // by entry
	for _, record := range pending {
		if record.Time > now-w.size && first <= last {
			i := min(last, w.search(first, func(i int) bool { return w.timeOf(i) >= record.Time }))
			spared[i] = min(spared[i]+record.Amount, w.sumFrom(i)-w.sumFrom(i+1))
		}
	}
	kept := window{size: w.size, next: w.next}
	for _, i := range slices.Sorted(maps.Keys(spared)) {
		kept.append(w.timeOf(i), spared[i])
	}
	*w = kept
}
