package limiter

import (
	"context"
	"math"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

// This file is how a request waits in its key's line. With max_wait, any request that
// does not fit may. Without it, only a zone that counts by status has waiters: it charges
// first and refunds later, so parallel requests can fill the limit with charges that
// will all be given back, and a request that only those hold back waits for them.

// crowd is how many requests may wait.
type crowd struct{ ofKey, ofZone int }

var (
	mostForRoom        = crowd{ofKey: 1000, ofZone: 10_000}
	mostForOpenCharges = crowd{ofKey: 256, ofZone: math.MaxInt}
)

const (
	// LongestWait bounds MaxWait.
	LongestWait = 5 * 60 * 1000

	// openChargesWait stands in for a MaxWait of 0.
	openChargesWait = 10 * time.Second

	// Each turn comes a little late, and that adds up along a line. So one that was in time
	// when the request arrived may overrun MaxWait by this much.
	overrunPercent = 3

	// Nobody says when a charge settles or a slot is freed on another node, so the first
	// waiter asks a shared store again. Its pauses double from the first to the last. They
	// are longer where many keys have a line, which holds a zone to 1,000 such calls a second.
	firstPause = 10 * time.Millisecond
	lastPause  = 160 * time.Millisecond
	pauseALine = time.Millisecond
)

func millis(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

// Queues reports whether any request may wait.
func (p *Policy) Queues() bool { return p.MaxWait > 0 || p.Count == CountStatus && !p.NoReserve }

// takeInTurn decides a request behind those of its key that came before it.
func (l *Limiter) takeInTurn(ctx context.Context, r Request) (d decision.Decision, h *Hold) {
	place, behindWaiters := l.state.queue.join(r.Key, r.Cost, r.Limits)
	defer func() { place.leave(roomAfter(d)) }()

	if behindWaiters {
		l.checkOverrides()
		if l.isOverridden(r) {
			return decision.Decision{}, nil
		}
		d = place.line.recall(r, l.state.clock())
		if d.Outcome != decision.Undecided {
			return d, nil
		}
	} else {
		d, h = l.takeNow(r)
		if !l.waitsOut(d, r.patience) {
			return d, h
		}
	}

	// From here on it is in line, where no wait is long enough to start a ban or count as an attempt.
	patience := r.patience
	r.patience, r.checksOverrides = algorithms.Never, false
	turn := d
	if ahead := place.reserve(); behindWaiters || ahead.requests > 0 && l.foresees(r) {
		turn = l.lookBehind(r, ahead)
	}
	if turn.Passes() {
		turn, h = l.takeNow(r)
	}
	if !l.waitsOut(turn, patience) || !place.stay(l.mostWaiters()) {
		l.rememberTurnedAway(place.line, r, turn, patience)
		return turn, h
	}
	if behindWaiters {
		d = turn
	}
	return l.wait(ctx, place, r, d)
}

// wait keeps a request that d holds back in its place, until it is decided for good.
func (l *Limiter) wait(ctx context.Context, place *place, r Request, d decision.Decision) (_ decision.Decision, h *Hold) {
	if r.OnWait != nil {
		r.OnWait()
	}
	began, margins := time.Now(), l.marginsFor(r)
	r.datedAhead = margins.ahead
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		deadline := began.Add(l.longestFor(d, margins))
		woken := place.await(ctx, l.askAgainAt(r, d, pause), deadline)
		sleep(ctx, min(margins.delay(woken), time.Until(deadline)))
		if ctx.Err() != nil {
			place.line.turnedAway.Store(nil)
			d = d.WithOutcome(decision.Busy) // it has left, and so was never over its limit
			break
		}
		l.checkOverrides()
		if l.isOverridden(r) {
			d = l.applyOverride(&r)
			if d.Outcome != decision.Undecided {
				break
			}
			place.setLimits(r.Limits)
		}
		d, h = l.takeNow(r)
		if left := l.longestFor(d, margins) - time.Since(began); left <= 0 || !l.waitsOut(d, left.Milliseconds()) {
			break
		}
	}
	d.Waited = int32(max(1, time.Since(began).Milliseconds()))
	return d, h
}

// waitsOut reports whether a request that has so many milliseconds left waits for what holds it back.
func (l *Limiter) waitsOut(d decision.Decision, left int64) bool {
	if l.MaxWait == 0 {
		return d.Outcome == decision.Busy && !d.LacksSlot()
	}
	return d.Outcome == decision.Busy || d.Outcome == decision.Refused && !d.Banned() && d.Wait() <= left
}

// longestFor returns how long a request may wait in all, while d is what holds it back.
func (l *Limiter) longestFor(d decision.Decision, m margins) time.Duration {
	switch {
	case l.MaxWait == 0:
		return openChargesWait
	case d.Outcome == decision.Busy:
		return millis(l.MaxWait)
	}
	return millis(l.MaxWait)*(100+overrunPercent)/100 + m.overrun()
}

func (l *Limiter) mostWaiters() crowd {
	if l.MaxWait == 0 {
		return mostForOpenCharges
	}
	return mostForRoom
}

// askAgainAt returns when the front of a line asks the store, if nothing wakes it.
func (l *Limiter) askAgainAt(r Request, d decision.Decision, pause time.Duration) time.Time {
	wait := millis(d.Wait())
	switch {
	case d.LacksSlot() && l.holdsEverySlot(r):
		wait = millis(LongestWait)
	case d.Outcome == decision.Busy && l.Shared != nil:
		_, lines := l.state.queue.size()
		wait = max(min(wait, pause), time.Duration(lines)*pauseALine)
	}
	return time.Now().Add(wait)
}

// roomAfter returns how much the waiters behind a request may ask for at once. If
// the key is banned or the store has failed, none of them has a reason to wait.
func roomAfter(d decision.Decision) load {
	if d.Banned() || d.Rates() == 0 {
		return boundless
	}
	return load{d.Slots().Remaining, d.Remaining()}
}

// Waiting returns how many of the zone's requests wait on this node.
func (l *Limiter) Waiting() int {
	waiters, _ := l.state.queue.size()
	return waiters
}
