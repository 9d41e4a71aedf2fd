package algorithms

import "math/bits"

// BucketStart returns the start of the counter bucket that holds now. Buckets
// are aligned to the epoch, so that every node agrees on them.
func BucketStart(size, now int64) int64 {
	return now - now%size
}

// counterUsed weighs the previous bucket by the share of it that the window
// still covers. Rounding that up is exact for comparisons with whole numbers.
func counterUsed(w Window, r Reading, now int64) int64 {
	if r.Previous == 0 {
		return r.Current
	}
	weighed, remainder := mulDiv(r.Previous, w.Size-now%w.Size, w.Size)
	if remainder > 0 {
		weighed++
	}
	return r.Current + weighed
}

func counterRoomAt(w Window, r Reading, cost, now int64) int64 {
	room := w.Limit - cost
	end := BucketStart(w.Size, now) + w.Size
	if r.Current <= room {
		early, _ := mulDiv(room-r.Current, w.Size, r.Previous)
		return end - early
	}
	// The current bucket alone is too full, so it must age as the previous one.
	early, _ := mulDiv(room, w.Size, r.Current)
	return end + w.Size - early
}

// mulDiv divides a*b by c. The product can need 76 bits.
func mulDiv(a, b, c int64) (quotient, remainder int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	q, r := bits.Div64(hi, lo, uint64(c))
	return int64(q), int64(r)
}
