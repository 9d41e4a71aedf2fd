// Package limiter decides a zone's requests, by putting the parts in the packages below it
// in order. It knows nothing of HTTP.
package limiter

import (
	"context"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/lease"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// Limiter decides a zone's requests for one config. It is safe for concurrent use.
type Limiter struct {
	Policy
	Overrides *override.Table

	state   *State
	backend backend.Backend // local, or else remote
	local   *backend.Local
	remote  *backend.Remote // nil for a zone that counts in memory
	leases  *lease.Pool     // nil unless it takes any
}

// Hooks hear of what happens apart from requests. Any may be nil.
type Hooks struct {
	backend.Hooks

	// Evicted hears that keys were forgotten at max_size.
	Evicted func()
}

// New returns a limiter that counts on from state, in memory if shared is nil. It changes nothing
// in state, so a config that is then rejected leaves no trace. Close it when the config is unloaded.
func New(p Policy, state *State, overrides *override.Table, shared backend.SharedStore, hooks Hooks) *Limiter {
	l := &Limiter{Policy: p, Overrides: overrides, state: state}
	counts := memory.Store{Table: state.Table, MaxBytes: p.MaxBytes, Evicted: hooks.Evicted}
	if shared == nil {
		l.local = &backend.Local{Store: counts, Forgiven: state.shared.Forgiven, Heavy: state.shared.Heavy}
		l.backend = l.local
		return l
	}
	o := backend.Options{OnError: p.OnError, CountsRefusals: p.Count == CountAttempts, RefundsMost: p.Count == CountStatus && !p.NoReserve, Hooks: hooks.Hooks}
	if p.HasBans() {
		o.StartBan = p.Bans.Start
	}
	l.remote = backend.NewRemote(shared, state.shared, counts, o)
	l.backend, l.local = l.remote, l.remote.Fallback
	if p.Lease {
		l.leases = lease.NewPool(l.remote, state.leaseBudgets, state.clock)
	}
	return l
}

// Remote returns the way to the zone's shared store, or nil.
func (l *Limiter) Remote() *backend.Remote { return l.remote }

// Close gives back any leases, and lets go of the journal. Requests that are still running may go on.
func (l *Limiter) Close() {
	if l.leases != nil {
		l.leases.Close()
	}
	if l.remote != nil {
		l.remote.Close()
	}
}

// Take decides a request. If that leaves it a slot, or a charge which may yet be
// corrected, it returns a Reservation, which must be ended. ctx bounds only the wait in a queue.
func (l *Limiter) Take(ctx context.Context, asked *Request) (d decision.Decision, reserved *Reservation) {
	// Override: an operator's ban refuses the request, and a grant replaces its rates.
	r := l.resolve(asked)
	if r.isOverruled() {
		return l.overrule(&r), nil
	}

	// Queue: nobody overtakes the key's waiters.
	var waiter *queue.Waiter
	isFair := r.Flow != nil && !r.Observing
	if isFair && l.state.queues.HasWaiters(r.Key) && !r.neverFits() && !r.NoSlot {
		return l.waitFairly(ctx, asked, &r, queue.Behind(r.Limits))
	}
	if l.Queues() && !r.Observing && !isFair {
		var behindOthers bool
		waiter, behindOthers = l.state.queues.Join(r.Key, r.Cost, r.Limits)
		defer func() { waiter.Leave(d) }()
		if behindOthers {
			return l.waitBehind(ctx, asked, &r, waiter)
		}
	}

	// Lease, or else backend. A stale copy of the overrides is checked in the same round trip.
	c := l.newTake(&r, l.firstKind(&r))
	defer c.Free()
	checked := l.checkBeside(&r)
	d, reserved = l.admit(&r, c)
	if l.wasOverridden(&r, checked) {
		reserved.Cancel()
		waiter.Leave(d)
		return l.Take(ctx, asked)
	}
	if d.Passes() {
		return d, reserved
	}
	switch waits := l.queuePolicy().WaitsFor(d, l.maxWait(&r)); {
	case waits && isFair:
		return l.waitFairly(ctx, asked, &r, d)
	case waits && waiter != nil:
		return l.waitFirst(ctx, asked, &r, waiter, d)
	}

	// Ban: only a request that waiting could not have helped counts against its key.
	if d.Outcome == decision.Refused && !d.Banned() && d.Wait() > l.maxWait(&r) {
		return l.penalize(&r, c, d)
	}
	return d, nil
}

// IsPlain reports whether the zone uses none of Take's stages, so that TakeFast may serve it.
func (l *Limiter) IsPlain() bool {
	return l.remote == nil && !l.Settles() && l.Count != CountAttempts && !l.Queues() && !l.HasBans()
}

// TakeFast goes straight to a plain zone's table, for a request that has no slot and is never
// refunded. It reports false, and charges nothing, where Take must decide: for a key that is
// new, or has an override.
func (l *Limiter) TakeFast(key store.Key, limits *store.Limits, cost int64) (s algorithms.Status, usual bool) {
	if l.Overrides.Has(key) {
		return s, false
	}
	return l.local.TakeFast(key, limits, max(cost, 1), cost)
}

// firstKind counts a refused attempt in the same call, unless something may yet spare the
// request: pending charges, a wait, or a grant that the node has not seen.
func (l *Limiter) firstKind(r *resolved) store.Kind {
	if l.Count == CountAttempts && !l.Settles() && l.MaxWait == 0 && !r.stale {
		return store.Attempt
	}
	return store.Take
}

// newTake returns the call that decides r.
func (l *Limiter) newTake(r *resolved, kind store.Kind) *backend.Call {
	c := backend.NewCall(store.Op{Kind: kind, Key: r.Key, Limits: r.Limits, Cost: r.need(), Amount: r.Cost})
	c.Paid = r.Paid
	switch {
	case l.NoReserve:
		c.Op.Amount = 0
	case l.Settles():
		c.Op.Tracking = inflight.Track(l.backend, r.Cost, r.takesSlot(), true)
	// A charge that a later zone may give back must start no ban. Its record costs a second call.
	case r.Refundable && l.HasBans() && l.Count != CountAttempts:
		pending := r.Cost
		if r.Last {
			pending = 0
		}
		c.Op.Tracking = inflight.Track(l.backend, pending, r.takesSlot(), true)
	}
	if c.Op.Tracking == nil && r.Limits.HasSlots {
		c.Op.Tracking = inflight.Track(l.backend, 0, r.takesSlot(), false)
	}
	return c
}

// admit charges a request if it fits now, whoever waits.
func (l *Limiter) admit(r *resolved, c *backend.Call) (d decision.Decision, reserved *Reservation) {
	var block *lease.Block
	if l.leases != nil {
		d, block = l.leases.Take(c)
	} else {
		d = l.backend.Take(c)
	}
	if d.Outcome == decision.Busy && r.Observing && l.Count == CountStatus && !d.LacksSlot() {
		d = c.Decision(decision.Allowed) // it would have waited, and is charged once its status is known
	}
	if !d.Passes() {
		return d, nil
	}
	if r.pardoned {
		l.Overrides.EndPardon(r.Key)
	}
	// The node knows its own requests, even if the store has lost their slots.
	var mirror *inflight.Record
	if d.Source == decision.FromStore && c.Result.OK && c.Op.ClaimsSlot() {
		if mirror = inflight.ClaimSlot(l.local, r.Key, r.Limits); mirror == nil {
			return l.remote.WithdrawSlot(c), nil
		}
	}
	if l.Settles() || r.Refundable || r.stale || r.takesSlot() {
		return d, l.reserve(r, c, block, mirror)
	}
	c.WriteBack.Charge(r.Key, r.Limits, r.Cost)
	return d, nil
}

// penalize counts a refused request as an attempt, and bans its key, as far as the zone does either.
func (l *Limiter) penalize(r *resolved, c *backend.Call, d decision.Decision) (_ decision.Decision, reserved *Reservation) {
	if l.Count == CountAttempts && c.Op.Kind != store.Attempt {
		c = l.newTake(r, store.Attempt)
		defer c.Free()
		d, reserved = l.admit(r, c)
	}
	// A zone that counts by status bans when a counted status settles.
	if l.HasBans() && l.Count != CountStatus && l.Overrides.Of(r.Key).Pardon == nil {
		d = l.Bans.Start(c, d, r.Address)
	}
	return d, reserved
}
