package httplimit

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/meter"
)

// This file is how a response decides its request's charge.

// settlement is what a zone that settles keeps for that.
type settlement struct {
	// Settling may begin a ban, which is logged.
	key     key.Key
	address netip.Addr

	mayForgive bool

	// These are set while the cost is being read from the response's body.
	meter       *meter.Meter
	isError     bool
	writeFailed bool
}

// isListed reports whether count status or reset_on has a status. The client's leaving is none.
func isListed(statuses []int, status int) bool {
	return status != statusClientGone && slices.ContainsFunc(statuses, func(listed int) bool { return caddyhttp.StatusCodeMatches(status, listed) })
}

// isSafe tells the methods that can succeed with no password, so that reset_on ignores them.
func isSafe(method string) bool {
	method = strings.ToUpper(method) // as many backends do
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions
}

// askUncompressed sets identity, since Caddy's proxy would ask for gzip if the header were missing.
func askUncompressed(r *http.Request) (restore func()) {
	const name = "Accept-Encoding"
	accepted, had := r.Header[name]
	r.Header.Set(name, "identity")
	return func() {
		r.Header[name] = accepted
		if !had {
			delete(r.Header, name)
		}
	}
}

func (w *watcher) isMetering() bool { return w.settlement != nil && w.settlement.meter != nil }

// settled takes the decision that settling gave, and reports whether there is one.
func (w *watcher) settled(d decision.Decision, known bool) bool {
	c := w.check
	if c.update(d, known); known && d.BanBegan {
		c.handler.zone.Reporter.Banned(c.observing, &c.decision, &w.settlement.key, w.settlement.address)
	}
	return known
}

// settle closes the charge by what the response's head says, or has its body read for that.
func (w *watcher) settle(status int) (decision.Decision, bool) {
	c := w.check
	z, reserved := c.handler.zone, c.reserved
	if !z.Settles() {
		reserved.Close() // no zone can refuse the request any more
		return decision.Decision{}, false
	}

	stated, refuser := w.Header().Get(z.CostHeader), w.state.refuser()
	if refuser != nil && refuser.pastBackend && !c.pastBackend {
		// The backend has done its work, so it is its answer that counts, and not the refusal.
		status, stated = refuser.handler.backendAnswer(w.request, z.CostHeader)
	}
	cost, byStatus := z.ReadCost("cost_header", stated, reserved.Cost), z.Count == limiter.CountStatus

	switch counts := !byStatus || isListed(z.Statuses, status); {
	case counts && refuser == nil && w.startMeter(status):
		return decision.Decision{}, false
	case !byStatus:
		return reserved.Settle(cost)
	case counts:
		return reserved.SettleMatch(cost)
	case !z.NoReserve && (status == statusClientGone || errors.Is(w.request.Context().Err(), context.Canceled)):
		// The status may be the hang-up's doing, and hanging up must dodge no count.
		return reserved.Settle(cost)
	case w.settlement.mayForgive && isListed(z.ResetOn, status):
		return reserved.Forgive()
	}
	return reserved.Settle(0)
}

// startMeter reports whether there is a body from an upstream to read the cost from.
func (w *watcher) startMeter(status int) bool {
	z := w.check.handler.zone
	if z.CostBody == nil || w.returned || status == statusClientGone || status == http.StatusSwitchingProtocols {
		return false
	}
	if encoding := w.Header().Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		z.warnCompressed()
		return false
	}
	w.settlement.meter, w.settlement.isError = z.CostBody.NewMeter(), status >= http.StatusBadRequest
	return true
}

func (w *watcher) settleByMeter(whole bool) (decision.Decision, bool) {
	s, reserved := w.settlement, w.check.reserved
	found := s.meter.Close()
	s.meter = nil

	cost := found.Usage
	switch {
	case found.Reported && (whole && !s.writeFailed || found.Finished):
	case !found.Reported && s.isError:
	default:
		if !found.Reported && whole && !s.writeFailed {
			w.check.handler.zone.warnUnreported()
		}
		// An event stands for about one token, so leaving before the usage comes saves little.
		cost = max(reserved.Cost, min(found.Usage+found.Events, algorithms.MaxUsage))
	}
	return reserved.EndAt(cost, w.check.handler.zone.Count == limiter.CountStatus)
}
