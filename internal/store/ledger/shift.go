package ledger

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
)

// Redate moves the entries of the calendar windows by the given milliseconds, after a step
// of the system's clock. Entries that had expired at since, a time before the step, stay expired.
// No entry is moved past now, so a clock set far back pins usage for one size at most.
func (l *Ledger) Redate(by, since, now int64) {
	for w := &l.first; w != nil; w = w.next {
		if !calendar.IsSize(w.size) || w.entries() == 0 {
			continue
		}
		moved := window{size: w.size, next: w.next}
		for i := w.firstLive(since); i < w.entries(); i++ {
			if time := min(w.timeOf(i)+by, max(w.timeOf(i), now)); time > now-w.size {
				moved.append(time, w.sumFrom(i)-w.sumFrom(i+1))
			}
		}
		*w = moved
		l.changed = max(l.changed, now) // the encoding allows no entry far ahead of this
	}
}

// NewestEntry returns the time of a log's newest entry, if it has any.
func (l *Ledger) NewestEntry(size int64) (time int64, found bool) {
	w := l.find(size)
	if w == nil || w.entries() == 0 {
		return 0, false
	}
	return w.newest, true
}

// Shifted returns a copy of the ledger for a clock that is so many milliseconds ahead of the given one.
func (l *Ledger) Shifted(by, clock int64) *Ledger {
	now := max(clock, l.changed)
	shifted := &Ledger{changed: max(0, now+by), generation: l.generation, algorithm: l.algorithm}
	if l.bannedUntil > now {
		shifted.bannedUntil = max(0, l.bannedUntil+by)
	}
	for w := &l.first; w != nil; w = w.next {
		switch {
		case l.neededUntil(w) <= now:
		case l.algorithm == algorithms.Counter:
			shifted.open(w.size, shifted.changed).copyCounter(w, now, shifted.changed)
		default:
			shifted.open(w.size, shifted.changed).copyLog(w, now, by)
		}
	}
	return shifted
}

func (w *window) copyLog(from *window, now, by int64) {
	for i := from.firstLive(now); i < from.entries(); i++ {
		w.append(max(0, from.timeOf(i)+by), from.sumFrom(i)-from.sumFrom(i+1)) // the encoding has no negative times
	}
}

// copyCounter makes the usage at shiftedNow what the other's is at now. Buckets are aligned
// to the epoch, so the counts go to the nearest ones, which weigh them differently.
func (w *window) copyCounter(from *window, now, shiftedNow int64) {
	var r algorithms.Reading
	r.Previous, r.Current = from.buckets(now)
	size := algorithms.Window{Size: w.size}
	used := algorithms.Counter.Used(size, r, now)

	if now%w.size-shiftedNow%w.size > w.size/2 {
		r = algorithms.Reading{Previous: r.Current}
	}
	weight := float64(w.size-shiftedNow%w.size) / float64(w.size)
	r.Previous = int64(min(float64(r.Previous), float64(used-r.Current)/weight))
	r.Current += max(0, used-algorithms.Counter.Used(size, r, shiftedNow))
	w.newest, w.previous, w.amount = algorithms.BucketStart(w.size, shiftedNow), r.Previous, min(r.Current, algorithms.MaxUsage)
}
