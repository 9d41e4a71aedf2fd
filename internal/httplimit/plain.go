package httplimit

import (
	"net/http"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

// This file is the fast path of a plain handler, which most are: a key and fixed rates, counted
// in memory, with no zone after it. It gives what identify and decide would.

// isPlain may be asked once all routes have been provisioned.
func (h *Handler) isPlain() bool {
	h.judged.Do(func() {
		h.plain = h.zone.IsPlain() && !h.zone.isFollowed() && len(h.needs.fields) == 0 && h.costOf == nil && h.place.Responder() == ""
	})
	return h.plain
}

// decidePlainly returns nil, and has charged nothing, for a request that is not plain after all.
func (h *Handler) decidePlainly(s *requestState, r *http.Request, repl *caddy.Replacer) *zoneCheck {
	z, c := h.zone, &s.first
	if !h.isPlain() || c.handler != nil {
		return nil
	}
	k, found := z.Key.Of(&key.Request{HTTP: r, Values: repl})
	if found != key.Counted || z.Limiter.Overrides.HasRanges() && z.Limiter.Overrides.OfRangeAround(key.ClientAddress(r)).Ban != nil {
		return nil
	}
	if status, usual := z.Limiter.TakeFast(k.Digest, z.Limits(), h.options.Cost); usual {
		c.decision = decision.OfWindow(z.Limits(), status)
	} else {
		c.decision, c.reserved = z.Limiter.Take(r.Context(), &limiter.Request{Key: k.Digest, Limits: z.Limits(), Cost: h.options.Cost})
	}
	if c.decision.Outcome == decision.Unlimited {
		return nil
	}
	c.handler, c.plan, c.key, c.cost = h, z.OwnPlan(), k.Digest, h.options.Cost
	c.noteKey(h, &k)
	if !c.decision.Passes() {
		c.markRefused(&h.options)
	}
	z.reportDecision(s, r, c, &k)
	return c
}
