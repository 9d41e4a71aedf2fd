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
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// This file is the way of a request through one zone, from top to bottom: who is
// asking, the decision, a refusal or a pass, and then the two moments of the response.

// ServeHTTP decides the request, and then refuses it or passes it on.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	s := stateOf(r, h.place.AccessLogs)

	defer h.needs.release(r)
	c, counted := h.zone.identify(w, r, h.needsOf(r))
	if counted && h.zone.MaxWait > 0 {
		if body := newReadAhead(r); body != nil {
			c.onWait = body.start
			defer body.reading.Wait()
		}
	}
	var v *zoneCheck
	if counted {
		v = h.decide(s, r, &c)
	}
	if v != nil && v.verdict() == telemetry.Refused {
		s.refundBefore(v)
		s.writeFields(w.Header())
		return h.refuse(w, r, v, c.values)
	}

	if s.hasUnconfirmed() && !h.place.MayMeetAnother(r) {
		s.confirmCharges()
	}
	if v == nil {
		return next.ServeHTTP(w, r)
	}
	if v.styles() != 0 {
		s.writeFields(w.Header())
	}
	return h.pass(s, v, &c.client, w, r, next)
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
	plan      *zone.Plan // the zone's own if it is unlimited
	unlimited bool
	observing bool
	keyless   bool
	values    key.Values
	problem   body.Problem
	onWait    func() // nil unless something is to be done before it waits in a queue
}

// identify reads the request. It returns false for one that passes uncounted, whatever operators have done.
func (z *Group) identify(w http.ResponseWriter, r *http.Request, needs bodyNeeds) (c claim, counted bool) {
	c.address = key.ParseAddress(caddy.ToString(caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey)))
	if len(z.Exempt) > 0 && z.Exempts(c.address) && !isEarlyData(r) {
		return c, false
	}
	c.observing = z.Observes(replacerOf(r))
	c.values, c.problem = needs.valuesOf(w, r, c.observing)
	if c.problem != 0 {
		c.plan, c.keyless = z.OwnPlan(), true
		return c, true
	}
	c.plan = z.PlanFor(c.values)
	if c.plan == nil {
		c.plan, c.unlimited = z.OwnPlan(), true
	}
	var found key.Outcome
	c.key, found = z.Key.Of(&key.Request{HTTP: r, ClientIP: c.address, Values: c.values})
	if found == key.Skipped || found == key.Rejected && c.unlimited {
		return c, false
	}
	c.named, c.keyless = found == key.Counted, found == key.Rejected || found == key.Ambiguous
	return c, true
}

// isEarlyData reports whether the handshake is unfinished, so that the address can be spoofed.
func isEarlyData(r *http.Request) bool { return r.TLS != nil && !r.TLS.HandshakeComplete }

func (c *claim) request() limiter.Request {
	return limiter.Request{Key: c.key.Digest, Address: c.key.Address(), Limits: c.plan.Limits, Unlimited: c.unlimited, Observing: c.observing, OnWait: c.onWait}
}

// decide asks the limiter, and reports its answer. It returns nil for a request that is
// unlimited, or has passed this zone already and owes it no more.
func (h *Handler) decide(s *requestState, r *http.Request, c *claim) *zoneCheck {
	z := h.zone
	v := zoneCheck{handler: h, plan: c.plan, key: c.key.Digest, cost: h.cost(c.values), problem: c.problem, observing: c.observing, pastBackend: h.isPastBackend(r)}
	asked := c.request()
	asked.Refundable = z.followed()
	asked.Last = asked.Refundable && z.HasBans() && !h.place.MayMeetAnother(r)

	// A request that passes a zone twice is charged its highest cost, once, and holds one slot.
	earlier := s.find(z, v.key)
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
		asked.NoSlot = s.holdsSlot(z, v.key)
	}
	asked.Cost = v.cost - asked.Paid

	switch {
	case c.problem == body.NoRoom:
		v.decision.Outcome = decision.Unavailable
	case c.keyless:
		v.decision.Outcome = decision.Keyless
	default:
		v.decision, v.reserved = z.Limiter.Take(r.Context(), &asked)
	}
	if v.decision.Outcome == decision.Unlimited {
		return nil
	}
	v.retryAfter = h.options.retryAfter(v.decision)

	if earlier == nil || earlier.verdict() != v.verdict() {
		z.Reporter.Decided(v.verdict(), v.decision, &c.key, c.address)
	}
	v.reportBan(&c.client)
	return s.add(v)
}

// pass hands the request to the next handler, and watches the response if the charge,
// the slot or the fields depend on it.
func (h *Handler) pass(s *requestState, v *zoneCheck, who *client, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	defer v.responseEnded()
	if !v.needsWatching() {
		return next.ServeHTTP(w, r)
	}

	watched := &watcher{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, state: s, check: v, request: r}
	if h.zone.Settles() {
		watched.settlement = &settlement{client: *who, mayForgive: who.named && !isSafe(r.Method)}
	}
	if h.zone.CostBody != nil {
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
	v, s := w.check, w.state
	if v.answered {
		return
	}
	v.answered = true
	// That draft has no fields on a redirect, where a quota of 0 could keep the client from following it.
	v.redirected = status/100 == 3 && v.styles()&headers.Draft12 != 0
	s.fields.NoteUpstream(w.Header())
	settled := v.reserved != nil && v.update(w.settle(status))
	if settled {
		v.reportBan(&w.settlement.client)
	}
	if settled || v.redirected {
		s.writeFields(w.Header())
	}
	s.fields.KeepTighter(w.Header())
	if v.reserved.HasSlot() || w.isMetering() {
		w.expectLastByte(status)
	}
}

// responseEnded is the last moment, for a response that is watched. whole is whether the client has been sent all of it.
func (w *watcher) responseEnded(whole bool) {
	if w.isMetering() && w.check.update(w.settleByMeter(whole)) {
		w.check.reportBan(&w.settlement.client)
	}
	w.check.responseEnded()
}

// responseEnded lets a charge stand that is still pending, because nothing watched it
// or after a panic. A slot is held until now.
func (v *zoneCheck) responseEnded() {
	v.answered = true
	v.reserved.End()
}
