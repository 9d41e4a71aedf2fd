package httplimit

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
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
	keyText string // for the access log

	decision   decision.Decision
	reserved   *limiter.Reservation // nil if it has no slot, and its charge can never change
	next       *zoneCheck
	retryAfter int32 // seconds, as sent; 0 for none
	verdict    telemetry.Verdict
	problem    body.Problem

	observing   bool
	pastBackend bool // it was decided in the routes of a response
	answered    bool // the handlers behind the zone have begun a response, or returned
	replaced    bool // a later check by the zone speaks for both
	redirected  bool
}

// styles returns the headers that the check sends.
func (c *zoneCheck) styles() headers.Styles {
	if c.observing || c.decision.Rates() == 0 {
		return 0
	}
	if c.redirected {
		return c.handler.options.Styles &^ headers.Draft12
	}
	return c.handler.options.Styles
}

func (c *zoneCheck) noteKey(by *Handler, k *key.Key) {
	if by.place.AccessLogs {
		c.keyText = k.String()
	}
}

// settledCost returns what the request has cost in the end.
func (c *zoneCheck) settledCost() int64 {
	if c.reserved != nil {
		return c.reserved.Paid + c.reserved.Settled
	}
	return c.cost
}

func (c *zoneCheck) speaksOpenAI() bool {
	return c.handler.options.Response == reply.OpenAI && !c.observing
}

// needsWatching reports whether anything is to be done when the headers leave: a charge
// that others see as pending is to be closed, a single-valued field kept from an upstream's,
// fields kept off a redirect or out of a cache, or the length of a response noted that holds a slot.
func (c *zoneCheck) needsWatching() bool {
	return c.styles() != 0 || c.speaksOpenAI() || c.reserved != nil && (c.handler.zone.Settles() || c.reserved.Unconfirmed() || c.reserved.HasSlot())
}

// markRefused gives a check whose decision does not pass its verdict, and its time to retry.
func (c *zoneCheck) markRefused(o *Options) {
	c.verdict, c.retryAfter = telemetry.Refused, o.retryAfter(&c.decision)
	if c.observing {
		c.verdict = telemetry.WouldRefuse
	}
}

// update takes the decision that a correction gave, if it gave one.
func (c *zoneCheck) update(d decision.Decision, known bool) {
	if known {
		d.Waited = c.decision.Waited
		c.decision = d
	}
}

func (c *zoneCheck) report() headers.Report {
	return headers.Report{Styles: c.styles(), Policy: c.policy(), Decision: &c.decision}
}

// policy describes the rates of the decision, which under a grant are not the plan's.
func (c *zoneCheck) policy() *headers.Policy {
	if limits := c.decision.Limits; limits != nil && limits != c.plan.Limits && !limits.SameRates(c.plan.Limits) {
		return c.handler.zone.GrantedPlan(limits).Policy
	}
	return c.plan.Policy
}

// isFinalFor reports whether c's charge stays whatever a later check decides, because
// the request has reached its backend in between.
func (c *zoneCheck) isFinalFor(later *zoneCheck) bool {
	return c.answered || later.pastBackend && !c.pastBackend
}

// covers reports whether a later check by the same zone and key has nothing to add.
func (c *zoneCheck) covers(later *zoneCheck) bool {
	switch {
	case c.answered:
		return true
	case c.isFinalFor(later):
		return later.cost <= c.cost || c.handler.zone.LateCosts
	}
	return later.cost <= c.cost && later.plan.Limits.Equal(c.plan.Limits) && later.observing == c.observing
}

// makeWayFor gives the charge and any slot back, so that a later check can take the whole. A
// final charge stays, and it returns how much of the whole such charges have paid.
func (c *zoneCheck) makeWayFor(later *zoneCheck) (paid int64) {
	c.replaced = true
	switch {
	case c.isFinalFor(later) && c.decision.Outcome == decision.Allowed:
		return c.cost
	case c.reserved != nil:
		c.reserved.Cancel()
		return c.reserved.Paid
	}
	return 0
}

// rank orders checks by how much they say about what became of the request.
func (c *zoneCheck) rank() int {
	switch {
	case c.verdict == telemetry.Refused:
		return 3
	case c.verdict == telemetry.WouldRefuse:
		return 2
	case !c.observing:
		return 1
	}
	return 0
}

func (c *zoneCheck) tighterThan(other *zoneCheck) bool {
	if c.decision.Rates() == 0 || other.decision.Rates() == 0 {
		return c.decision.Rates() > 0
	}
	return decision.Tighter(c.decision.Tightest(), other.decision.Tightest())
}
