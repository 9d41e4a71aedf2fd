package httplimit

import (
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

const placeholderPrefix = "http." + moduleName + "."

// subject returns the check that placeholders and the access log describe, or nil.
func (s *requestState) subject() (subject *zoneCheck) {
	for c := range s.checks {
		if subject == nil || c.rank() > subject.rank() || c.rank() == subject.rank() && c.tighterThan(subject) {
			subject = c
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
	switch c := s.subject(); {
	case c == nil:
	case name == "zone":
		return c.handler.zone.Name, true
	case name == "decision":
		return c.verdict.String(), true
	case name == "retry_after" && c.retryAfter > 0:
		return int64(c.retryAfter), true
	case c.decision.Rates() == 0:
	case name == "limit":
		return c.decision.Cause().Limit, true
	case name == "remaining":
		return c.decision.Tightest().Remaining, true
	case name == "reset":
		return headers.Seconds(c.decision.Tightest().Reset), true
	}
	return "", true
}

// MarshalLogObject adds the decision to the access log.
func (s *requestState) MarshalLogObject(entry zapcore.ObjectEncoder) error {
	c := s.subject()
	if c == nil {
		return nil
	}
	// What a reply has cost is what an operator bills by.
	for other := range s.checks {
		if c.verdict == telemetry.Allowed && !c.handler.zone.LateCosts && other.handler.zone.LateCosts {
			c = other
		}
	}
	fields := []zap.Field{zap.String("zone", c.handler.zone.Name), zap.Stringer("decision", c.verdict)}
	if c.decision.Outcome != decision.Keyless && c.problem == 0 {
		fields = append(fields, zap.String("key", c.keyText))
	}
	if cost := c.settledCost(); cost != 1 && c.decision.Passes() {
		fields = append(fields, zap.Int64("cost", cost))
	}
	if total := s.waited(); total > 0 {
		fields = append(fields, zap.Duration("waited", total))
	}
	return entry.AddObject(moduleName, zap.DictObject(fields...))
}

// waited returns the time that the request has spent in the queues of all zones.
func (s *requestState) waited() (total time.Duration) {
	for c := &s.first; c != nil; c = c.next {
		total += time.Duration(c.decision.Waited) * time.Millisecond
	}
	return total
}
