package memory

import (
	"slices"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// now reads the table's clock, and has the shard's calendar windows follow any step of the
// system's. It needs the shard's lock, or a sweep could drop what still counts at this time.
func (t *Table) now(s *shard) int64 {
	now := t.clock()
	t.follow(s, now)
	return now
}

func (t *Table) systemTime() int64 {
	now := t.clock()
	return now + t.Offset(now)
}

func (t *Table) follow(s *shard, now int64) {
	if offset := t.Offset(now); offset != s.offset {
		t.redate(s, offset, now)
	}
	s.offsetSeen = now
}

func (t *Table) redate(s *shard, offset, now int64) {
	t.stepped.Store(true)
	for _, r := range s.buckets {
		for ; r != nil; r = r.next {
			before := r.bytes()
			r.ledger.Redate(s.offset-offset, s.offsetSeen, now)
			t.accountGrowth(r, before)
			s.ticks++ // a snapshot's times are on the system's clock
		}
	}
	s.offset = offset
}

func hasCalendarWindow(limits *store.Limits) bool {
	return slices.ContainsFunc(limits.Windows, func(w algorithms.Window) bool { return calendar.IsSize(w.Size) })
}

// shifted returns limits whose periods lie on the table's clock.
func (s *shard) shifted(limits *store.Limits) store.Limits {
	shifted := *limits
	shifted.Calendar = limits.Calendar.Shifted(s.offset)
	return shifted
}

// shiftedLimits saves each operation an allocation, since what an Op points to escapes.
var shiftedLimits = sync.Pool{New: func() any { return new(store.Limits) }}

// applyShifted runs an operation on calendar windows once the system's clock has stepped.
// Outside the table their stamps are on the system's clock, so a receipt is still good after a step.
func (t *Table) applyShifted(s *shard, hash uint64, op *store.Op, clock int64, result *store.Result) (grew bool) {
	shifted, limits := *op, shiftedLimits.Get().(*store.Limits)
	defer shiftedLimits.Put(limits)
	*limits, shifted.Limits = s.shifted(op.Limits), limits
	if op.Receipt != nil {
		shifted.Receipt = new(s.shiftedReceipt(hash, op))
	}
	grew = t.dispatch(s, hash, &shifted, clock, result)
	for i := range result.Readings {
		if reading := &result.Readings[i]; reading.Stamp != 0 && calendar.IsSize(limits.Windows[i].Size) {
			reading.Stamp += s.offset
		}
	}
	return grew
}

func (s *shard) shiftedReceipt(hash uint64, op *store.Op) store.Receipt {
	receipt, link := *op.Receipt, s.find(hash, op.Key)
	for i, w := range op.Limits.Windows {
		if link == nil || !calendar.IsSize(w.Size) {
			continue
		}
		// A clock set far back leaves an entry earlier than its stamp says.
		if newest, found := (*link).ledger.NewestEntry(w.Size); found {
			receipt.Stamps[i] = min(receipt.Stamps[i]-s.offset, newest)
		}
	}
	return receipt
}

// shifted returns the record for a clock that is so many milliseconds ahead.
func (b BanRecord) shifted(by int64) BanRecord {
	if b.Bans > 0 {
		b.Ends += by
	}
	return b
}
