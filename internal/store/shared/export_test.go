package shared

import "time"

// SetProbeClock has a test tell the time of probes. It comes before any use of the store.
func (s *Store) SetProbeClock(now func() time.Time, after func(time.Duration) <-chan time.Time) {
	s.probeClock = probeClock{now, after}
}
