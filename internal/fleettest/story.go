package fleettest

import (
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Hour is in milliseconds.
const Hour = 3_600_000

// Per returns one rate.
func Per(limit, size int64) []algorithms.Window {
	return []algorithms.Window{{Limit: limit, Size: size}}
}

// Skews are how far the clocks of three nodes are off.
var Skews = [...]time.Duration{0, -7*time.Second - 13*time.Millisecond, time.Hour + time.Millisecond}

// Clock returns a node's clock, which is off by skew.
func Clock(skew time.Duration) func() int64 {
	return func() int64 { return time.Now().Add(skew).UnixMilli() }
}

// Story is one key in a zone of its own, inside a bubble.
type Story struct {
	*testing.T
	Key    store.Key
	Limits *store.Limits
	Began  time.Time

	// Counts is where the key's usage is.
	Counts store.Store
}

var stories atomic.Uint32

// NewStory returns a story under limits that lack a zone and rates.
func NewStory(t *testing.T, counts store.Store, limits store.Limits, rates []algorithms.Window) *Story {
	n := stories.Add(1)
	limits.Zone, limits.MaxEntries = fmt.Sprint("z", n), 10_000
	return &Story{T: t, Key: store.Key{1, byte(n), byte(n >> 8)}, Limits: limits.WithRates(rates), Began: time.Now(), Counts: counts}
}

// SleepUntil counts from the story's beginning.
func (s *Story) SleepUntil(millis int64) {
	time.Sleep(time.Until(s.Began.Add(time.Duration(millis) * time.Millisecond)))
}

// Read asks the store itself, once all that can happen now has.
func (s *Story) Read() decision.Decision {
	synctest.Wait()
	op, result := &store.Op{Key: s.Key, Limits: s.Limits, Cost: 1, Tracking: new(store.Tracking)}, new(store.Result)
	if err := s.Counts.Do(op, result); err != nil {
		s.Fatal(err)
	}
	return decision.Of(decision.Allowed, op, result)
}

// Used returns what the store counts in the longest window.
func (s *Story) Used() int64 { return s.Read().Status(len(s.Limits.Windows) - 1).Used }

// HasUsed checks that.
func (s *Story) HasUsed(want int64) {
	s.Helper()
	if got := s.Used(); got != want {
		s.Errorf("at %s, the store says %d used; want %d", time.Since(s.Began), got, want)
	}
}

// HasSlots checks how many slots the store counts.
func (s *Story) HasSlots(want int64) {
	s.Helper()
	if got := s.Read().Slots().Used; got != want {
		s.Errorf("at %s, the store says %d slots are held; want %d", time.Since(s.Began), got, want)
	}
}

// HasCalled checks how many calls a node has made.
func (s *Story) HasCalled(l *Link, want int64) {
	s.Helper()
	synctest.Wait()
	if got := l.Calls.Load(); got != want {
		s.Errorf("at %s, the node has made %d calls; want %d", time.Since(s.Began), got, want)
	}
}

// Passes sends requests one after another, checks how many are admitted, and returns the last answer.
func (s *Story) Passes(want, sent int, send func() decision.Decision) (last decision.Decision) {
	s.Helper()
	got := 0
	for range sent {
		last = send()
		if last.Outcome == decision.Allowed {
			got++
		}
	}
	if got != want {
		s.Errorf("at %s, %d of %d passed; want %d", time.Since(s.Began), got, sent, want)
	}
	return last
}
