package httplimit

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
)

func (h *Handler) refuse(s *requestState, w http.ResponseWriter, r *http.Request, c *zoneCheck, from key.Values) error {
	reason := c.reason()
	why := reply.Refusal{Reason: reason, Status: cmp.Or(reason.Status(), h.options.Status), RetryAfter: c.retryAfter}
	if read, ok := from.(*withFields); ok && read.lacking != nil {
		why.Reason = why.Naming(read.lacking)
	}
	if d := &c.decision; h.zone.ByVisitors && reason == reply.OverLimit && !d.Banned() && d.Wait() <= max(h.zone.MaxWait, decision.BusyWait) {
		if s.reloads(r) {
			why.Reload = ownURL(r)
		}
		h.offerCookie(s, r, why.Status, w.Header())
	}
	why.SetFields(w.Header())

	switch format := h.options.Response; {
	// An error raised inside an error route would reach no route.
	case format == reply.Error || format == reply.Auto && !isInErrorRoute(r) && h.place.HandlesError(r, why.Status):
		return caddyhttp.HandlerError{StatusCode: why.Status, Err: errors.New(why.Message())}
	case format == reply.Problem:
		why.Violated = c.violatedPolicies()
	case format == reply.OpenAI && reason == reply.OverLimit && c.retryAfter > 0:
		why.Wait = c.decision.Wait()
		if d := &c.decision; !d.Banned() && d.Outcome == decision.Refused && calendar.IsSize(d.Cause().Size) {
			why.QuotaReturns = time.UnixMilli(clock.Node()() + clock.Offset() + why.Wait).Round(time.Minute)
		}
	}
	for _, name := range h.place.DeferredCaching() {
		// The site's value will replace the field in its usual spelling. Caches join both lines, and no-store wins.
		w.Header()[name] = []string{"no-store"}
	}
	return why.Write(w, r, h.options.Response)
}

func (c *zoneCheck) reason() *reply.Reason {
	switch {
	case c.problem != 0:
		return reply.ReasonFor(c.problem)
	case c.decision.Outcome == decision.Keyless:
		return reply.Keyless
	case c.decision.Outcome == decision.Unavailable:
		return reply.Unavailable
	}
	return reply.OverLimit
}

func (c *zoneCheck) violatedPolicies() (names []string) {
	for i := range c.decision.Rates() {
		if c.decision.Status(i).Wait > 0 {
			names = append(names, c.policy().Names[i])
		}
	}
	return names
}

// retryAfter returns the seconds to tell a refused client, or 0 if it is no use to retry.
func (o *Options) retryAfter(d *decision.Decision) int32 {
	var wait int64
	switch {
	case d.Outcome == decision.Keyless || d.Wait() == algorithms.Never:
		return 0
	case d.Outcome == decision.Unavailable:
		wait = time.Second.Milliseconds()
	default:
		wait = d.Wait()
	}
	if o.Jitter > 0 {
		wait += int64(rand.Float64() * o.Jitter * float64(wait))
	}
	return int32(max(1, headers.Seconds(wait)))
}
