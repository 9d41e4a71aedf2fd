// Package clock is the time by which this node counts, in Unix milliseconds.
package clock

import "time"

var (
	started      = time.Now()
	startedNanos = started.UnixNano()
)

// Monotonic does not follow steps of the system clock.
func Monotonic() int64 { return monotonicAfter(time.Since(started)) }

func monotonicAfter(elapsed time.Duration) int64 {
	return (startedNanos + int64(elapsed)) / int64(time.Millisecond)
}

// Injected, if a test sets it before it loads a config, is the clock of every zone and store.
var Injected func() int64

// Node returns the clock for a new zone.
func Node() func() int64 {
	if Injected != nil {
		return Injected
	}
	return Monotonic
}
