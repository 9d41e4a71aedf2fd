package httplimit

import (
	"net/http"
	"net/netip"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// This file is the way of a request through one zone, from top to bottom: who is
// asking, the decision, a refusal or a pass, and then the two moments of the response.

// ServeHTTP decides the request, and then refuses it or passes it on.
func (g *Gate) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	x := exchangeOf(r, g.place.AccessLogs)

	defer g.needs.release(r)
	c, counted := g.zone.identify(w, r, g.needsOf(r))
	if counted && g.zone.MaxWait > 0 {
		if body := newReadAhead(r); body != nil {
			c.onWait = body.start
			defer body.reading.Wait()
		}
	}
	var v *visit
	if counted {
		v = g.decide(x, r, &c)
	}
	if v != nil && v.verdict() == telemetry.Refused {
		x.refundBefore(v)
		x.writeFields(w.Header())
		return g.refuse(w, r, v, c.values)
	}

	if x.hasUnconfirmed() && !g.place.MayMeetAnother(r) {
		x.confirmCharges()
	}
	if v == nil {
		return next.ServeHTTP(w, r)
	}
	if v.styles() != 0 {
		x.writeFields(w.Header())
	}
	return g.pass(x, v, &c.client, w, r, next)
}

// client is whom a request counts against.
type client struct {
	key     key.Key
	address netip.Addr
	named   bool // the key is the request's own, and does not stand in for a missing one
}

// claim is what a request asks of a zone.
type claim struct {
	client
	plan      *plan // the zone's own if it is unlimited
	unlimited bool
	observing bool
	keyless   bool
	values    values
	problem   body.Problem
	onWait    func() // nil unless something is to be done before it waits in line
}

// identify reads the request. It returns false for one that passes uncounted, whatever operators have done.
func (z *Zone) identify(w http.ResponseWriter, r *http.Request, needs bodyNeeds) (c claim, counted bool) {
	c.address = key.ParseAddress(caddy.ToString(caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey)))
	if z.exempts(r, c.address) {
		return c, false
	}
	c.observing = z.observes(replacerOf(r))
	c.values, c.problem = needs.valuesOf(w, r, c.observing)
	if c.problem != 0 {
		c.plan, c.keyless = z.ownPlan, true
		return c, true
	}
	c.plan = z.planFor(c.values)
	if c.plan == nil {
		c.plan, c.unlimited = z.ownPlan, true
	}
	var found key.Outcome
	c.key, found = z.Key.Of(&key.Request{HTTP: r, ClientIP: c.address, Values: c.values})
	if found == key.Skipped || found == key.Rejected && c.unlimited {
		return c, false
	}
	c.named, c.keyless = found == key.Counted, found == key.Rejected || found == key.Ambiguous
	return c, true
}

func (c *claim) request() limiter.Request {
	return limiter.Request{Key: c.key.Digest, Limits: c.plan.limits, Unlimited: c.unlimited, Observing: c.observing, OnWait: c.onWait}
}

// decide asks the limiter, and reports its answer. It returns nil for a request that is
// unlimited, or has passed this zone already and owes it no more.
func (g *Gate) decide(x *exchange, r *http.Request, c *claim) *visit {
	z := g.zone
	v := visit{gate: g, plan: c.plan, key: c.key.Digest, cost: g.cost(c.values), problem: c.problem, observing: c.observing, pastBackend: g.isPastBackend(r)}
	asked := c.request()
	asked.Refundable = z.refundable()

	// A request that passes a zone twice is charged its highest cost, once, and holds one slot.
	earlier := x.find(z, v.key)
	if earlier != nil {
		if c.unlimited {
			return nil
		}
		if earlier.verdict() == telemetry.Refused {
			return earlier
		}
		if earlier.covers(&v) {
			return nil
		}
		v.cost = max(v.cost, earlier.cost)
		asked.Paid = earlier.makeWayFor(&v)
		asked.NoSlot = x.holdsSlot(z, v.key)
	}
	asked.Cost = v.cost - asked.Paid

	switch {
	case c.problem == body.NoRoom:
		v.decision.Outcome = decision.Unavailable
	case c.keyless:
		v.decision.Outcome = decision.Keyless
	default:
		v.decision, v.hold = z.Limiter.Take(r.Context(), asked)
	}
	if v.decision.Outcome == decision.Unlimited {
		return nil
	}
	v.retryAfter = g.options.retryAfter(v.decision)

	if earlier == nil || earlier.verdict() != v.verdict() {
		z.Reporter.Decided(v.verdict(), v.decision, &c.key, c.address)
	}
	v.reportBan(&c.client)
	return x.add(v)
}

// pass hands the request to the next handler, and watches the response if the charge,
// the slot or the fields depend on it.
func (g *Gate) pass(x *exchange, v *visit, who *client, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	defer v.responseEnded()
	if !v.needsWatching() {
		return next.ServeHTTP(w, r)
	}

	watched := &watcher{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, exchange: x, visit: v, request: r}
	if g.zone.Settles() {
		watched.settlement = &settlement{client: *who, mayForgive: who.named && !isSafe(r.Method)}
	}
	if g.zone.CostBody != nil {
		defer askUncompressed(r)()
		defer watched.responseEnded(false) // after a panic, which is how a proxy gives up on a response
	}
	err := next.ServeHTTP(watched, r)
	watched.returned = true
	watched.headersLeaving(statusOf(err))
	watched.responseEnded(err == nil)
	return err
}

// headersLeaving is the first moment of a response: its final status is known, and
// its headers can still be changed. Only the first call counts.
func (w *watcher) headersLeaving(status int) {
	v, x := w.visit, w.exchange
	if v.answered {
		return
	}
	v.answered = true
	// That draft has no fields on a redirect, where a quota of 0 could keep the client from following it.
	v.redirected = status/100 == 3 && v.styles()&headers.Draft12 != 0
	x.fields.NoteUpstream(w.Header())
	settled := v.hold != nil && v.update(w.settle(status))
	if settled {
		v.reportBan(&w.settlement.client)
	}
	if settled || v.redirected {
		x.writeFields(w.Header())
	}
	x.fields.KeepTighter(w.Header())
	if v.hasSlot() || w.isMetering() {
		w.expectLastByte(status)
	}
}

// responseEnded is the last moment, for a response that is watched. whole is whether the client has been sent all of it.
func (w *watcher) responseEnded(whole bool) {
	if w.isMetering() && w.visit.update(w.settleByMeter(whole)) {
		w.visit.reportBan(&w.settlement.client)
	}
	w.visit.responseEnded()
}

// responseEnded lets a charge stand that is still open, because nothing watched it
// or after a panic. A slot is held until now.
func (v *visit) responseEnded() {
	v.answered = true
	if v.hold != nil {
		v.hold.End()
	}
}
