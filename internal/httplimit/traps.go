package httplimit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

// This file words the mistakes that lie in where a zone stands among Caddy's routes.

// WarnOfTraps logs them, once all routes have been provisioned.
func (g *Group) WarnOfTraps() {
	runsSomewhere := slices.ContainsFunc(g.handlers, func(h *Handler) bool { return h.place.Findings().Obstacle == nil })
	hosts := map[string][]string{} // by warning, since a snippet makes the same mistake in every site
	for _, h := range g.handlers {
		found := h.place.Findings()
		var warnings []string
		switch {
		case found.Obstacle == nil:
			warnings = h.traps(found)
		case runsSomewhere && found.Obstacle.TakenBy == "static_response":
			// A snippet for all sites is also in those that only redirect, where it has nothing to protect.
		default:
			warnings = []string{obstacleWarning(found.Obstacle)}
		}
		for _, warning := range warnings {
			hosts[warning] = append(hosts[warning], cmp.Or(found.Host, "*"))
		}
	}
	for _, warning := range slices.Sorted(maps.Keys(hosts)) {
		g.Logger.Warn(warning, zap.Strings("hosts", slices.Compact(hosts[warning])))
	}
}

func obstacleWarning(o *routeinfo.Obstacle) string {
	requests := "every request"
	if o.Path != "" && o.Path != "/*" {
		requests = "the requests for " + o.Path
	}
	switch o.TakenBy {
	case "":
		return fmt.Sprintf("the limiter never runs, because %s is rewritten to %s before its matcher sees it; "+
			"put sliding_ratelimit before the rewrite, uri, try_files or handle_path inside route { }, or match the rewritten path", o.Path, o.RewrittenTo)
	case routeinfo.Handle:
		return fmt.Sprintf("the limiter never runs, because an earlier handle block takes %s; move sliding_ratelimit into that block, or out of all of them", requests)
	}
	directive := strings.NewReplacer("static_response", "respond or redir", "reverse_proxy", "reverse_proxy or php_fastcgi").Replace(o.TakenBy)
	return fmt.Sprintf("the limiter never runs, because an earlier %s answers %s; "+
		"move sliding_ratelimit into the block that answers, or write the two in order inside one route { }", directive, requests)
}

func (h *Handler) traps(found *routeinfo.Findings) (warnings []string) {
	if found.AfterFailedLogin {
		warnings = append(warnings, "the limiter runs only after a request has failed, so the right password still passes however many guesses came before; "+
			"to guard a login, move sliding_ratelimit to the site's own routes and give it count status 401")
	}
	z := h.zone
	reads := map[string][]key.Placeholder{
		"key": z.Key.Placeholders(), "plan": {z.PlanBy}, "rate_from": {z.RateFrom}, "mode": {z.ModeBy}, "cost": {h.options.CostBy},
	}
	for option, placeholders := range reads {
		for _, p := range placeholders {
			const mend = "; put that handler and then sliding_ratelimit inside route { }"
			switch late := found.IsSetTooLate(string(p)); {
			case late && p.FromClient():
				warnings = append(warnings, option+" reads "+p.String()+", which is set only after the limiter, as by forward_auth, so the client picks its own"+mend)
			case late:
				warnings = append(warnings, option+" reads "+p.String()+", which is set only after the limiter, so it is always empty"+mend)
			case option != "key" && p.FromClient() && !found.IsSetBefore(string(p)):
				warnings = append(warnings, option+" reads "+p.String()+", which a client can forge unless an earlier handler sets it")
			}
		}
	}
	return warnings
}
