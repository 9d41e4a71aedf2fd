package httplimit

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

const stateVar = moduleName + ".state"

// requestState is all that the zones know of one request and its response.
type requestState struct {
	// Most requests meet one zone, and then the state is one allocation.
	first   zoneCheck
	fields  headers.Fields
	visitor visitorState
	sampled *live.Request // nil unless an operator watches

	cacheable bool // a shared cache may keep the response, so it carries no fields
}

// stateOf returns the request's state, which the first zone makes.
func stateOf(r *http.Request, repl *caddy.Replacer, accessLogs bool) *requestState {
	vars := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	if s, ok := vars[stateVar].(*requestState); ok {
		return s
	}
	s := new(requestState)
	vars[stateVar] = s
	repl.Map(s.placeholder)
	if accessLogs {
		if extra, ok := r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok {
			extra.Add(zap.Inline(s))
		}
	}
	return s
}

// spare returns an empty check, which counts for nothing until it is added.
func (s *requestState) spare() *zoneCheck {
	if s.first.handler == nil {
		return &s.first
	}
	return new(zoneCheck)
}

func (s *requestState) add(c *zoneCheck, by *Handler) {
	c.handler = by
	if c == &s.first {
		return
	}
	last := &s.first
	for last.next != nil {
		last = last.next
	}
	last.next = c
}

// checks yields the request's checks in order, without those that have been replaced.
func (s *requestState) checks(yield func(*zoneCheck) bool) {
	for c := &s.first; c != nil && c.handler != nil; c = c.next {
		if !c.replaced && !yield(c) {
			return
		}
	}
}

func (s *requestState) find(z *Group, key store.Key) *zoneCheck {
	for c := range s.checks {
		if c.handler.zone == z && c.key == key {
			return c
		}
	}
	return nil
}

// holdsSlot looks at replaced checks too, since one whose charge is final keeps its slot.
func (s *requestState) holdsSlot(z *Group, key store.Key) bool {
	for c := &s.first; c != nil; c = c.next {
		if c.reserved.HasSlot() && c.handler.zone == z && c.key == key {
			return true
		}
	}
	return false
}

// refuser returns the check that refused the request, or nil.
func (s *requestState) refuser() *zoneCheck {
	for c := range s.checks {
		if c.verdict == telemetry.Refused {
			return c
		}
	}
	return nil
}

// refundBefore gives back what earlier zones have charged a request that is being refused.
func (s *requestState) refundBefore(refuser *zoneCheck) {
	for c := range s.checks {
		if c.reserved != nil && !c.isFinalFor(refuser) && c.handler.zone.Count != limiter.CountAttempts {
			c.update(c.reserved.Cancel())
		}
	}
}

// hasUnconfirmed reports whether any charge counts as pending only because a later zone might refuse.
func (s *requestState) hasUnconfirmed() bool {
	for c := range s.checks {
		if c.reserved.Unconfirmed() {
			return true
		}
	}
	return false
}

func (s *requestState) confirmCharges() {
	for c := range s.checks {
		c.reserved.Confirm()
	}
}

func (s *requestState) writeFields(h http.Header) {
	if s.cacheable && s.refuser() == nil {
		return
	}
	if c := &s.first; c.next == nil && s.fields.WriteUsual(h, c.report()) {
		return
	}
	reports := make([]headers.Report, 0, 4)
	for c := range s.checks {
		// Names in a field are unique, so of a zone met under two keys only the last speaks.
		reports = slices.DeleteFunc(reports, func(r headers.Report) bool { return r.Policy.Zone == c.handler.zone.Name })
		if !c.observing {
			reports = append(reports, c.report())
		}
	}
	s.fields.Write(h, reports)
}

// writeOpenAIFields has the zones with response openai describe the client's quota, in the place of the upstream's account.
func (s *requestState) writeOpenAIFields(h http.Header) {
	var fields headers.OpenAI
	speaks := false
	for c := range s.checks {
		if speaks = speaks || c.speaksOpenAI(); c.speaksOpenAI() && c.styles() != 0 {
			fields.Add(&c.decision, c.handler.zone.LateCosts)
		}
	}
	if speaks {
		fields.Write(h)
	}
}

// String keeps keys out of anything that prints the request's variables.
func (*requestState) String() string { return "" }
