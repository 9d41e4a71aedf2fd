package httplimit

import (
	"context"
	"errors"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

// This file is how a response decides its request's charge.

// settlement is what is kept of a request until its response settles the charge.
type settlement struct {
	// Settling may begin a ban, which is logged.
	key     key.Key
	address netip.Addr

	mayForgive bool

	metering
}

// isListed reports whether a status is in the list of count status or reset_on. statusClientGone never is.
func isListed(statuses []int, status int) bool {
	return status != statusClientGone && slices.ContainsFunc(statuses, func(listed int) bool { return caddyhttp.StatusCodeMatches(status, listed) })
}

// isSafe tells the methods that can succeed with no password, so that reset_on ignores them.
func isSafe(method string) bool {
	method = strings.ToUpper(method) // as many backends do
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions
}

// settled takes the decision that settling gave, and reports whether there is one.
func (w *watcher) settled(d decision.Decision, known bool) bool {
	c := w.check
	if c.update(d, known); known && d.BanBegan {
		c.handler.zone.Reporter.Banned(c.observing, &c.decision, &w.settlement.key, w.settlement.address)
	}
	if known && w.settlement != nil {
		c.handler.zone.Limiter.NoteUsage(c.key, w.settlement.key.Address(), &d)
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
	case counts && refuser == nil && w.settlement.isMetered:
		if w.startMeter(status) {
			return decision.Decision{}, false
		}
		return w.settleUnread(status)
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
