// Package ledger applies store operations to one key's usage. The memory store
// keeps ledgers as they are, and the PostgreSQL store keeps them encoded.
package ledger

import (
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Ledger is the usage of one key under one algorithm. The zero value is a key
// that was never seen. It is not safe for concurrent use.
type Ledger struct {
	changed     int64 // the key's time never runs back past this
	bannedUntil int64
	first       window // inline, so that the usual key is one allocation
	generation  uint32
	algorithm   algorithms.Algorithm
}

// Apply runs op at the given time, and reports whether the ledger changed.
func (l *Ledger) Apply(op *store.Op, clock int64, result *store.Result) (changed bool) {
	if op.Kind == store.Reset {
		changed = !l.Empty()
		*l = Ledger{}
		return changed
	}

	if op.Kind == store.Survey {
		l.survey(op.Limits, clock, result)
		return false
	}

	now := max(clock, l.changed)
	banned := l.bannedUntil > now && !op.Limits.NoBans
	n := len(op.Limits.Windows)
	readings := slices.Grow(result.Readings[:0], n)[:n]
	clear(readings)

	var ok bool
	var granted int64
	switch {
	case op.IsTake():
		ok = !banned && l.room(op.Limits, now) >= op.Cost
		changed = op.Amount > 0 && (ok || op.Kind == store.Attempt && !banned)
		if changed {
			l.charge(op, op.Amount, now, readings)
		}
	case op.Kind == store.Lease:
		if !banned {
			granted = l.lease(op, now, readings)
		}
		ok, changed = granted > 0, granted > 0
	case op.Kind == store.Settle && op.Amount > 0:
		l.charge(op, op.Amount, now, readings)
		changed = true
	case op.Kind == store.Forgive:
		changed = !l.Empty()
		l.forgive(op, now)
	case op.Kind == store.Unban:
		if ok, changed = l.bannedUntil > now, l.bannedUntil > now; ok {
			l.bannedUntil = 0
		}
	case op.Kind == store.Ban && op.Receipt == nil:
		if !banned && op.Amount > 0 {
			l.begin(op.Limits.Algorithm)
			l.bannedUntil, ok, changed = now+op.Amount, true, true
		}
	case !l.honours(op.Receipt):
	case op.Kind == store.Settle:
		l.refund(op, -op.Amount)
		changed = true
	case !banned && op.Amount > now:
		l.bannedUntil = op.Amount
		ok, changed = true, true
	}
	if changed {
		l.changed = now
	}

	*result = store.Result{OK: ok, Generation: l.generation, Clock: clock, Now: now, Granted: granted, Readings: readings}
	if l.bannedUntil > now && !op.Limits.NoBans {
		result.BannedUntil = l.bannedUntil
	}
	l.read(op, result)
	if changed && op.Lowers() && l.Expires() <= now {
		*l = Ledger{}
	}
	return changed
}

// honours reports whether a receipt is from this life of the key. A receipt from before a
// reset is for usage that is gone.
func (l *Ledger) honours(receipt *store.Receipt) bool {
	return !l.Empty() && receipt.Generation == l.generation
}

// room returns the largest cost that fits every window. Past a limit it is negative.
func (l *Ledger) room(limits *store.Limits, now int64) int64 {
	room := int64(algorithms.MaxLimit)
	for _, limit := range limits.Windows {
		room = min(room, limit.Limit-limits.Algorithm.Used(limit, l.usageOf(l.find(limit.Size), now), now))
	}
	return room
}

func (l *Ledger) lease(op *store.Op, now int64, readings []store.Reading) (granted int64) {
	granted = min(op.Amount, l.room(op.Limits, now)/store.LeaseShare)
	if granted < op.Cost {
		return 0
	}
	if op.Terms.Carried > 0 && l.honours(op.Receipt) {
		l.refund(op, op.Terms.Carried)
	}
	l.charge(op, granted, now, readings)
	return granted
}

// begin gives an empty ledger its generation.
func (l *Ledger) begin(algorithm algorithms.Algorithm) {
	if l.Empty() {
		l.generation, l.algorithm = rand.Uint32()|1, algorithm
	}
}

func (l *Ledger) charge(op *store.Op, amount, now int64, readings []store.Reading) {
	l.begin(op.Limits.Algorithm)
	for i, limit := range op.Limits.Windows {
		w := l.find(limit.Size)
		if w == nil {
			w = l.open(limit.Size, now)
		}
		readings[i].Stamp = l.chargeWindow(w, op.Limits, limit, amount, now, op.Terms.Life)
	}
	// A size that the config no longer has must not keep its entries for good.
	for w := &l.first; w != nil; w = w.next {
		if l.neededUntil(w) <= now {
			*w = window{size: w.size, next: w.next}
		}
	}
}

// chargeWindow charges one window. A log dates the charge at now+ahead.
func (l *Ledger) chargeWindow(w *window, limits *store.Limits, limit algorithms.Window, amount, now, ahead int64) (stamp int64) {
	if l.algorithm == algorithms.Counter {
		return w.chargeCounter(amount, now)
	}
	w.dropExpired(now)
	stamp = w.entryTime(limits, limit, now, ahead)
	w.append(stamp, min(amount, algorithms.MaxUsage-w.sumFrom(0)))
	return stamp
}

func (l *Ledger) refund(op *store.Op, amount int64) {
	for i, limit := range op.Limits.Windows {
		switch w := l.find(limit.Size); {
		case w == nil:
		case l.algorithm == algorithms.Counter:
			w.refundCounter(op.Receipt.Stamps[i], amount)
		default:
			w.refundLog(op.Receipt.Stamps[i], amount)
		}
	}
}

func (l *Ledger) read(op *store.Op, result *store.Result) {
	cost := op.Cost
	if result.OK {
		cost = 0
	}
	for i, limit := range op.Limits.Windows {
		if w := l.find(limit.Size); w != nil {
			l.readWindow(w, limit.Limit, cost, result.Now, &result.Readings[i].Reading)
		}
	}
}

func (l *Ledger) readWindow(w *window, limit, cost, now int64, r *algorithms.Reading) {
	if l.algorithm == algorithms.Counter {
		r.Previous, r.Current = w.buckets(now)
	} else {
		w.readLog(limit, cost, now, r)
	}
}

func (l *Ledger) survey(limits *store.Limits, clock int64, result *store.Result) {
	now := max(clock, l.changed)
	*result = store.Result{Generation: l.generation, Clock: clock, Now: now, Readings: result.Readings[:0]}
	if l.bannedUntil > now && !limits.NoBans {
		result.BannedUntil = l.bannedUntil
	}
	for w := &l.first; w != nil; w = w.next {
		if l.neededUntil(w) > now {
			result.AddUsage(l.algorithm, w.size, l.usageOf(w, now))
		}
	}
}

// usageOf reads no more than a window's usage. w is nil if the key does not have it.
func (l *Ledger) usageOf(w *window, now int64) (usage algorithms.Reading) {
	switch {
	case w == nil:
	case l.algorithm == algorithms.Counter:
		usage.Previous, usage.Current = w.buckets(now)
	default:
		usage.Current = w.sumFrom(w.firstLive(now))
	}
	return usage
}

func (l *Ledger) find(size int64) *window {
	w := &l.first
	for w != nil && w.size != size {
		w = w.next
	}
	return w
}

// open returns an empty window, in the place of an expired one if it can.
func (l *Ledger) open(size, now int64) *window {
	w := &l.first
	for l.neededUntil(w) > now {
		if w.next == nil {
			w.next = new(window)
		}
		w = w.next
	}
	*w = window{size: size, next: w.next}
	return w
}

func (l *Ledger) neededUntil(w *window) int64 {
	switch {
	case w.amount == 0 && w.previous == 0:
		return 0
	case w.amount > 0 && l.algorithm == algorithms.Counter:
		return w.newest + 2*w.size
	}
	return w.newest + w.size
}

// Empty reports whether the ledger holds nothing that is worth storing.
func (l *Ledger) Empty() bool { return l.generation == 0 }

// BannedUntil returns the end of the key's last ban, or 0.
func (l *Ledger) BannedUntil() int64 { return l.bannedUntil }

// Expires returns the time from which the ledger answers as an empty one does.
func (l *Ledger) Expires() int64 {
	expires := max(l.changed, l.bannedUntil)
	for w := &l.first; w != nil; w = w.next {
		expires = max(expires, l.neededUntil(w))
	}
	return expires
}

// HeapBytes returns the memory that the ledger holds outside itself.
func (l *Ledger) HeapBytes() int64 {
	var bytes uintptr
	for w := &l.first; w != nil; w = w.next {
		if w.next != nil {
			bytes += unsafe.Sizeof(*w)
		}
		if w.older != nil {
			bytes += unsafe.Sizeof(*w.older) + uintptr(cap(w.older.data))
		}
	}
	return int64(bytes)
}
