// Package limiter is the policy around a store: decisions, charges that are still
// open, slots, waiting, bans, leases, and what happens when the store fails. It knows nothing of HTTP.
package limiter

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// Count says which requests use up quota.
type Count string

// The choices of count.
const (
	CountPassed   Count = "passed"
	CountAttempts Count = "attempts"
	CountStatus   Count = "status"
)

// OnError says what decides while a shared store does not.
type OnError string

// The choices of on_error.
const (
	OnErrorLocal OnError = "local"
	OnErrorAllow OnError = "allow"
	OnErrorDeny  OnError = "deny"
)

// Policy is how one config has a zone count.
type Policy struct {
	Count Count

	// NoReserve charges a request only once its status is known to count.
	NoReserve bool

	// LateCosts is whether a response may state its request's true cost.
	LateCosts bool

	// Lease spends blocks of a shared store's quota in memory. It is only for a zone that
	// counts the requests that pass, with no late costs, no ban and no slots.
	Lease bool

	// MaxWait is how many milliseconds a request may wait for room; 0 for not at all.
	MaxWait int64

	// Ban is the milliseconds of a key's first ban, or 0 for none. RepeatBans are those of
	// the ones that follow it, and the last of them repeats.
	Ban        int64
	RepeatBans []int64

	MaxBytes int64 // of the state's table
	OnError  OnError
}

// Settles reports whether a request's charge depends on its response.
func (p *Policy) Settles() bool { return p.Count == CountStatus || p.LateCosts }

// Observer hears what a limiter asks of its shared store.
type Observer interface {
	// StoreAnswered reports a call, or one that gave way to a backlog.
	StoreAnswered(took time.Duration, err error)

	// FellBack reports a decision that was made without the store.
	FellBack()
}

// Limiter decides a zone's requests. It is safe for concurrent use.
type Limiter struct {
	Policy

	// Shared is nil for a zone that counts in memory.
	Shared *shared.Store

	Overrides *override.Table

	state    *State
	local    memory.Store
	remote   store.Store  // the way to Shared
	leases   []leaseShard // nil unless it takes any
	trips    atomic.Int64 // of leases, now under way
	observer Observer
	widest   margins
	markTimes

	// number tells this config's limiter from the zone's others.
	number uint64
}

var limiters atomic.Uint64

// New returns a limiter that counts on from state. It changes nothing in state, so
// a config that is then rejected leaves no trace. Close it when the config is unloaded.
func New(policy Policy, state *State, shared *shared.Store, overrides *override.Table, observer Observer) *Limiter {
	l := &Limiter{
		Policy: policy, Shared: shared, Overrides: overrides, state: state, observer: observer, widest: widestMargins, markTimes: usualMarkTimes, number: limiters.Add(1),
		local: memory.Store{Table: state.Table, MaxBytes: policy.MaxBytes}, remote: shared,
	}
	if policy.Lease && shared != nil {
		l.leases = newLeaseShards(l)
	}
	return l
}

// Request is what a limiter is asked.
type Request struct {
	Key    store.Key
	Limits *store.Limits // of the request's plan

	// Address is the one that Key stands for, or the zero Prefix. A ban keeps it.
	Address netip.Prefix

	// Unlimited requests are limited by operators' bans and grants alone. Their Limits are the zone's own.
	Unlimited bool

	// Cost is at most algorithms.MaxUsage. A cost of 0 is decided as 1.
	Cost int64

	// Paid is what the same request has been charged already, beside Cost.
	Paid int64

	// Observing requests are never kept waiting.
	Observing bool

	// Refundable is whether a later zone may refuse some of this zone's requests,
	// which then get their charges back.
	Refundable bool

	// Last is whether no later zone is expected to meet this request.
	Last bool

	// NoSlot requests take none, as when they hold one of the zone's already.
	NoSlot bool

	// OnWait, unless it is nil, is called before the request begins to wait.
	OnWait func()

	// grant is the one that Limits include, or nil. own and ownCost are the Limits and Cost without it.
	grant   *override.Grant
	own     *store.Limits
	ownCost int64

	// checksOverrides is whether the node's copy of them is to be checked beside the decision.
	checksOverrides bool

	// patience is the longest wait for which the request is not refused, so that
	// it starts no ban and counts as no attempt.
	patience int64

	// datedAhead is the margin of a waiter's charge, in milliseconds.
	datedAhead int64

	// storeFailed is the error of a lease that the request has waited for.
	storeFailed error

	// questionsBefore is how many leases its key's shard had asked for when it went to the store.
	questionsBefore uint64
}

