// Package routeinfo works out where a handler stands among Caddy's routes, which
// Caddy does not tell it.
package routeinfo

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// ZoneName names a zone by what defines it apart from limits and secrets, so that
// it keeps its counts when those change. Stored keys carry the name, so what goes
// into it is a stored format.
func ZoneName(matcher, key string, algorithm algorithms.Algorithm, windows []algorithms.Window) string {
	definition := fmt.Appendf(nil, "%s\n%s\n%s\n", matcher, key, algorithm)
	for _, w := range windows {
		definition = fmt.Appendf(definition, "%d\n", w.Size)
	}
	sum := sha256.Sum256(definition)
	return fmt.Sprintf("auto_%x", sum[:4])
}

// Matchers describes the matchers of the route whose handlers are being
// provisioned. Caddy provisions routes in order and then clears their raw
// handlers, so that route is the first that still has any.
//
// The first description goes into names. It says nothing of what a not negates, which the second does.
func Matchers(ctx caddy.Context) (forName, whole string) {
	var routes caddyhttp.RouteList
	server := serverOf(ctx)
	if ancestors := ctx.Modules(); len(ancestors) > 1 {
		switch parent := ancestors[len(ancestors)-2].(type) {
		case *caddyhttp.Subroute:
			routes = slices.Concat(parent.Routes, errorRoutes(parent.Errors))
		case *caddyhttp.App:
			routes = slices.Concat(server.Routes, errorRoutes(server.Errors))
			for _, name := range slices.Sorted(maps.Keys(server.NamedRoutes)) {
				// Caddy provisions named routes in any order. It loads a route's matchers just
				// before its handlers, so those still to come have no matchers yet.
				if route := server.NamedRoutes[name]; len(route.MatcherSets) > 0 {
					routes = append(routes, *route)
				}
			}
		}
	}
	i := slices.IndexFunc(routes, func(route caddyhttp.Route) bool { return len(route.HandlersRaw) > 0 })
	if i < 0 {
		return "", ""
	}
	return describe(routes[i].MatcherSets, false), describe(routes[i].MatcherSets, true)
}

func describe(matcherSets caddyhttp.MatcherSets, intoNot bool) string {
	var sets []string
	for _, set := range matcherSets {
		var matchers []string
		for _, matcher := range set {
			config, _ := json.Marshal(matcher) // it came from JSON
			if not, isNot := matcher.(*caddyhttp.MatchNot); isNot && intoNot {
				config = fmt.Appendf(nil, "(%s)", describe(not.MatcherSets, true))
			}
			matchers = append(matchers, caddy.GetModuleName(matcher)+string(config))
		}
		slices.Sort(matchers)
		sets = append(sets, strings.Join(matchers, "&"))
	}
	return strings.Join(sets, "|")
}

// Positions describes each limiter by its listeners and the matchers around it, so that it
// can be told from an equal one in the next config.
func (s *Survey) Positions() map[*Place]string {
	places, positions := map[caddyhttp.MiddlewareHandler]*Place{}, map[*Place]string{}
	for _, p := range s.places {
		places[p.handler] = p
	}
	for _, server := range s.servers {
		sim := simulator{named: server.NamedRoutes}
		sim.visit(slices.Concat(server.Routes, errorRoutes(server.Errors)), nil, func(route *caddyhttp.Route, within []caddyhttp.MatcherSets) {
			for _, handler := range route.Handlers {
				if caddy.GetModuleName(handler) != limiterModule {
					continue
				}
				positions[places[handler]] += fmt.Sprint(server.Listen)
				for _, sets := range within {
					positions[places[handler]] += describe(sets, true)
				}
			}
		})
	}
	return positions
}
