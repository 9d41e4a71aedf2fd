package limiter

import (
	"context"
	"math"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A zone that counts by status charges first and refunds later, so parallel
// requests can fill the limit with charges that will all be given back. A
// request that only those hold back waits for them, within these bounds.
const (
	patience   = 10 * time.Second
	maxWaiters = 256

	// Nobody says when a charge settles on another node, so the first waiter asks a
	// shared store again. Its pauses double from the first to the last.
	firstPause = 10 * time.Millisecond
	lastPause  = 160 * time.Millisecond
)

// takeInTurn decides a request behind those of its key that came before it.
func (l *Limiter) takeInTurn(ctx context.Context, r Request) (d Decision, h *Hold) {
	place, owed := l.state.queue.join(r.Key, r.need())
	defer func() { place.leave(roomAfter(d)) }()

	d, h = l.takeBehind(r, owed)
	if d.Outcome != Crowded || !place.stay(maxWaiters) {
		return d, h
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for pause := firstPause; d.Outcome == Crowded; pause = min(2*pause, lastPause) {
		untilExpiry := time.Duration(d.Wait()) * time.Millisecond
		if l.Shared == nil {
			pause = untilExpiry
		}
		if !place.await(ctx, min(pause, untilExpiry)) {
			break
		}
		d, h = l.decide(store.Take, r, r.Cost)
	}
	return d, h
}

// takeBehind admits a request only if that leaves the room which waiters are owed.
func (l *Limiter) takeBehind(r Request, owed int64) (Decision, *Hold) {
	if owed > 0 {
		look, _ := l.decide(store.Take, r, 0) // a hold of nothing needs no closing
		if look.Outcome != Allowed {
			return look, nil
		}
		if look.remaining() < owed+r.need() {
			return crowdedOut(look, owed+r.need()), nil
		}
	}
	return l.decide(store.Take, r, r.Cost)
}

// crowdedOut turns an admission into the refusal of a request that needs more room.
func crowdedOut(d Decision, need int64) Decision {
	return newDecision(Crowded, d.Limits, func(i int) algorithms.Status {
		s := d.Status(i)
		if s.Remaining < need {
			s.Remaining, s.Reset, s.Wait = 0, crowdedWait, crowdedWait
		}
		return s
	})
}

// roomAfter returns how much the waiters behind a request may ask for at once. If
// the key is banned or the store has failed, none of them has a reason to wait.
func roomAfter(d Decision) int64 {
	if d.Banned() || d.Windows() == 0 {
		return math.MaxInt64
	}
	return d.remaining()
}

// Waiting returns how many of the zone's requests wait on this node.
func (l *Limiter) Waiting() int {
	q := &l.state.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiters
}
