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

const mendOrder = "; put that handler and then sliding_ratelimit inside route { }"

// reading is a placeholder that an option reads.
type reading struct {
	option      string
	placeholder key.Placeholder
}

// identifying returns the placeholders that say who a client is, and what its limits are.
func (g *Group) identifying() []reading {
	readings := []reading{{"plan", g.PlanBy}, {"rate_from", g.RateFrom}, {"weight", g.WeightBy}}
	for _, p := range g.Fair.Placeholders() {
		readings = append(readings, reading{"fair", p})
	}
	for _, p := range g.Key.Placeholders() {
		readings = append(readings, reading{"key", p})
	}
	return readings
}

func (r reading) isHeader() bool { return strings.HasPrefix(string(r.placeholder), key.HeaderPrefix) }

// ReadsHeaders reports whether CheckOrder has anything to check.
func (g *Group) ReadsHeaders() bool { return slices.ContainsFunc(g.identifying(), reading.isHeader) }

// CheckOrder refuses a zone whose clients would pick their own key or limits. findings may return nil.
func (g *Group) CheckOrder(findings func(*routeinfo.Place) *routeinfo.Findings) error {
	for _, r := range g.identifying() {
		for _, h := range g.handlers {
			switch found := findings(h.place); {
			case !r.isHeader() || found == nil:
			case found.IsCopiedTooLate(string(r.placeholder)):
				return fmt.Errorf("%s reads %s, which forward_auth sets only after the limiter, so the client picks its own%s", r.option, r.placeholder, mendOrder)
			case r.option == "key" && found.IsForgeableForUsage(string(r.placeholder), g.Name):
				return fmt.Errorf("key reads %s, which forward_auth does not set before sliding_ratelimit_usage, so anyone could read a customer's usage; "+
					"put forward_auth first inside route { }, with a matcher that covers both", r.placeholder)
			}
		}
	}
	return nil
}

// WarnOfTraps logs the lesser mistakes, once all routes have been provisioned.
func (g *Group) WarnOfTraps() {
	handlers := slices.DeleteFunc(slices.Clone(g.handlers), func(h *Handler) bool { return h.place.IsSecond() })
	runsSomewhere := slices.ContainsFunc(handlers, func(h *Handler) bool { return h.place.Findings().Obstacle == nil })
	hosts := map[string][]string{} // by warning, since a snippet makes the same mistake in every site
	for _, h := range handlers {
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
	if h.place.TrustsForwardedFor && z.ReadsAddress() {
		warnings = append(warnings, "clients can forge their address, because trusted_proxies believes the start of X-Forwarded-For; "+
			"add the line `trusted_proxies_strict` beside it, and list every proxy on the way")
	}
	for _, r := range append(z.identifying(), reading{"mode", z.ModeBy}, reading{"cost", h.options.CostBy}) {
		p, reads := r.placeholder, r.option+" reads "+r.placeholder.String()
		switch late := found.IsSetTooLate(string(p)); {
		case late && p.FromClient():
			warnings = append(warnings, reads+", which is set only after the limiter, so the client picks its own"+mendOrder)
		case late:
			warnings = append(warnings, reads+", which is set only after the limiter, so it is always empty"+mendOrder)
		case r.option != "key" && r.option != "fair" && p.FromClient() && !found.IsSetBefore(string(p)):
			warnings = append(warnings, reads+", which a client can forge unless an earlier handler sets it")
		}
	}
	return warnings
}
