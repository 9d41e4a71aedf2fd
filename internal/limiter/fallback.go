package limiter

import (
	"errors"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// ask runs a take, and does what on_error says if the shared store fails. Where no
// store has given a result, it returns the decision that stands in for one. If err is
// not nil, the store has failed this request already and is not asked again.
func (l *Limiter) ask(c *call, err error) (standIn decision.Decision) {
	if err == nil {
		err = l.do(c)
	}
	if err == nil {
		return decision.Decision{}
	}
	if c.op.ClaimsSlot() && !shared.NeverRan(err) {
		l.withdrawClaim(c)
	}
	switch {
	case l.OnError == OnErrorDeny:
		return decision.Decision{Outcome: decision.Unavailable}
	case l.OnError == OnErrorAllow && !errors.Is(err, shared.ErrBusy):
		return decision.Decision{Outcome: decision.Unchecked}
	}
	return l.fallBack(c)
}

// fallBack runs a take on this node's own count, unless the store's last refusal still holds.
func (l *Limiter) fallBack(c *call) (standIn decision.Decision) {
	upheld := l.state.refusals.uphold(&c.op, l.state.clock())
	c.shared = false
	switch {
	case upheld.Outcome == decision.Undecided:
		if c.op.Tracking != nil {
			c.op.Tracking = new(*c.op.Tracking)
			c.op.Tracking.Life = localMarkLife
		}
		_ = l.do(c) // memory never fails
	case c.op.Kind == store.Attempt && !upheld.Banned():
		// The attempt counts, and may push the wait further than the store did.
		if c.op.Tracking != nil {
			c.op.Tracking = newMarking(store.InFlight{}, false, true) // it is refused even if it fits here
		}
		_ = l.do(c)
		if c.decision(decision.Refused).Wait() >= upheld.Wait() {
			return decision.Decision{}
		}
	}
	return upheld
}
