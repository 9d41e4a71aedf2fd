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
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/meter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// This file is the way of a request through one zone, from top to bottom: who is
// asking, the decision, a refusal or a pass, and then the two moments of the response.

// ServeHTTP decides the request, and then refuses it or passes it on.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if isSubrequest(r) {
		return next.ServeHTTP(w, r)
	}
	h.zone.NotePeer(r)
	repl := replacerOf(r)
	s := stateOf(r, repl, h.place.AccessLogs)
	h.zone.noteVisitor(s, r)
	h.zone.reportArrival(s, r)

	var who client
	if len(h.needs.fields) > 0 {
		defer releaseBody(r)
		who.bodyIsGone = isInErrorRoute(r) || h.isPastBackend(r)
	}
	c := h.decidePlainly(s, r, repl)
	counted := c == nil && h.zone.identify(&who, w, r, repl, &h.needs)
	if who.lacksKey {
		h.zone.NoteMissingKey(!counted)
	}
	if counted {
		if h.zone.MaxWait > 0 && len(h.needs.fields) == 0 {
			var ahead *body.Ahead
			who.onWait = func() { ahead = body.ReadAhead(r, h.options.MaxBody) }
			defer func() { ahead.Release(w) }()
		}
		c = h.decide(s, r, &who)
	}
	if c != nil && c.verdict == telemetry.Refused {
		s.refundBefore(c)
		s.writeFields(w.Header())
		s.writeOpenAIFields(w.Header())
		return h.refuse(s, w, r, c, who.values)
	}

	if s.hasUnconfirmed() && !h.place.MayMeetAnother(r) {
		s.confirmCharges()
	}
	if c == nil {
		return next.ServeHTTP(w, r)
	}
	defer c.responseEnded()
	if c.styles() != 0 {
		s.writeFields(w.Header())
	}
	if !c.needsWatching() && !h.zone.lacksCookie(s, r) {
		return next.ServeHTTP(w, r)
	}
	return h.watch(s, c, &who, w, r, next)
}

// client is whom a request counts against, and under which rates.
type client struct {
	address  netip.Addr
	key      key.Key
	named    bool // the key is the request's own, and does not stand in for a missing one
	keyless  bool // so it is refused
	lacksKey bool

	plan      *zone.Plan // the zone's own if it is unlimited
	unlimited bool
	observing bool

	values     key.Values
	problem    body.Problem
	bodyIsGone bool // a backend may be reading it
	flow       *limiter.Flow
	onWait     func() // nil unless something is to be done before it waits in a queue
}

// identify reads the request. It returns false for one that passes uncounted.
func (g *Group) identify(who *client, w http.ResponseWriter, r *http.Request, repl *caddy.Replacer, needs *bodyNeeds) (counted bool) {
	who.address = key.ClientAddress(r)
	if len(g.Exempt) > 0 && g.Exempts(who.address) && !isEarlyData(r) {
		return false
	}
	from := key.Request{HTTP: r, ClientIP: who.address, Values: repl}
	who.observing = g.Observes(repl)
	if len(needs.fields) > 0 {
		from.Values, who.problem = needs.read(w, r, who.observing, who.bodyIsGone)
	}
	who.values = from.Values
	if who.problem != 0 {
		who.plan, who.keyless = g.OwnPlan(), true
		return true
	}
	who.plan = g.PlanFor(who.values)
	if who.plan == nil {
		who.plan, who.unlimited = g.OwnPlan(), true
	}
	var found key.Outcome
	who.key, found = g.Key.Of(&from)
	who.named, who.keyless = found == key.Counted, found == key.Rejected || found == key.Ambiguous
	who.lacksKey = !who.named && found != key.Ambiguous
	if found == key.Skipped || found == key.Rejected && who.unlimited {
		who.unlimited, who.keyless = true, false
		g.Limiter.Overrides.CheckSoon()
		return g.Limiter.Overrides.OfRangeAround(who.address).Ban != nil
	}
	return true
}

// isSubrequest reports whether Caddy has made the request itself, as for httpInclude. A client could
// forge the header and the address of such a request, but not its lack of a request line.
func isSubrequest(r *http.Request) bool {
	original, known := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	return known && original.RequestURI == ""
}

// isEarlyData reports whether the handshake is unfinished, so that the address can be spoofed.
func isEarlyData(r *http.Request) bool { return r.TLS != nil && !r.TLS.HandshakeComplete }

func (who *client) request() *limiter.Request {
	return &limiter.Request{Key: who.key.Digest, Address: who.key.Address(), Client: who.address, Limits: who.plan.Limits, Unlimited: who.unlimited, Observing: who.observing, OnWait: who.onWait}
}

