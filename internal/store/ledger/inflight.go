package ledger

import (
	"encoding/binary"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// InFlightList are one key's marks, in the order of their expiry. Every store keeps them as
// these bytes, and lua/marks.lua writes them too. A mark is little-endian integers:
//
//	version 1, slot 1, ID 8, generation 4, amount 6, time 6, end of its life 6
type InFlightList []byte

const (
	marksVersion = 1

	slotAt, idAt, generationAt, amountAt, timeAt, endAt = 1, 2, 10, 14, 20, 26
	markBytes                                           = 32
)

// AppendInFlight appends a mark whose life has the given end.
func AppendInFlight(buf []byte, m store.InFlight, end int64) []byte {
	var slot byte
	if m.Slot {
		slot = 1
	}
	buf = binary.LittleEndian.AppendUint64(append(buf, marksVersion, slot), m.ID)
	buf = binary.LittleEndian.AppendUint32(buf, m.Generation)
	for _, n := range [...]int64{m.Amount, m.Time, end} {
		buf = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint32(buf, uint32(n)), uint16(n>>32))
	}
	return buf
}

func (ms InFlightList) number(at int) int64 {
	return int64(binary.LittleEndian.Uint32(ms[at:])) | int64(binary.LittleEndian.Uint16(ms[at+4:]))<<32
}

// DecodeInFlight checks stored bytes.
func DecodeInFlight(data []byte) (InFlightList, error) {
	for mark := range slices.Chunk(data, markBytes) {
		if len(mark) != markBytes || mark[0] != marksVersion {
			return nil, ErrCorrupt
		}
	}
	return data, nil
}

// running returns how many slots are held.
func (ms InFlightList) running(clock int64) (slots int64) {
	for at := 0; at < len(ms); at += markBytes {
		if ms.number(at+endAt) > clock {
			slots += int64(ms[at+slotAt])
		}
	}
	return slots
}

func (ms InFlightList) lackSlotFor(op *store.Op, clock int64) bool {
	return op.ClaimsSlot() && ms.running(clock) >= op.Limits.Slots
}

// Screen returns the operation that the key's ledger is to run for op. That charges
// nothing if op finds no slot, and knows the open charges if op forgives.
func (ms InFlightList) Screen(op *store.Op, clock int64) *store.Op {
	switch {
	case ms.lackSlotFor(op, clock):
		peek := *op
		peek.Amount = 0
		return &peek
	case op.Kind == store.Forgive:
		sparing := *op
		for mark := range slices.Chunk(ms, markBytes) {
			if mark.number(endAt) > clock {
				sparing.Spared = append(sparing.Spared, store.InFlight{
					Amount: mark.number(amountAt), Generation: binary.LittleEndian.Uint32(mark[generationAt:]), Time: mark.number(timeAt),
				})
			}
		}
		return &sparing
	}
	return op
}

// Apply runs op.Tracking. It follows Screen and the ledger's Apply, and completes that result.
func (ms *InFlightList) Apply(op *store.Op, result *store.Result) (changed bool) {
	result.OK = result.OK && !ms.lackSlotFor(op, result.Clock)
	m := op.Tracking.InFlight
	if op.Amount > 0 {
		m.Generation, m.Time = result.Generation, result.Now
	}
	changed = m.ID != 0 && (result.OK || !op.Acquires())
	if changed {
		for len(*ms) > 0 && ms.number(endAt) <= result.Clock {
			*ms = (*ms)[markBytes:]
		}
		if !op.Acquires() {
			ms.Remove(m.ID)
		}
		if !m.Empty() {
			*ms = AppendInFlight(*ms, m, result.Clock+op.Tracking.Life)
		}
	}
	if op.CountsSlots() {
		result.Running = ms.running(result.Clock)
	}
	if op.Tracking.Read && !result.OK {
		result.Pending = ms.Pending(op.Limits, result)
	}
	return changed
}

// Remove takes out the mark with the given ID, if it is there.
func (ms *InFlightList) Remove(id uint64) {
	for at := 0; at < len(*ms); at += markBytes {
		if binary.LittleEndian.Uint64((*ms)[at+idAt:]) == id {
			*ms = slices.Delete(*ms, at, at+markBytes)
			return
		}
	}
}

// Pending returns how much of each window's usage in the result is marked.
func (ms InFlightList) Pending(limits *store.Limits, result *store.Result) []int64 {
	open := make([]int64, len(limits.Windows))
	for i, w := range limits.Windows {
		var marked algorithms.Reading
		current, previous := countsFrom(limits, w, result.Now)
		for mark := range slices.Chunk(ms, markBytes) {
			switch time, amount := mark.number(timeAt), mark.number(amountAt); {
			case mark.number(endAt) <= result.Clock || binary.LittleEndian.Uint32(mark[generationAt:]) != result.Generation:
			case time >= current:
				marked.Current = min(marked.Current+amount, algorithms.MaxUsage)
			case time >= previous:
				marked.Previous = min(marked.Previous+amount, algorithms.MaxUsage)
			}
		}
		open[i] = limits.Algorithm.Used(w, marked, result.Now)
	}
	return open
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

// Expires returns the time from which no mark counts. There must be one.
func (ms InFlightList) Expires() int64 { return ms.number(len(ms) - markBytes + endAt) }
