package ledger

import (
	"math/bits"
	"slices"
)

const (
	firstSlots = 4

	// A ring this small never shrinks, so a key that comes in bursts stops allocating.
	keptSlots = 128
)

// ring is a queue of log entries, each packed into as few bytes as will do.
//
// An entry's time is cut down to its low bytes, enough to tell it from the oldest. Its
// amount is implied by a running sum, which makes the total of any tail one
// subtraction. That sum leaves out 1 for each entry, so a log of ones spends
// no bytes on it.
type ring struct {
	data      []byte
	running   uint64 // the surplus (amount - 1) of all entries ever pushed
	oldest    int64  // the first entry's time, so that most decisions read no data
	surplus   uint64 // of the entries now in the ring, for the same reason
	slots     int32  // a power of two
	head      int32
	count     int32
	timeBytes uint8
	sumBytes  uint8
}

func newRing(windowSize int64) *ring {
	// Entries lie up to one window behind the clock and, rounded, one ahead.
	return &ring{timeBytes: bytesFor(uint64(2 * windowSize))}
}

func (r *ring) len() int {
	if r == nil {
		return 0
	}
	return int(r.count)
}

func (r *ring) slot(i int) (time, surplusBefore []byte) {
	width := int(r.timeBytes + r.sumBytes)
	entry := r.data[((int(r.head)+i)&int(r.slots-1))*width:][:width]
	return entry[:r.timeBytes], entry[r.timeBytes:]
}

func (r *ring) timeOf(i int) int64 {
	if i == 0 {
		return r.oldest
	}
	time, _ := r.slot(i)
	return r.oldest + int64((load(time)-uint64(r.oldest))&mask(r.timeBytes))
}

func (r *ring) surplusFrom(i int) uint64 {
	if i == 0 || r.surplus == 0 {
		return r.surplus
	}
	if i == r.len() {
		return 0
	}
	_, before := r.slot(i)
	return (r.running - load(before)) & mask(r.sumBytes)
}

func (r *ring) sumFrom(i int) int64 {
	return int64(r.len()-i) + int64(r.surplusFrom(i))
}

func (r *ring) push(time, amount int64) {
	surplus := uint64(amount - 1)
	sumBytes := max(r.sumBytes, bytesFor(r.surplus+surplus))
	if r.count == r.slots {
		r.repack(max(firstSlots, 2*r.slots), sumBytes)
	} else if sumBytes > r.sumBytes {
		r.repack(r.slots, sumBytes)
	}
	r.put(r.len(), uint64(time), r.running)
	if r.count == 0 {
		r.oldest = time
	}
	r.running += surplus
	r.surplus += surplus
	r.count++
}

func (r *ring) put(i int, time, surplusBefore uint64) {
	t, s := r.slot(i)
	save(t, time)
	save(s, surplusBefore)
}

func (r *ring) dropOldest(n int) {
	r.oldest, r.surplus = r.timeOf(n), r.surplusFrom(n) // the time is junk only if none is left
	r.head = (r.head + int32(n)) & (r.slots - 1)
	r.count -= int32(n)
	if r.slots > keptSlots && r.count < r.slots/8 {
		r.repack(max(keptSlots, int32(2)<<bits.Len32(uint32(r.count))), r.sumBytes)
	}
}

// subtract takes up to amount from entry i, and removes the entry if that
// empties it. Its work grows with the entries after i.
func (r *ring) subtract(i int, amount int64) {
	removed := 0
	if held := r.sumFrom(i) - r.sumFrom(i+1); amount >= held {
		removed, amount = 1, held-1
		if i == 0 {
			r.oldest = r.timeOf(1)
		}
	}
	for j := i + 1; j < r.len(); j++ {
		time, before := r.slot(j)
		r.put(j-removed, load(time), load(before)-uint64(amount))
	}
	r.running -= uint64(amount)
	r.surplus -= uint64(amount)
	r.count -= int32(removed)
}

func (r *ring) repack(slots int32, sumBytes uint8) {
	old := *r
	size := int(slots) * int(r.timeBytes+sumBytes)
	// Grow leaves the allocator's rounding in cap, where HeapBytes can see it.
	r.data = slices.Grow([]byte(nil), size)[:size]
	r.slots, r.head, r.sumBytes = slots, 0, sumBytes
	for i := range old.len() {
		time, _ := old.slot(i)
		r.put(i, load(time), r.running-old.surplusFrom(i))
	}
}

func bytesFor(n uint64) uint8 { return uint8(bits.Len64(n)+7) / 8 }

func mask(bytes uint8) uint64 { return 1<<(8*bytes) - 1 }

func load(field []byte) (n uint64) {
	for _, b := range field {
		n = n<<8 | uint64(b)
	}
	return n
}

func save(field []byte, n uint64) {
	for i := len(field) - 1; i >= 0; i-- {
		field[i] = byte(n)
		n >>= 8
	}
}
