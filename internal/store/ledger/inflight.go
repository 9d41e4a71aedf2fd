package ledger

import (
	"slices"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// InFlightList is one key's in-flight records. Adding or removing a record takes the same
// time however many there are. The zero value has none. It is not safe for concurrent use.
type InFlightList struct {
	records  []expiring     // in no order
	index    map[uint64]int // by ID, once there are too many to search
	slots    int64
	firstEnd int64 // no record expires before this
}

type expiring struct {
	store.InFlight
	end int64
}

// longestSearch is the most records that are searched without an index.
const longestSearch = 32

// Len returns how many records there are.
func (l *InFlightList) Len() int { return len(l.records) }

// HeapBytes returns about how much memory the list holds outside itself.
func (l *InFlightList) HeapBytes() int64 {
	const indexEntryBytes = 40
	return int64(cap(l.records))*int64(unsafe.Sizeof(expiring{})) + int64(len(l.index))*indexEntryBytes
}

func (l *InFlightList) add(r expiring) {
	if len(l.records) == 0 || r.end < l.firstEnd {
		l.firstEnd = r.end
	}
	if r.Slot {
		l.slots++
	}
	if l.index != nil {
		l.index[r.ID] = len(l.records)
	}
	l.records = append(l.records, r)
}

func (l *InFlightList) find(id uint64) (i int, found bool) {
	if l.index == nil && len(l.records) <= longestSearch {
		i = slices.IndexFunc(l.records, func(r expiring) bool { return r.ID == id })
		return i, i >= 0
	}
	if l.index == nil {
		l.index = make(map[uint64]int, len(l.records))
		for i, r := range l.records {
			l.index[r.ID] = i
		}
	}
	i, found = l.index[id]
	return i, found
}

func (l *InFlightList) remove(id uint64) {
	i, found := l.find(id)
	if !found {
		return
	}
	if l.records[i].Slot {
		l.slots--
	}
	last := len(l.records) - 1
	if l.index != nil {
		l.index[l.records[last].ID] = i
		delete(l.index, id)
	}
	l.records[i], l.records = l.records[last], l.records[:last]
}

func (l *InFlightList) expire(clock int64) {
	if clock < l.firstEnd {
		return
	}
	all := l.records
	*l = InFlightList{records: all[:0]}
	for _, r := range all {
		if r.end > clock {
			l.add(r)
		}
	}
}

func (l *InFlightList) lacksSlotFor(op *store.Op) bool {
	return op.ClaimsSlot() && l.slots >= op.Limits.Slots
}

// Screen returns the operation that the key's ledger is to run for op. The returned
// operation charges nothing if op finds no slot, and lists the records to spare if op forgives.
func (l *InFlightList) Screen(op *store.Op, clock int64) *store.Op {
	l.expire(clock)
	switch {
	case l.lacksSlotFor(op):
		peek := *op
		peek.Amount = 0
		return &peek
	case op.Kind == store.Forgive:
		sparing := *op
		for _, r := range l.records {
			sparing.Spared = append(sparing.Spared, r.InFlight)
		}
		return &sparing
	}
	return op
}

// Apply runs op.Tracking. It follows Screen and the ledger's Apply, and completes that result.
func (l *InFlightList) Apply(op *store.Op, result *store.Result) (changed bool) {
	result.OK = result.OK && !l.lacksSlotFor(op)
	record := op.Tracking.InFlight
	if op.Amount > 0 {
		record.Generation, record.Time = result.Generation, result.Now
	}
	changed = record.ID != 0 && (result.OK || !op.Acquires())
	if changed && !op.Acquires() {
		l.remove(record.ID)
	}
	if changed && !record.Empty() {
		l.add(expiring{record, result.Clock + op.Tracking.Life})
	}
	if op.CountsSlots() {
		result.Running = l.slots
	}
	if op.Tracking.Reads(result) {
		result.Pending = l.Pending(op.Limits, result)
	}
	return changed
}

// Pending returns how much of each window's usage in the result may yet be given back.
func (l *InFlightList) Pending(limits *store.Limits, result *store.Result) []int64 {
	pending := make([]int64, len(limits.Windows))
	for i, w := range limits.Windows {
		var sum algorithms.Reading
		current, previous := countsFrom(limits, w, result.Now)
		for _, r := range l.records {
			switch {
			case r.end <= result.Clock || r.Generation != result.Generation:
			case r.Time >= current:
				sum.Current = min(sum.Current+r.Amount, algorithms.MaxUsage)
			case r.Time >= previous:
				sum.Previous = min(sum.Previous+r.Amount, algorithms.MaxUsage)
			}
		}
		pending[i] = limits.Algorithm.Used(w, sum, result.Now)
	}
	return pending
}

// countsFrom returns the earliest times of a charge that is in a reading's Current,
// and in its Previous. A log may have rounded the charge's time up, so that is allowed for.
func countsFrom(limits *store.Limits, w algorithms.Window, now int64) (current, previous int64) {
	if limits.Algorithm == algorithms.Counter {
		current = algorithms.BucketStart(w.Size, now)
		return current, current - w.Size
	}
	if calendar.IsSize(w.Size) {
		current = limits.Calendar.Start(w.Size, now)
		return current, current
	}
	step := (w.Size + limits.MaxEntries - 1) / limits.MaxEntries
	current = (now-w.Size)/step*step + 1
	return current, current
}
