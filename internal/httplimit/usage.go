package httplimit

import (
	"net/http"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
)

// ServeUsage answers a client with its own standing in the groups' zones, and charges nothing.
func ServeUsage(w http.ResponseWriter, r *http.Request, groups []*Group) error {
	var usage reply.Usage
	for _, g := range groups {
		if failure := g.addUsage(&usage, w, r); failure != nil {
			why := reply.Refusal{Reason: failure, Status: failure.Status()}
			if failure == reply.Unavailable {
				why.RetryAfter = 1
			}
			why.SetFields(w.Header())
			return why.Write(w, r, reply.JSON)
		}
	}
	return usage.Write(w)
}

// addUsage does not fall back on this node's count, which a customer would take for the whole.
func (g *Group) addUsage(usage *reply.Usage, w http.ResponseWriter, r *http.Request) (failure *reply.Reason) {
	if len(g.needs.fields) > 0 {
		defer releaseBody(r)
	}
	var who client
	switch {
	case !g.identify(&who, w, r, replacerOf(r), &g.needs):
		usage.Add(g.Name, decision.Decision{Outcome: decision.Unlimited}, false)
		return nil
	case who.problem != 0:
		return reply.ReasonFor(who.problem)
	case who.keyless:
		return reply.Keyless
	}
	d, err := g.Limiter.Usage(who.request())
	if err != nil {
		return reply.Unavailable
	}
	usage.Add(g.Name, d, d.Banned() && !who.observing)
	return nil
}
