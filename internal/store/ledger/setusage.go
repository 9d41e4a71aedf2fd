package ledger

import (
	"cmp"
	"math/rand/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// spreadEntries is the most entries that stand for a log of which only a reading is known.
const spreadEntries = 8

// SetUsage replaces the usage of the limits' long windows with readings, one for each
// of their windows, that were taken at the given time.
func (l *Ledger) SetUsage(limits *store.Limits, readings []algorithms.Reading, at, clock int64) {
	if l.Empty() {
		l.generation, l.algorithm = rand.Uint32()|1, limits.Algorithm
	}
	now := max(clock, l.changed)
	at = min(at, now)
	for i, limit := range limits.Windows {
		if store.IsLong(limit.Size) {
			l.replace(windowOf(limits, limit.Size, readings[i], at, now), now)
		}
	}
	l.changed = now
	if l.Expires() <= now {
		*l = Ledger{}
	}
}

// LowerUsage takes an amount off the limits' long windows, from the oldest usage, which SetUsage has put there.
func (l *Ledger) LowerUsage(limits *store.Limits, amount, clock int64) {
	for _, limit := range limits.Windows {
		switch w := l.find(limit.Size); {
		case w == nil || !store.IsLong(limit.Size):
		case l.algorithm == algorithms.Counter:
			w.refundCounter(w.newest, amount)
		default:
			w.dropExpired(max(clock, l.changed))
			for left := amount; left > 0 && w.entries() > 0; {
				part := min(left, w.sumFrom(0)-w.sumFrom(1))
				w.refundLog(w.timeOf(0), part)
				left -= part
			}
		}
	}
}

func (l *Ledger) replace(with window, now int64) {
	w := l.find(with.size)
	if w == nil && l.neededUntil(&with) > now {
		w = l.open(with.size, now)
	}
	if w != nil {
		with.next = w.next
		*w = with
	}
}

// windowOf returns a window that gives the reading at the time at.
func windowOf(limits *store.Limits, size int64, r algorithms.Reading, at, now int64) window {
	w := window{size: size}
	current := min(r.Current, algorithms.MaxUsage)
	switch {
	case limits.Algorithm == algorithms.Counter:
		w.newest, w.previous, w.amount = algorithms.BucketStart(size, at), min(r.Previous, algorithms.MaxUsage), current
	case calendar.IsSize(size):
		w.append(limits.Calendar.End(size, at)-size, current)
	default:
		// The oldest entry must have been live at the reading, and the stored formats allow no
		// entry more than a window ahead.
		oldest := min(max(cmp.Or(r.RiseEntry, at), at-size+1), now+size)
		w.spread(current, oldest, max(oldest, at))
	}
	return w
}

// spread logs an amount evenly between two times, so that it expires gradually.
func (w *window) spread(amount, from, to int64) {
	entries := min(amount, spreadEntries)
	for i := range entries {
		w.append(from+(to-from)*i/max(1, entries-1), amount*(i+1)/entries-amount*i/entries)
	}
}
