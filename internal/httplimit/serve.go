package httplimit

import (
	"errors"
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// visit is one request's passage through one zone.
type visit struct {
	ticket limiter.Ticket
	key    key.Key
	client netip.Addr
	gate   *Gate
	plan   *plan

	retryAfter int64 // seconds, as sent; 0 for none
	decision   telemetry.Decision
	observing  bool
	keyless    bool // rejected for a missing key, so the ticket is blank
	served     bool // the handlers behind the zone have answered
}

// ServeHTTP decides the request, and then refuses it or passes it on.
func (g *Gate) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	z := g.zone
	repl := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	vars := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	x := exchangeOf(r, vars, repl, g.place.AccessLogs)

	client := key.ParseAddress(caddy.ToString(vars[caddyhttp.ClientIPVarKey]))
	plan := z.planFor(repl)
	if plan == nil || z.exempts(r, client) {
		return next.ServeHTTP(w, r)
	}
	k, outcome := z.Key.Of(&key.Request{HTTP: r, ClientIP: client, Values: repl})
	if outcome == key.Skipped {
		return next.ServeHTTP(w, r)
	}
	cost, observing := g.cost(repl), z.observes(repl)

	// A request that passes a zone twice is charged its highest cost, once.
	earlier := x.find(z, k)
	if earlier != nil {
		if earlier.decision == telemetry.Refused {
			return g.refuse(w, r, earlier)
		}
		if earlier.served || cost <= earlier.ticket.Cost() && plan == earlier.plan && observing == earlier.observing {
			return next.ServeHTTP(w, r)
		}
		cost = max(cost, earlier.ticket.Cost())
		earlier.ticket.Settle(0)
		x.remove(earlier)
	}

	v := x.add()
	v.key, v.client, v.gate, v.plan, v.observing, v.keyless = k, client, g, plan, observing, outcome == key.Rejected
	v.decide(r, cost)
	if earlier == nil || earlier.decision != v.decision {
		z.Reporter.Decided(v.decision, &v.ticket, &v.key, client)
	}
	v.reportBan()

	if v.decision == telemetry.Refused {
		x.refundEarlierZones()
		x.writeFields(w.Header())
		return g.refuse(w, r, v)
	}
	if v.styles() != 0 {
		x.writeFields(w.Header())
	}
	if z.settles() || v.styles()&^headers.Draft10 != 0 {
		return serveWatched(x, v, w, r, next)
	}
	err := next.ServeHTTP(w, r)
	v.served = true
	return err
}

func (v *visit) decide(r *http.Request, cost int64) {
	if !v.keyless {
		request := limiter.Request{Key: v.key.Digest, Limits: v.plan.limits, Cost: cost, Observing: v.observing}
		v.gate.zone.Limiter.Take(r.Context(), request, &v.ticket)
		if v.ticket.Verdict == limiter.Allowed || v.ticket.Verdict == limiter.Unchecked {
			return
		}
		v.retryAfter = v.gate.options.retryAfter(&v.ticket)
	}
	v.decision = telemetry.Refused
	if v.observing {
		v.decision = telemetry.WouldRefuse
	}
}

func (v *visit) reportBan() {
	if v.ticket.BanBegan {
		v.gate.zone.Reporter.Banned(v.observing, &v.ticket, &v.key, v.client)
	}
}

// styles returns the headers that the visit sends.
func (v *visit) styles() headers.Styles {
	if v.observing || len(v.ticket.Statuses) == 0 {
		return 0
	}
	return v.gate.options.Styles
}

func (g *Gate) cost(repl *caddy.Replacer) int64 {
	if g.costOf == nil {
		return g.options.Cost
	}
	return parseCost(g.costOf.value(repl), 1)
}

// parseCost saturates, so that a huge number is a huge cost and not a garbled one.
func parseCost(text string, fallback int64) int64 {
	cost, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	if err != nil && !errors.Is(err, strconv.ErrRange) {
		return fallback
	}
	return int64(min(cost, algorithms.MaxUsage))
}
