package httplimit

import (
	"net/http"
	"net/netip"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// This file is what operators are told of a request.

func (g *Group) reportArrival(s *requestState, r *http.Request) {
	if live.IsWatched() {
		original, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
		s.sampled = &live.Request{Zone: g.Name, Client: key.ClientAddress(r), Path: original.URL.Path, Agent: r.UserAgent(), Again: s.sampled != nil}
		live.Arrived(s.sampled)
	}
}

func (g *Group) reportDecision(s *requestState, r *http.Request, c *zoneCheck, k *key.Key) {
	if c.decision.Source == decision.FromOverride {
		// It is the range that is refused, and not a key that others use too.
		if around := g.Limiter.Overrides.OfRangeAround(key.ClientAddress(r)); around.Ban != nil {
			k = new(key.OfRange(around.Address))
		}
	}
	g.Reporter.Decided(c.verdict, &c.decision, k, func() netip.Addr { return key.ClientAddress(r) })
	g.Limiter.NoteUsage(c.key, k.Address(), &c.decision)
	if g.ByVisitors {
		g.Reporter.VisitorDecided(s.visitor.Class, c.verdict)
	}
	if s.sampled != nil {
		live.Decided(s.sampled, k, c.verdict == telemetry.Refused)
	}
}