// decide asks the limiter, and reports its answer. It returns nil for a request that is
// unlimited, or has passed this zone already and owes it no more.
func (h *Handler) decide(s *requestState, r *http.Request, who *client) *zoneCheck {
	z, earlier, c := h.zone, s.find(h.zone, who.key.Digest), s.spare()
	c.plan, c.key, c.cost = who.plan, who.key.Digest, h.cost(r, who.values)
	c.noteKey(h, &who.key)
	c.problem, c.observing, c.pastBackend = who.problem, who.observing, h.isPastBackend(r)
	asked := who.request()
	if z.Fair != nil && !who.keyless {
		var clear bool
		asked.Flow, clear = z.flowOf(s, r, who.values)
		who.flow, who.keyless = asked.Flow, !clear
	}
	asked.Refundable = z.isFollowed()
	asked.Last = asked.Refundable && z.HasBans() && !h.place.MayMeetAnother(r)

	// A request that passes a zone twice is charged its highest cost, once, and holds one slot.
	switch {
	case earlier == nil:
	case who.unlimited:
		return nil
	case earlier.verdict == telemetry.Refused:
		return earlier
	case earlier.covers(c):
		return nil
	default:
		c.cost = max(c.cost, earlier.cost)
		asked.Paid = earlier.makeWayFor(c)
		asked.NoSlot = s.holdsSlot(z, c.key)
	}
	asked.Cost = c.cost - asked.Paid

	switch {
	case who.problem == body.NoRoom:
		c.decision = decision.Decision{Outcome: decision.Unavailable}
	case who.keyless:
		c.decision = decision.Decision{Outcome: decision.Keyless}
	default:
		c.decision, c.reserved = z.take(r, asked)
	}
	if c.decision.Outcome == decision.Unlimited {
		*c = zoneCheck{} // the next zone may get the same spare
		return nil
	}
	if !c.decision.Passes() {
		c.markRefused(&h.options)
	}
	s.add(c, h)

	if earlier == nil || earlier.verdict != c.verdict {
		z.reportDecision(s, r, c, &who.key)
	}
	if c.decision.BanBegan {
		z.Reporter.Banned(c.observing, &c.decision, &who.key, key.ClientAddress(r))
	}
	return c
}

// watch hands the request to the next handler, and follows its response.
func (h *Handler) watch(s *requestState, c *zoneCheck, who *client, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	watched := &watcher{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, state: s, check: c, request: r}
	if h.zone.Settles() {
		watched.settlement = &settlement{key: who.key, address: key.ClientAddress(r), mayForgive: who.named && !isSafe(r.Method)}
	}
	if c.reserved.HasSlot() && !c.observing && body.MayStall(r) {
		watched.upload = uploads.Watch(body.Slots{Zone: h.zone.Name, Key: c.key}, clientOf(r, who.flow), r, interrupter(w))
		defer watched.upload.Release()
		defer c.responseEnded() // first, so that whoever has cut it off finds the slot free
	}
	if fields := h.zone.CostBody; fields != nil && !fields.IsRead(r) {
		if watched.settlement.isMetered = true; fields.IsLLM() {
			watched.settlement.prompt, watched.settlement.isFree = meter.WatchPrompt(r), fields.IsFree(r)
			defer watched.settlement.prompt.End()
		}
		defer askUncompressed(r)()
		defer watched.responseEnded(false) // after a panic, which is how a proxy gives up on a response
	}
	err := next.ServeHTTP(watched, r)
	if watched.upload.WasCutOff() && !c.answered {
		err = caddyhttp.Error(http.StatusRequestTimeout, errStalled)
	}
	watched.returned, watched.failure = true, err
	watched.headersLeaving(statusOf(err))
	watched.responseEnded(err == nil)
	return err
}

// headersLeaving is the first moment of a response: its final status is known, and
// its headers can still be changed. Only the first call counts.
func (w *watcher) headersLeaving(status int) {
	c, s := w.check, w.state
	if c.answered {
		return
	}
	c.answered = true
	w.upload.End()
	// Draft 12 has no fields on a redirect, where a quota of 0 could keep the client from following it.
	c.redirected = status/100 == 3 && c.styles()&headers.Draft12 != 0
	s.fields.NoteUpstream(w.Header())
	settled := c.reserved != nil && w.settled(w.settle(status))
	if settled || c.redirected {
		s.writeFields(w.Header())
	}
	s.fields.KeepTighter(w.Header())
	s.writeOpenAIFields(w.Header())
	// A cache would show one client's quota to all.
	if c.styles() != 0 && c.handler.place.Says(routeinfo.IsShared, w.request, status, w.Header()) && s.refuser() == nil {
		s.fields.Write(w.Header(), nil)
		s.cacheable = true
	}
	if c.handler.zone.ByVisitors {
		c.handler.offerCookie(s, w.request, status, w.Header())
	}
	if c.reserved.HasSlot() || w.isMetering() {
		w.expectLastByte(status)
	}
}

// responseEnded is the last moment, for a response that is watched. whole is whether the client has been sent all of it.
func (w *watcher) responseEnded(whole bool) {
	if w.isMetering() {
		w.settled(w.settleByMeter(whole))
	}
	w.check.responseEnded()
}

// responseEnded lets a charge stand that is still pending, because nothing watched it
// or after a panic. A slot is held until now.
func (c *zoneCheck) responseEnded() {
	c.answered = true
	c.reserved.End()
}
