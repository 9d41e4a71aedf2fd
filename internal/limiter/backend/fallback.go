package backend

import (
	"errors"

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
	c.RanOn = nil
	if c.Op.ClaimsSlot() && !shared.NeverRan(err) {
		inflight.Withdraw(r, &c.Op)
	}
	switch {
	case r.OnError == OnErrorDeny:
		return decision.Decision{Outcome: decision.Unavailable, Source: decision.FromFallback}
	case r.OnError == OnErrorAllow && !errors.Is(err, shared.ErrBusy):
		return decision.Decision{Outcome: decision.Unchecked, Source: decision.FromFallback}
	}
	return r.takeLocally(c)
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
