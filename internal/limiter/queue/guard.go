package queue

import (
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// Guard is the guard interval that waiters keep. The zero value is none.
//
// Without it, a waiter would be admitted the moment that an entry leaves the log. If that
// entry's request had taken a little longer to reach the backend, the backend would count
// both in one window.
type Guard struct {
	// Ahead is how many milliseconds a waiter's charge is dated ahead.
	Ahead int64

	// Spread is the time over which a whole limit of waiters is let through, since
	// requests that leave together delay each other.
	Spread time.Duration

	limit int64
}

// DefaultGuard is enough for a backend in the same region.
var DefaultGuard = Guard{Ahead: 15, Spread: 100 * time.Millisecond}

// For narrows the interval for a short window or a small limit.
func (g Guard) For(w algorithms.Window) Guard {
	return Guard{Ahead: min(g.Ahead, w.Size*15/1000), Spread: min(g.Spread, millis(w.Size)/10, millis(w.Limit)), limit: w.Limit}
}

// delay returns how long a waiter that has been woken holds back. The requests that passed
// before the queue formed kept no interval, so the queue's first wake-up adds it.
func (g Guard) delay(woken wakeUp) time.Duration {
	delay := g.Spread
	if woken.behind < g.limit {
		delay = time.Duration(float64(g.Spread) * float64(woken.behind) / float64(g.limit))
	}
	if woken.first {
		delay += millis(g.Ahead)
	}
	return delay
}

// overrun returns the most that delay adds to an ETA: once for the queue's first wake-up,
// and once for the waiter's own.
func (g Guard) overrun() time.Duration { return 2 * (millis(g.Ahead) + g.Spread) }
