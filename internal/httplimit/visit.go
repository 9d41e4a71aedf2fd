package httplimit

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// visit is one request's passage through one zone.
type visit struct {
	gate *Gate
	plan *plan
	key  store.Key
	cost int64

	decision   decision.Decision
	hold       *limiter.Hold // nil if it has no slot, and its charge can never change
	next       *visit
	retryAfter int32 // seconds, as sent; 0 for none
	problem    body.Problem

	observing   bool
	pastBackend bool // it was decided in the routes of a response
	answered    bool // the handlers behind the zone have begun a response, or returned
	replaced    bool // a later visit to the zone speaks for both
	redirected  bool
}

func (v *visit) verdict() telemetry.Verdict {
	switch {
	case v.decision.Passes():
		return telemetry.Allowed
	case v.observing:
		return telemetry.WouldRefuse
	}
	return telemetry.Refused
}

// styles returns the headers that the visit sends.
func (v *visit) styles() headers.Styles {
	if v.observing || v.decision.Rates() == 0 {
		return 0
	}
	if v.redirected {
		return v.gate.options.Styles &^ headers.Draft12
	}
	return v.gate.options.Styles
}

// needsWatching reports whether anything is to be done when the headers leave: a charge
// that others see as open is to be closed, a single-valued field kept from an upstream's,
// a field kept off a redirect, or the length of a response noted that holds a slot.
func (v *visit) needsWatching() bool {
	return v.hold != nil && (v.gate.zone.Settles() || v.hold.Unconfirmed()) || v.styles()&^headers.Draft10 != 0 || v.hasSlot()
}

func (v *visit) hasSlot() bool { return v.hold != nil && v.hold.HasSlot() }

// update takes the decision that a correction gave, and reports whether there is one.
func (v *visit) update(d decision.Decision) bool {
	if d.Outcome == decision.Undecided {
		return false
	}
	d.Waited = v.decision.Waited
	v.decision = d
	return true
}

func (v *visit) reportBan(c *client) {
	if z := v.gate.zone; v.decision.BanBegan {
		z.Limiter.KeepAddress(v.key, c.key.Address(), v.decision)
		z.Reporter.Banned(v.observing, v.decision, &c.key, c.address)
	}
}

// policy describes the rates of the decision, which under a grant are not the plan's.
func (v *visit) policy() *headers.Policy {
	if limits := v.decision.Limits; limits != nil && limits != v.plan.limits && !limits.SameRates(v.plan.limits) {
		return v.gate.zone.grantedPlan(limits).policy
	}
	return v.plan.policy
}

// isFinalFor reports whether v's charge stays whatever a later visit decides, because
// the request has reached its backend in between.
func (v *visit) isFinalFor(later *visit) bool {
	return v.answered || later.pastBackend && !v.pastBackend
}

// covers reports whether a later visit to the same zone and key has nothing to add.
func (v *visit) covers(later *visit) bool {
	switch {
	case v.answered:
		return true
	case v.isFinalFor(later):
		return later.cost <= v.cost || v.gate.zone.LateCosts
	}
	return later.cost <= v.cost && later.plan.limits.Equal(v.plan.limits) && later.observing == v.observing
}

// makeWayFor gives the charge and any slot back, so that a later visit can take the whole. A
// final charge stays, and it returns how much of the whole such charges have paid.
func (v *visit) makeWayFor(later *visit) (paid int64) {
	v.replaced = true
	switch {
	case v.isFinalFor(later) && v.decision.Outcome == decision.Allowed:
		return v.cost
	case v.hold != nil:
		v.hold.Cancel()
		return v.hold.Paid()
	}
	return 0
}

// rank orders visits by how much they say about what became of the request.
func (v *visit) rank() int {
	switch verdict := v.verdict(); {
	case verdict == telemetry.Refused:
		return 3
	case verdict == telemetry.WouldRefuse:
		return 2
	case !v.observing:
		return 1
	}
	return 0
}

func (v *visit) tighterThan(other *visit) bool {
	if v.decision.Rates() == 0 || other.decision.Rates() == 0 {
		return v.decision.Rates() > 0
	}
	return decision.Tighter(v.decision.Tightest(), other.decision.Tightest())
}
