package limiter

import (
	"context"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is what a request in a queue asks of the store. None of it starts a ban or counts as an attempt.

// overflowTTL is how many milliseconds the answer to a request that could not be queued is
// cached, so that a flood behind a full queue barely reaches the store.
const overflowTTL = 100

func (l *Limiter) queuePolicy() queue.Policy {
	return queue.Policy{MaxWait: l.MaxWait, Polls: l.remote != nil}
}

// hasETA reports whether a request's wait can be known ahead. In a zone that settles
// it cannot, since any charge before it may be given back.
func (l *Limiter) hasETA(r *resolved) bool {
	return !l.Settles() && len(r.Limits.Windows) > 0 && !r.neverFits()
}

func (r *resolved) neverFits() bool {
	return slices.ContainsFunc(r.Limits.Windows, func(w algorithms.Window) bool { return r.need() > w.Limit })
}

// guard returns the waiters' guard interval. Only a log with ETAs is exact enough to need it.
func (l *Limiter) guard(r *resolved) queue.Guard {
	if l.MaxWait == 0 || r.Limits.Algorithm != algorithms.Log || !l.hasETA(r) {
		return queue.Guard{}
	}
	return l.Guard.For(r.Limits.Windows[0])
}

// maxWait returns the longest wait, in milliseconds, for which a request is not refused.
func (l *Limiter) maxWait(r *resolved) int64 { return l.MaxWait + l.guard(r).Ahead }

// waitFirst queues a request that d has held back while nobody waited.
func (l *Limiter) waitFirst(ctx context.Context, asked *Request, r *resolved, w *queue.Waiter, d decision.Decision) (decision.Decision, *Reservation) {
	eta := d
	if ahead := w.Reserve(); ahead.Requests > 0 && l.hasETA(r) {
		eta = l.peekBehind(r, ahead) // others have arrived together with it
	}
	if answer, reserved, stays := l.stay(r, w, eta); !stays {
		return answer, reserved
	}
	return l.wait(ctx, asked, r, w, d)
}

// waitBehind decides a request that has found others waiting, and queues it if need be.
func (l *Limiter) waitBehind(ctx context.Context, asked *Request, r *resolved, w *queue.Waiter) (decision.Decision, *Reservation) {
	if l.refresh(asked, r, w); r.isOverruled() {
		return l.overrule(r), nil
	}
	if l.remote != nil && !r.NoSlot {
		if d, repeated := l.remote.Overflow(r.Key, r.Limits, r.need()); repeated {
			return d, nil
		}
	}
	d, reserved, stays := l.stay(r, w, l.peekBehind(r, w.Reserve()))
	if !stays {
		return d, reserved
	}
	return l.wait(ctx, asked, r, w, d)
}

// stay admits a request that has room beside those ahead, or else lets it wait if its ETA
// is in time and the queue has a place.
func (l *Limiter) stay(r *resolved, w *queue.Waiter, eta decision.Decision) (d decision.Decision, reserved *Reservation, stays bool) {
	d = eta
	if eta.Passes() {
		d, reserved = l.askAgain(r, 0)
	}
	policy, maxWait := l.queuePolicy(), l.maxWait(r)
	if policy.WaitsFor(d, maxWait) && w.Stay(policy.Limits()) {
		return d, nil, true
	}
	if !d.Passes() && d.Source == decision.FromStore && l.MaxWait > 0 {
		lasting := min(d.Wait(), overflowTTL)
		if d.Outcome == decision.Refused && d.Wait() > maxWait {
			lasting = min(lasting, d.Wait()-maxWait)
		}
		l.remote.RememberOverflow(r.Key, r.need(), d, lasting)
	}
	return d, reserved, false
}

// wait keeps a request that d holds back in its queue, until it is decided for good.
func (l *Limiter) wait(ctx context.Context, asked *Request, r *resolved, w *queue.Waiter, d decision.Decision) (_ decision.Decision, reserved *Reservation) {
	if r.OnWait != nil {
		r.OnWait()
	}
	guard := l.guard(r)
	waiting := l.queuePolicy().Begin(w, guard)
	for goesOn := true; goesOn; goesOn = waiting.Continues(d) {
		if !waiting.Sleep(ctx, d, d.LacksSlot() && l.holdsEverySlot(r)) {
			l.forgetOverflow(r.Key)
			d = d.WithOutcome(decision.Busy) // it has given up, and so was never over its limit
			break
		}
		if l.refresh(asked, r, w); r.isOverruled() {
			d = l.overrule(r)
			break
		}
		d, reserved = l.askInTurn(r, guard.Ahead)
	}
	if l.sharesSlots(r) {
		l.remote.StopsWaiting(r.Key, r.Limits, l.claimOf(r, -1), d.Passes())
	}
	d.Waited = waiting.Waited()
	return d, reserved
}

// refresh applies any change that an operator has made to a waiter's key.
func (l *Limiter) refresh(asked *Request, r *resolved, w *queue.Waiter) {
	*r = l.resolveAnew(asked)
	if r.Limits != nil {
		w.SetLimits(r.Limits)
	}
}

// askInTurn is askAgain, but leaves a free slot to another node whose turn it is.
func (l *Limiter) askInTurn(r *resolved, ahead int64) (d decision.Decision, reserved *Reservation) {
	if !l.sharesSlots(r) {
		return l.askAgain(r, ahead)
	}
	claim := l.claimOf(r, 0)
	d = queue.Behind(r.Limits)
	l.remote.TakeSlotInTurn(r.Key, r.Limits, claim, func() { d, reserved = l.askAgain(r, ahead) })
	if d.LacksSlot() && claim.Held < r.Limits.Slots {
		l.remote.WaitsForSlot(r.Key, r.Limits, claim)
	}
	return d, reserved
}

func (l *Limiter) sharesSlots(r *resolved) bool {
	return l.remote != nil && r.Limits != nil && r.takesSlot()
}

// claimOf returns the key's slots that this node holds, and its number of waiters plus change.
func (l *Limiter) claimOf(r *resolved, change int64) backend.Claim {
	d, _ := backend.Inspect(l.local, r.Key, r.Limits, 1) // memory never fails
	return backend.Claim{Held: d.Slots().Used, Waiting: max(0, l.state.queues.WaitingFor(r.Key)+change)}
}

// askAgain admits a waiter if it fits, and dates its charge so many milliseconds ahead.
func (l *Limiter) askAgain(r *resolved, ahead int64) (decision.Decision, *Reservation) {
	c := l.newTake(r, store.Take)
	defer c.Free()
	c.Op.Terms.Life = ahead
	return l.admit(r, c)
}

// peekBehind decides a request as if those ahead had been admitted first, and takes nothing.
func (l *Limiter) peekBehind(r *resolved, ahead queue.Load) decision.Decision {
	need := queue.Load{Cost: ahead.Cost + r.need()}
	if l.MaxWait > 0 && !r.NoSlot {
		need.Requests = ahead.Requests + 1
	}
	if l.hasETA(r) {
		// While every slot is taken, those ahead may well give up before they are charged.
		if d := l.eta(r, need.Cost); d.Outcome != decision.Refused || d.Slots().Remaining > 0 {
			return queue.Needing(d, need)
		}
	}
	c := l.newPeek(r, r.Limits, r.need())
	defer c.Free()
	return queue.Needing(l.backend.Take(c), need)
}

// eta decides a request by how soon a total cost can have been admitted.
func (l *Limiter) eta(r *resolved, total int64) decision.Decision {
	c := l.newPeek(r, queue.Lowered(r.Limits, total), 1)
	defer c.Free()
	c.Uncached = true
	d := l.backend.Take(c)
	if c.RanOn != nil {
		if c.RanOn.Source() != decision.FromStore {
			c.Op.Limits = new(*c.Op.Limits)
			c.Op.Limits.Calendar = c.Op.Limits.Calendar.Shifted(clock.Offset()) // as memory has dated its periods
		}
		return c.Attribute(queue.ETA(r.Limits, total, &c.Op, &c.Result))
	}
	if d.Limits != nil {
		d.Limits = r.Limits
	}
	return d
}

// newPeek returns a take that reads what the request's own would, and writes nothing.
func (l *Limiter) newPeek(r *resolved, limits *store.Limits, cost int64) *backend.Call {
	peek := *r
	peek.Limits, peek.Cost, peek.NoSlot = limits, 0, true
	c := l.newTake(&peek, store.Take)
	c.Op.Cost = cost
	return c
}

// holdsEverySlot reports whether this node's own requests fill the key's slots. It then
// hears of the first that ends, and need not ask the store before that.
func (l *Limiter) holdsEverySlot(r *resolved) bool {
	d, _ := backend.Inspect(l.local, r.Key, r.Limits, 1) // memory never fails
	return d.Slots().Remaining == 0
}

// Reconsider has the key's waiters on this node ask again, since there may be room or a new override.
func (l *Limiter) Reconsider(key store.Key) {
	if l.state.queues.WakeFirst(key) {
		l.forgetOverflow(key)
	}
}

func (l *Limiter) forgetOverflow(key store.Key) {
	if l.remote != nil {
		l.remote.ForgetOverflow(key)
	}
}
