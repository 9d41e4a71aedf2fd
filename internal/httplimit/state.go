package httplimit

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

const stateVar = moduleName + ".state"

// requestState is all that the zones know of one request and its response.
type requestState struct {
	// Most requests meet one zone, and then the state is one allocation.
	first  zoneCheck
	fields headers.Fields
}

// stateOf returns the request's state, which the first zone makes.
func stateOf(r *http.Request, accessLogs bool) *requestState {
	vars := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	if s, ok := vars[stateVar].(*requestState); ok {
		return s
	}
	s := new(requestState)
	vars[stateVar] = s
	replacerOf(r).Map(s.placeholder)
	if accessLogs {
		if extra, ok := r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok {
			extra.Add(zap.Inline(s))
		}
	}
	return s
}

func (s *requestState) add(v zoneCheck) *zoneCheck {
	last := &s.first
	if last.handler != nil {
		for last.next != nil {
			last = last.next
		}
		last.next = new(zoneCheck)
		last = last.next
	}
	*last = v
	return last
}

// checks yields them in order, without those that have been replaced.
func (s *requestState) checks(yield func(*zoneCheck) bool) {
	for v := &s.first; v != nil && v.handler != nil; v = v.next {
		if !v.replaced && !yield(v) {
			return
		}
	}
}

func (s *requestState) find(z *Group, key store.Key) *zoneCheck {
	for v := range s.checks {
		if v.handler.zone == z && v.key == key {
			return v
		}
	}
	return nil
}

// holdsSlot looks at replaced checks too, since one whose charge is final keeps its slot.
func (s *requestState) holdsSlot(z *Group, key store.Key) bool {
	for v := &s.first; v != nil; v = v.next {
		if v.reserved.HasSlot() && v.handler.zone == z && v.key == key {
			return true
		}
	}
	return false
}

// refuser returns the check that refused the request, or nil.
func (s *requestState) refuser() *zoneCheck {
	for v := range s.checks {
		if v.verdict() == telemetry.Refused {
			return v
		}
	}
	return nil
}

// refundBefore gives back what earlier zones have charged a request that is being refused.
func (s *requestState) refundBefore(refuser *zoneCheck) {
	for v := range s.checks {
		if v.reserved != nil && !v.isFinalFor(refuser) && v.handler.zone.Count != limiter.CountAttempts {
			v.update(v.reserved.Cancel())
		}
	}
}

// hasUnconfirmed reports whether any charge counts as pending only because a later zone might refuse.
func (s *requestState) hasUnconfirmed() bool {
	for v := range s.checks {
		if v.reserved.Unconfirmed() {
			return true
		}
	}
	return false
}

func (s *requestState) confirmCharges() {
	for v := range s.checks {
		v.reserved.Confirm()
	}
}

func (s *requestState) writeFields(h http.Header) {
	reports := make([]headers.Report, 0, 4)
	for v := range s.checks {
		// Names in a field are unique, so of a zone met under two keys only the last speaks.
		reports = slices.DeleteFunc(reports, func(r headers.Report) bool { return r.Policy.Zone == v.handler.zone.Name })
		if !v.observing {
			reports = append(reports, headers.Report{Styles: v.styles(), Policy: v.policy(), Decision: &v.decision})
		}
	}
	s.fields.Write(h, reports)
}

// String keeps keys out of anything that prints the request's variables.
func (*requestState) String() string { return "" }
