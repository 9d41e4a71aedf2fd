package queue

import (
	"context"
	"math"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

const (
	// LongestWait bounds MaxWait.
	LongestWait = 5 * 60 * 1000

	// MaxPerKey is how many of one key's requests may wait under a MaxWait.
	MaxPerKey = 1000

	// pendingWait stands in for a MaxWait of 0.
	pendingWait = 10 * time.Second

	// Each wake-up comes a little late, and that adds up along a queue. So a request whose
	// ETA was in time may overrun MaxWait by this much.
	overrunPercent = 3

	// Nobody says when a charge settles or a slot is freed on another node, so the first
	// waiter polls a shared store. Its pauses double from the first to the last. They are
	// longer where many keys have a queue, which holds a zone to 1,000 such calls a second.
	firstPause  = 10 * time.Millisecond
	lastPause   = 160 * time.Millisecond
	pausePerKey = time.Millisecond
)

// Limits are how many requests may wait.
type Limits struct{ OfKey, OfZone int64 }

// Policy is which requests of a zone wait, and for how long.
type Policy struct {
	// MaxWait is how many milliseconds any request that does not fit may wait. With 0, a
	// request waits only for pending charges, which may all be given back.
	MaxWait int64

	// Polls is whether other nodes can make room.
	Polls bool
}

// Limits returns how many requests may wait.
func (p Policy) Limits() Limits {
	if p.MaxWait == 0 {
		return Limits{OfKey: 256, OfZone: math.MaxInt64}
	}
	return Limits{OfKey: MaxPerKey, OfZone: 10_000}
}

// WaitsFor reports whether a request that has so many milliseconds left waits for what holds it back.
func (p Policy) WaitsFor(d decision.Decision, left int64) bool {
	if p.MaxWait == 0 {
		return d.Outcome == decision.Busy && !d.LacksSlot()
	}
	return d.Outcome == decision.Busy || d.Outcome == decision.Refused && !d.Banned() && d.Wait() <= left
}

// Wait is the time of one waiter that has stayed.
type Wait struct {
	Policy
	waiter *Waiter
	guard  Guard
	began  time.Time
	pause  time.Duration
}

// Begin starts a waiter's time.
func (p Policy) Begin(w *Waiter, guard Guard) *Wait {
	return &Wait{Policy: p, waiter: w, guard: guard, began: time.Now(), pause: firstPause}
}

// Sleep returns when a request that d holds back is to ask again, or false if it is to give up.
// slotsAreLocal is whether it lacks a slot that only this node can free.
func (w *Wait) Sleep(ctx context.Context, d decision.Decision, slotsAreLocal bool) bool {
	again := millis(d.Wait())
	switch {
	case slotsAreLocal:
		again = millis(LongestWait)
	case d.Outcome == decision.Busy && w.Polls:
		again = max(min(again, w.pause), time.Duration(w.waiter.queues.Keys())*pausePerKey)
	}
	w.pause = min(2*w.pause, lastPause)

	deadline := w.deadline(d)
	woken := w.waiter.await(ctx, time.Now().Add(again), deadline)
	if woken.givesUp {
		return false
	}
	if delay := min(w.guard.delay(woken), time.Until(deadline)); delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Continues reports whether the request waits on, now that d is its answer.
func (w *Wait) Continues(d decision.Decision) bool {
	left := time.Until(w.deadline(d))
	return left > 0 && w.WaitsFor(d, left.Milliseconds())
}

// Waited returns the milliseconds so far, and at least 1.
func (w *Wait) Waited() int32 { return int32(max(1, time.Since(w.began).Milliseconds())) }

func (w *Wait) deadline(d decision.Decision) time.Time {
	switch {
	case w.MaxWait == 0:
		return w.began.Add(pendingWait)
	case d.Outcome == decision.Busy:
		return w.began.Add(millis(w.MaxWait))
	}
	return w.began.Add(millis(w.MaxWait)*(100+overrunPercent)/100 + w.guard.overrun())
}

func millis(n int64) time.Duration { return time.Duration(n) * time.Millisecond }
