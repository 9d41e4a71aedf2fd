package routeinfo

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"sort"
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

// Matchers describes the matchers of the route whose handlers are being provisioned.
// forName goes into derived names, and leaves out what a not matcher negates. whole includes it.
func Matchers(ctx caddy.Context) (forName, whole string) {
	var current *caddyhttp.Route
	if ancestors := ctx.Modules(); len(ancestors) > 1 {
		switch parent := ancestors[len(ancestors)-2].(type) {
		case *caddyhttp.Subroute:
			current = firstUnprovisioned(parent.Routes, errorRoutes(parent.Errors))
		case *caddyhttp.App:
			current = currentRouteOf(serverOf(ctx))
		}
	}
	if current == nil {
		return "", ""
	}
	return describe(current.MatcherSets, false), describe(current.MatcherSets, true)
}

func currentRouteOf(server *caddyhttp.Server) *caddyhttp.Route {
	if current := firstUnprovisioned(server.Routes, errorRoutes(server.Errors)); current != nil {
		return current
	}
	for _, named := range server.NamedRoutes {
		// Caddy provisions named routes in any order. It loads a route's matchers just
		// before its handlers, so those still to come have no matchers yet.
		if len(named.MatcherSets) > 0 && len(named.HandlersRaw) > 0 {
			return named
		}
	}
	return nil
}

// firstUnprovisioned can bisect, because Caddy provisions routes in order and then clears their raw handlers.
func firstUnprovisioned(lists ...caddyhttp.RouteList) *caddyhttp.Route {
	hasHandlers := func(r caddyhttp.Route) bool { return len(r.Handlers)+len(r.HandlersRaw) > 0 }
	for _, routes := range lists {
		rest := routes[sort.Search(len(routes), func(i int) bool {
			next := slices.IndexFunc(routes[i:], hasHandlers)
			return next < 0 || len(routes[i+next].HandlersRaw) > 0
		}):]
		if i := slices.IndexFunc(rest, hasHandlers); i >= 0 {
			return &rest[i]
		}
	}
	return nil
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
	s.built.Do(s.build)
	positions, buffers := map[*Place]string{}, map[*Place]*strings.Builder{}
	for config, srv := range s.servers {
		srv.routes.eachHandler(func(h handler, within []caddyhttp.MatcherSets) {
			if p := h.limiter; p != nil {
				buffers[p] = cmp.Or(buffers[p], new(strings.Builder))
				fmt.Fprint(buffers[p], config.Listen)
				for _, sets := range within {
					buffers[p].WriteString(describe(sets, true))
				}
				positions[p] = buffers[p].String()
			}
		})
	}
	return positions
}