// need is the room that the request must find.
func (r Request) need() int64 { return max(r.Cost, 1) }

// Take decides a request. If that leaves it a slot, or a charge which may yet be
// corrected, it returns a Hold, which must be ended. ctx bounds only the wait in line.
func (l *Limiter) Take(ctx context.Context, r Request) (d decision.Decision, h *Hold) {
	for d.Outcome == decision.Undecided {
		d, h = l.takeUnderOverride(ctx, r)
	}
	if l.Shared != nil && d.Source == decision.FromMemory {
		l.observer.FellBack()
	}
	return d, h
}

// takeNow decides a request with no regard to those that wait.
func (l *Limiter) takeNow(r Request) (decision.Decision, *Hold) {
	switch {
	case l.leases != nil:
		return l.takeLeased(r)
	case l.NoReserve:
		return l.decide(store.Take, r, 0)
	case l.Count == CountAttempts:
		return l.attempt(r)
	}
	return l.decide(store.Take, r, r.Cost)
}

// attempt charges a request even if it is refused, but not if only open charges hold
// it back, or it may wait. Otherwise each retry would push its own turn away.
func (l *Limiter) attempt(r Request) (decision.Decision, *Hold) {
	if l.Settles() || r.patience > 0 || r.checksOverrides {
		if d, h := l.decide(store.Take, r, r.Cost); d.Outcome != decision.Refused || d.Banned() || d.Wait() <= r.patience {
			return d, h
		}
	}
	r.checksOverrides = false
	return l.decide(store.Attempt, r, r.Cost)
}

// decide answers a request at once, and charges amount if it fits. If it finds that the
// key's override has changed, it is Undecided.
func (l *Limiter) decide(kind store.Kind, r Request, amount int64) (decision.Decision, *Hold) {
	var before memo
	if l.Shared != nil {
		var repeated decision.Decision
		repeated, before = l.state.refusals.recall(l.number, r, l.state.clock())
		if repeated.Outcome != decision.Undecided && !r.checksOverrides {
			return repeated, nil
		}
	}

	c := l.newTake(kind, r, amount)
	defer c.free()
	standIn, overridden := l.askAndCheck(c, r)
	switch {
	case overridden:
		return decision.Decision{}, nil
	case standIn.Outcome != decision.Undecided:
		return standIn, l.newUncheckedHold(r, standIn)
	}
	if c.result.OK {
		if c.shared {
			l.state.refusals.admitted(r.Key, before)
		}
		if c.shared && l.leases != nil {
			l.shardOf(r.Key).admitted(r, &c.result, before.asked)
		}
		return c.decision(decision.Allowed), l.newHold(r, c, amount)
	}

	open := c.openCharges().without(r.Paid)
	d := c.refusal(open)
	switch {
	case d.Outcome == decision.Busy && r.Observing && l.Count == CountStatus && !d.LacksSlot():
		// It would have waited. It is charged once its status is known.
		return c.decision(decision.Allowed), l.newHold(r, c, 0)
	case d.Outcome == decision.Busy:
		return d, nil
	case l.Count == CountAttempts && kind == store.Take && !d.Banned():
		return d, nil // the attempt that follows has the last word
	case l.Count != CountStatus && d.Wait() > r.patience:
		d = l.ban(c, d, open, r.Address)
	}
	if c.shared {
		// A repeated refusal is not counted, which an attempt outside a ban must be.
		l.remember(c, d, before, l.Count != CountAttempts || d.Banned())
	}
	return d, nil
}
