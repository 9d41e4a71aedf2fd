package backend

import (
	"errors"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// OnError says what decides while a shared store does not.
type OnError string

// The choices of on_error.
const (
	OnErrorLocal OnError = "local"
	OnErrorAllow OnError = "allow"
	OnErrorDeny  OnError = "deny"
)

// FallBack does what on_error says with a take that the store has failed.
func (r *Remote) FallBack(c *Call, err error) decision.Decision {
	c.RanOn, c.WriteBack = nil, WriteBack{}
	// A request whose charge is withdrawn is owed to the short windows too.
	if withdrawn := r.withdrawLater(&c.Op, err); withdrawn && len(c.Op.Limits.Windows) > 0 || c.Op.Limits.HasLongWindow() {
		c.WriteBack = WriteBack{r, !withdrawn, errors.Is(err, shared.ErrBusy)}
	}
	switch {
	case r.OnError == OnErrorDeny:
		return decision.Decision{Outcome: decision.Unavailable, Source: decision.FromFallback}
	case r.OnError == OnErrorAllow && !errors.Is(err, shared.ErrBusy):
		return decision.Decision{Outcome: decision.Unchecked, Source: decision.FromFallback}
	}
	r.resume(c.Op.Key, c.Op.Limits, err)
	return r.takeLocally(c)
}

// resume has the fallback's long windows go on from the store's last reading. The change
// that it leaves in the journal has them forgotten again once the store is back.
func (r *Remote) resume(key store.Key, limits *store.Limits, cause error) {
	if !limits.HasLongWindow() {
		return
	}
	defer r.Journal.wake()
	k := r.Journal.lock(key)
	defer k.unlock()
	isFirst := !k.hasLocal()
	kept := k.add(&change{Kind: store.Settle, Local: true, backlog: errors.Is(cause, shared.ErrBusy), limits: limits, Time: r.clock()}, r.Fallback.MaxBytes)
	switch readings, at := r.lastReadings.take(key, limits); {
	case readings != nil:
		for i := range readings {
			readings[i].Current = min(readings[i].Current+k.unwrittenUsage(), algorithms.MaxUsage)
		}
		r.Fallback.SetUsage(key, limits, readings, at)
	case isFirst && kept && r.lastReadings.hasAnswered.Load():
		// Any usage is left from an earlier outage, in which the journal was full or the node crashed.
		r.forgetLocally(key, limits)
	}
}

// forgetLocally empties the fallback's long windows.
func (r *Remote) forgetLocally(key store.Key, limits *store.Limits) {
	r.Fallback.SetUsage(key, limits, make([]algorithms.Reading, len(limits.Windows)), r.clock())
}

// takeLocally runs a take on this node's own count, unless the store's last refusal still holds.
func (r *Remote) takeLocally(c *Call) decision.Decision {
	var known decision.Decision
	var holds bool
	r.Cache.edit(c.Op.Key, func(e *entry) { known, holds = e.stillRefuses(&c.Op, r.Cache.clock()) })
	if t := c.Op.Tracking; t != nil && holds {
		c.Op.Tracking = inflight.Track(r.Fallback, 0, false, true) // it is refused even if it fits here
	} else if t != nil {
		c.Op.Tracking = inflight.Track(r.Fallback, t.Amount, t.Slot, t.Read)
	}
	switch {
	case !holds:
		return r.Fallback.Take(c)
	case c.Op.Kind == store.Attempt && !known.Banned():
		// The attempt counts, and may push the wait further than the store did.
		if d := r.Fallback.Take(c); c.Decision(decision.Refused).Wait() >= known.Wait() {
			return d
		}
		c.RanOn = nil
	}
	known.Source = decision.FromFallback
	return known
}
