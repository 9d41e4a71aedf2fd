package httplimit

import (
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
)

const placeholderPrefix = "http." + moduleName + "."

// subject returns the check that placeholders and the access log describe, or nil.
func (s *requestState) subject() (subject *zoneCheck) {
	for v := range s.checks {
		if subject == nil || v.rank() > subject.rank() || v.rank() == subject.rank() && v.tighterThan(subject) {
			subject = v
		}
	}
	return subject
}

// placeholder works values out only when asked. One that does not apply to the
// request is empty.
func (s *requestState) placeholder(placeholder string) (value any, known bool) {
	name, ours := strings.CutPrefix(placeholder, placeholderPrefix)
	if !ours || !slices.Contains([]string{"zone", "decision", "limit", "remaining", "reset", "retry_after"}, name) {
		return nil, false
	}
	switch v := s.subject(); {
	case v == nil:
	case name == "zone":
		return v.handler.zone.Name, true
	case name == "decision":
		return v.verdict().String(), true
	case name == "retry_after" && v.retryAfter > 0:
		return int64(v.retryAfter), true
	case v.decision.Rates() == 0:
	case name == "limit":
		return v.decision.Cause().Limit, true
	case name == "remaining":
		return v.decision.Tightest().Remaining, true
	case name == "reset":
		return headers.Seconds(v.decision.Tightest().Reset), true
	}
	return "", true
}

// MarshalLogObject adds the decision to the access log.
func (s *requestState) MarshalLogObject(entry zapcore.ObjectEncoder) error {
	v := s.subject()
	if v == nil {
		return nil
	}
	waited := zap.Skip()
	if total := s.waited(); total > 0 {
		waited = zap.Duration("waited", total)
	}
	return entry.AddObject(moduleName, zap.DictObject(zap.String("zone", v.handler.zone.Name), zap.Stringer("decision", v.verdict()), waited))
}

// waited returns the time that the request has spent in the queues of all zones.
func (s *requestState) waited() (total time.Duration) {
	for v := &s.first; v != nil; v = v.next {
		total += time.Duration(v.decision.Waited) * time.Millisecond
	}
	return total
}
