package httplimit

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// zoneCheck is one zone's check of one request.
type zoneCheck struct {
	handler *Handler
	plan    *zone.Plan
	key     store.Key
	cost    int64

	decision   decision.Decision
	reserved   *limiter.Reservation // nil if it has no slot, and its charge can never change
	next       *zoneCheck
	retryAfter int32 // seconds, as sent; 0 for none
	problem    body.Problem

	observing   bool
	pastBackend bool // it was decided in the routes of a response
	answered    bool // the handlers behind the zone have begun a response, or returned
	replaced    bool // a later check by the zone speaks for both
	redirected  bool
}

func (v *zoneCheck) verdict() telemetry.Verdict {
	switch {
	case v.decision.Passes():
		return telemetry.Allowed
	case v.observing:
		return telemetry.WouldRefuse
	}
	return telemetry.Refused
}

// styles returns the headers that the check sends.
func (v *zoneCheck) styles() headers.Styles {
	if v.observing || v.decision.Rates() == 0 {
		return 0
	}
	if v.redirected {
		return v.handler.options.Styles &^ headers.Draft12
	}
	return v.handler.options.Styles
}

// needsWatching reports whether anything is to be done when the headers leave: a charge
// that others see as pending is to be closed, a single-valued field kept from an upstream's,
// a field kept off a redirect, or the length of a response noted that holds a slot.
func (v *zoneCheck) needsWatching() bool {
	return v.reserved != nil && (v.handler.zone.Settles() || v.reserved.Unconfirmed()) || v.styles()&^headers.Draft10 != 0 || v.reserved.HasSlot()
}

// update takes the decision that a correction gave, and reports whether there is one.
func (v *zoneCheck) update(d decision.Decision, known bool) bool {
	if known {
		d.Waited = v.decision.Waited
		v.decision = d
	}
	return known
}

func (v *zoneCheck) reportBan(c *client) {
	if z := v.handler.zone; v.decision.BanBegan {
		z.Reporter.Banned(v.observing, v.decision, &c.key, c.address)
	}
}

// policy describes the rates of the decision, which under a grant are not the plan's.
func (v *zoneCheck) policy() *headers.Policy {
	if limits := v.decision.Limits; limits != nil && limits != v.plan.Limits && !limits.SameRates(v.plan.Limits) {
		return v.handler.zone.GrantedPlan(limits).Policy
	}
	return v.plan.Policy
}

// isFinalFor reports whether v's charge stays whatever a later check decides, because
// the request has reached its backend in between.
func (v *zoneCheck) isFinalFor(later *zoneCheck) bool {
	return v.answered || later.pastBackend && !v.pastBackend
}

// covers reports whether a later check by the same zone and key has nothing to add.
func (v *zoneCheck) covers(later *zoneCheck) bool {
	switch {
	case v.answered:
		return true
	case v.isFinalFor(later):
		return later.cost <= v.cost || v.handler.zone.LateCosts
	}
	return later.cost <= v.cost && later.plan.Limits.Equal(v.plan.Limits) && later.observing == v.observing
}

// makeWayFor gives the charge and any slot back, so that a later check can take the whole. A
// final charge stays, and it returns how much of the whole such charges have paid.
func (v *zoneCheck) makeWayFor(later *zoneCheck) (paid int64) {
	v.replaced = true
	switch {
	case v.isFinalFor(later) && v.decision.Outcome == decision.Allowed:
		return v.cost
	case v.reserved != nil:
		v.reserved.Cancel()
		return v.reserved.Paid
	}
	return 0
}

// rank orders checks by how much they say about what became of the request.
func (v *zoneCheck) rank() int {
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

func (v *zoneCheck) tighterThan(other *zoneCheck) bool {
	if v.decision.Rates() == 0 || other.decision.Rates() == 0 {
		return v.decision.Rates() > 0
	}
	return decision.Tighter(v.decision.Tightest(), other.decision.Tightest())
}
