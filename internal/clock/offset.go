package clock

import (
	"sync/atomic"
	"time"
)

// tolerance is the milliseconds by which the offset may be off.
const tolerance = 1000

// steadyOffset ignores small differences, since every change makes the memory store re-date its entries.
type steadyOffset struct{ atomic.Int64 }

func (o *steadyOffset) follow(measured int64) int64 {
	if known := o.Load(); max(measured-known, known-measured) <= tolerance {
		return known
	}
	o.Store(measured)
	return measured
}

var (
	offset     steadyOffset
	measuredAt atomic.Int64
)

// InjectedOffset is the Offset while the clock is Injected.
var InjectedOffset atomic.Int64

// Offset returns the system's clock minus Monotonic, in milliseconds. It changes when the system's
// clock is set or the machine wakes, and only by steps of over a second.
func Offset() int64 {
	if Injected != nil {
		return InjectedOffset.Load()
	}
	now := time.Now() // has a reading of both clocks
	return offset.follow(now.UnixMilli() - monotonicAfter(now.Sub(started)))
}

// OffsetAt is Offset for a caller that has just read the time. It reads the system's clock
// only once for each millisecond.
func OffsetAt(now int64) int64 {
	if Injected == nil && measuredAt.Load() == now {
		return offset.Load()
	}
	measured := Offset()
	measuredAt.Store(now)
	return measured
}
