package httplimit

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

const (
	moduleName        = "sliding_ratelimit"
	exchangeVar       = moduleName + ".exchange"
	placeholderPrefix = "http." + moduleName + "."
)

// exchange is all that the zones know of one request and its response.
type exchange struct {
	visits []*visit
	fields headers.Fields

	// Most requests meet one zone, and then the exchange is one allocation.
	first    visit
	oneVisit [1]*visit
}

// exchangeOf returns the request's exchange, which the first zone makes.
func exchangeOf(r *http.Request, vars map[string]any, repl *caddy.Replacer, accessLogs bool) *exchange {
	if x, ok := vars[exchangeVar].(*exchange); ok {
		return x
	}
	x := new(exchange)
	vars[exchangeVar] = x
	repl.Map(x.placeholder)
	if accessLogs {
		if extra, ok := r.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok {
			extra.Add(zap.Inline(x))
		}
	}
	return x
}

func (x *exchange) add() *visit {
	v := &x.first
	if x.visits == nil {
		x.visits = x.oneVisit[:0]
	} else {
		v = new(visit)
	}
	x.visits = append(x.visits, v)
	return v
}

func (x *exchange) find(z *Zone, k key.Key) *visit {
	for _, v := range x.visits {
		if v.gate.zone == z && v.key.Digest == k.Digest {
			return v
		}
	}
	return nil
}

func (x *exchange) remove(v *visit) {
	x.visits = slices.DeleteFunc(x.visits, func(other *visit) bool { return other == v })
}

// refundEarlierZones gives back the charges of a request that is being refused.
// A request that was served, and is refused only in an error route, keeps them.
func (x *exchange) refundEarlierZones() {
	for _, v := range x.visits {
		if v.decision == telemetry.Allowed && !v.served && v.gate.zone.Count != limiter.CountAttempts {
			v.ticket.Settle(0)
		}
	}
}

func (x *exchange) writeFields(h http.Header) {
	reports := make([]headers.Report, 0, 4)
	for i, v := range x.visits {
		// Names in a field are unique, so a zone met under two keys speaks once.
		again := slices.ContainsFunc(x.visits[i+1:], func(later *visit) bool { return later.gate.zone == v.gate.zone })
		if !again && !v.observing {
			reports = append(reports, headers.Report{Styles: v.styles(), Policy: v.plan.policy, Ticket: &v.ticket})
		}
	}
	x.fields.Write(h, reports)
}

// subject returns the visit that placeholders and the access log describe, or nil.
func (x *exchange) subject() (subject *visit) {
	for _, v := range x.visits {
		if subject == nil || v.rank() > subject.rank() || v.rank() == subject.rank() && v.tighterThan(subject) {
			subject = v
		}
	}
	return subject
}

func (v *visit) rank() int {
	switch {
	case v.decision == telemetry.Refused:
		return 3
	case v.decision == telemetry.WouldRefuse:
		return 2
	case !v.observing:
		return 1
	}
	return 0
}

func (v *visit) tighterThan(other *visit) bool {
	if len(v.ticket.Statuses) == 0 || len(other.ticket.Statuses) == 0 {
		return len(v.ticket.Statuses) > 0
	}
	return limiter.Tighter(v.ticket.Statuses[v.ticket.Cause()], other.ticket.Statuses[other.ticket.Cause()])
}

// placeholder works values out only when asked. One that does not apply to the
// request is empty.
func (x *exchange) placeholder(placeholder string) (value any, known bool) {
	name, ours := strings.CutPrefix(placeholder, placeholderPrefix)
	if !ours || !slices.Contains([]string{"zone", "decision", "limit", "remaining", "reset", "retry_after"}, name) {
		return nil, false
	}
	switch v := x.subject(); {
	case v == nil:
	case name == "zone":
		return v.gate.zone.Name, true
	case name == "decision":
		return v.decision.String(), true
	case name == "retry_after" && v.retryAfter > 0:
		return v.retryAfter, true
	case len(v.ticket.Statuses) == 0:
	case name == "limit":
		return v.plan.limits.Windows[v.ticket.Cause()].Limit, true
	case name == "remaining":
		return v.ticket.Statuses[v.ticket.Cause()].Remaining, true
	case name == "reset":
		return headers.Seconds(v.ticket.Statuses[v.ticket.Cause()].Reset), true
	}
	return "", true
}

// MarshalLogObject adds the decision to the access log.
func (x *exchange) MarshalLogObject(entry zapcore.ObjectEncoder) error {
	v := x.subject()
	if v == nil {
		return nil
	}
	return entry.AddObject(moduleName, zap.DictObject(zap.String("zone", v.gate.zone.Name), zap.Stringer("decision", v.decision)))
}

// String keeps keys out of anything that prints the request's variables.
func (*exchange) String() string { return "" }
