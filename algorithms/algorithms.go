// Package algorithms is the arithmetic of sliding windows, and the only source
// of the numbers that clients see. It holds no state and reads no clock.
//
// Everything is an integer. Durations are milliseconds, and times are
// milliseconds since the Unix epoch.
package algorithms

import "math"

// The arithmetic is exact within these bounds.
const (
	MaxLimit = 1_000_000_000_000
	MaxUsage = 2 * MaxLimit // usage and costs saturate here
	MinSize  = 10
	MaxSize  = 366 * 24 * 60 * 60 * 1000
)

// Never is the wait for a cost that is larger than the limit.
const Never int64 = math.MaxInt64

// Algorithm is a way of counting.
type Algorithm uint8

const (
	// Log remembers when each admission happened. It is exact, and its memory
	// grows with the admissions in a window.
	Log Algorithm = iota

	// Counter estimates usage from two fixed buckets. Its memory is constant,
	// and a crafted burst can reach almost twice the limit.
	Counter
)

// String returns the algorithm's name in config.
func (a Algorithm) String() string {
	if a == Counter {
		return "counter"
	}
	return "log"
}

// Window allows a total cost of Limit in any Size milliseconds.
type Window struct {
	Limit int64
	Size  int64
}

// Reading is one key's raw usage of one window, as a store reports it.
type Reading struct {
	// Current is the sum of the log's live entries, or the counter's current bucket.
	Current int64

	// Previous is the counter's previous bucket.
	Previous int64

	// RiseEntry is the time of the log entry whose expiry takes usage below
	// both the limit and what it is now.
	RiseEntry int64

	// FitEntry is the time of the log entry whose expiry makes room for a cost
	// that does not fit yet.
	FitEntry int64
}

// Status is what a client may be told about one window.
type Status struct {
	// Used may exceed the limit, after a late cost or a lowered limit.
	Used int64

	// Remaining is how many requests of cost 1 would pass now.
	Remaining int64

	// Reset is the time until Remaining next rises, or 0 when it cannot.
	Reset int64

	// Wait is the time until the cost fits: 0 when it does, or Never.
	Wait int64
}

// Used returns the usage that counts against the limit at now.
func (a Algorithm) Used(w Window, r Reading, now int64) int64 {
	if a == Counter {
		return counterUsed(w, r, now)
	}
	return r.Current
}

// Fits reports whether the window has room for cost at now.
func (a Algorithm) Fits(w Window, r Reading, cost, now int64) bool {
	return a.Used(w, r, now)+cost <= w.Limit
}

// Status interprets a reading taken at now. Durations are measured from clock,
// which lies before now only when the clock has stepped back. A cost of 0 asks
// for no Wait.
func (a Algorithm) Status(w Window, r Reading, cost, now, clock int64) Status {
	s := Status{Used: a.Used(w, r, now)}
	s.Remaining = max(0, w.Limit-s.Used)
	if s.Remaining < w.Limit {
		s.Reset = a.roomAt(w, r, r.RiseEntry, s.Remaining+1, now) - clock
	}
	switch {
	case cost > w.Limit:
		s.Wait = Never
	case cost > s.Remaining:
		s.Wait = a.roomAt(w, r, r.FitEntry, cost, now) - clock
	}
	return s
}

// roomAt returns when a cost that is within the limit, but does not fit now,
// will fit. A log has room once the given entry expires.
func (a Algorithm) roomAt(w Window, r Reading, entry, cost, now int64) int64 {
	if a == Counter {
		return counterRoomAt(w, r, cost, now)
	}
	return entry + w.Size
}
