package httplimit

import (
	"errors"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/meter"
)

// This file is what a request costs under cost_body.

// metering is the state of reading one request's cost from its response.
type metering struct {
	isMetered bool
	isFree    bool          // it is expected to generate nothing
	prompt    *meter.Prompt // nil unless the request goes to an LLM

	// These are set while the cost is being read from the response's body.
	meter       *meter.Meter
	status      int
	writeFailed bool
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

// startMeter reports whether there is a body from an upstream to read the cost from.
func (w *watcher) startMeter(status int) bool {
	z := w.check.handler.zone
	if w.returned || status == statusClientGone || status == http.StatusSwitchingProtocols {
		return false
	}
	if encoding := w.Header().Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		z.warnCompressed()
		return false
	}
	w.settlement.meter, w.settlement.status = z.CostBody.NewMeter(), status
	return true
}

// settleUnread is for a request that has no reply to read.
func (w *watcher) settleUnread(status int) (decision.Decision, bool) {
	s, reserved := w.settlement, w.check.reserved
	cost := reserved.Cost
	prompt, passed := s.prompt.End()
	_, dialFailed := errors.AsType[reverseproxy.DialError](w.failure)
	switch {
	case s.prompt == nil || s.isFree || status == http.StatusSwitchingProtocols:
	case status != statusClientGone && status >= http.StatusBadRequest && (dialFailed || !passed || !w.returned):
		cost = 0 // no upstream has got it, or one has refused it
	default:
		cost = max(cost, prompt)
		w.check.handler.zone.Reporter.Metered(true)
	}
	if w.check.handler.zone.Count == limiter.CountStatus {
		return reserved.SettleMatch(cost)
	}
	return reserved.Settle(cost)
}

func (w *watcher) settleByMeter(whole bool) (decision.Decision, bool) {
	s, z, reserved := w.settlement, w.check.handler.zone, w.check.reserved
	found := s.meter.Close()
	s.meter, whole = nil, whole && !s.writeFailed

	cost := found.Usage
	if found.Reported || s.status < http.StatusBadRequest && (!s.isFree || found.Events > 1) {
		isFinal := found.Final || found.Reported && whole && (found.Uncovered == 0 || !z.CostBody.IsLLM())
		prompt, _ := s.prompt.End()
		if !found.LacksPrompt || s.status >= http.StatusMultipleChoices {
			prompt = 0
		}
		// An event stands for about one token, so leaving before the usage comes saves little.
		if cost += prompt; !isFinal {
			cost = max(cost+found.Uncovered, reserved.Cost)
		}
		if !found.Reported && whole && !z.CostBody.IsLLM() {
			z.warnUnreported()
		}
		z.Reporter.Metered(!isFinal || prompt > 0)
	}
	return reserved.EndAt(min(cost, algorithms.MaxUsage), z.Count == limiter.CountStatus)
}
