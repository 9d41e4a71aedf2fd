package ledger

import (
	"sort"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// window is a key's usage of one window size.
//
// A log's entries are numbered from the oldest. The newest is kept outside the
// ring, so that merging is an addition and a key with one entry has no ring.
type window struct {
	size     int64
	newest   int64 // the time of the newest entry, or the current bucket's start
	amount   int64 // what that entry or bucket holds; 0 in an empty log
	previous int64 // the counter's previous bucket
	older    *ring // the log's other entries
	next     *window
}

func (w *window) buckets(now int64) (previous, current int64) {
	switch age := now - w.newest; {
	case age < w.size:
		return w.previous, w.amount
	case age < 2*w.size:
		return w.amount, 0
	}
	return 0, 0
}

func (w *window) chargeCounter(amount, now int64) (stamp int64) {
	if now-w.newest >= w.size {
		w.previous, w.amount = w.buckets(now)
		w.newest = algorithms.BucketStart(w.size, now)
	}
	w.amount = min(w.amount+amount, algorithms.MaxUsage)
	return w.newest
}

func (w *window) refundCounter(stamp, amount int64) {
	switch stamp {
	case w.newest:
		w.amount = max(0, w.amount-amount)
	case w.newest - w.size:
		w.previous = max(0, w.previous-amount)
	}
}

func (w *window) entries() int {
	if w.amount == 0 {
		return 0
	}
	return w.older.len() + 1
}

func (w *window) timeOf(i int) int64 {
	if i == w.older.len() {
		return w.newest
	}
	return w.older.timeOf(i)
}

// sumFrom adds up entry i and all that follow it.
func (w *window) sumFrom(i int) int64 {
	switch n := w.older.len(); {
	case i > n:
		return 0
	case i == n:
		return w.amount
	}
	return w.older.sumFrom(i) + w.amount
}

// search returns the first entry from start on that satisfies found, or the
// number of entries. It gallops, since the answer is nearly always close by.
func (w *window) search(start int, found func(i int) bool) int {
	end := w.entries()
	for step := 1; start+step <= end; step *= 2 {
		if found(start + step - 1) {
			end = start + step - 1
			break
		}
		start += step
	}
	return start + sort.Search(end-start, func(i int) bool { return found(start + i) })
}

func (w *window) firstLive(now int64) int {
	if w.amount == 0 || w.timeOf(0) > now-w.size {
		return 0
	}
	return w.search(1, func(i int) bool { return w.timeOf(i) > now-w.size })
}

// entryLeaving returns the time of the entry whose expiry leaves at most target.
func (w *window) entryLeaving(target int64, first int) int64 {
	return w.timeOf(w.search(first, func(i int) bool { return w.sumFrom(i+1) <= target }))
}

func (w *window) readLog(limit, cost, now int64, r *algorithms.Reading) {
	first := w.firstLive(now)
	r.Current = w.sumFrom(first)
	switch {
	case r.Current == 0 || limit == 0:
		return
	case r.Current <= limit:
		r.RiseEntry = w.timeOf(first)
	default:
		r.RiseEntry = w.entryLeaving(limit-1, first)
	}
	if cost > 0 && cost <= limit && r.Current+cost > limit {
		r.FitEntry = w.entryLeaving(limit-cost, first)
	}
}

func (w *window) dropExpired(now int64) {
	if expired := w.firstLive(now); expired > 0 {
		if expired > w.older.len() {
			w.amount = 0
			expired--
		}
		if expired > 0 {
			w.older.dropOldest(expired)
		}
	}
}

// entryTime dates a charge at now+ahead, or in a calendar window so that it expires with its period.
func (w *window) entryTime(limits *store.Limits, limit algorithms.Window, now, ahead int64) int64 {
	if !calendar.IsSize(w.size) {
		time := algorithms.EntryTime(limit, limits.MaxEntries, int64(w.entries()), w.newest, now+ahead)
		return min(time, now+w.size) // the stored formats allow no later entry
	}
	time := limits.Calendar.End(w.size, now) - w.size
	if w.entries() > 0 {
		return max(time, w.newest) // an entry made under another time zone may end later
	}
	return time
}

func (w *window) append(time, amount int64) {
	if amount == 0 {
		return
	}
	if w.amount > 0 && time > w.newest {
		if w.older == nil {
			w.older = newRing(w.size)
		}
		w.older.push(w.newest, w.amount)
		w.amount = 0
	}
	w.newest = time
	w.amount += amount
}

// refundLog removes an entry that it empties, or refunded requests would pile
// up without ever reaching the limit.
func (w *window) refundLog(stamp, amount int64) {
	n := w.older.len()
	if stamp != w.newest {
		i := sort.Search(n, func(i int) bool { return w.timeOf(i) >= stamp })
		if i < n && w.timeOf(i) == stamp {
			w.older.subtract(i, amount)
		}
		return
	}
	w.amount = max(0, w.amount-amount)
	if w.amount == 0 && n > 0 {
		w.newest, w.amount = w.timeOf(n-1), w.older.sumFrom(n-1)
		w.older.subtract(n-1, w.amount)
	}
}
