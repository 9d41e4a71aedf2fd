package routeinfo

import (
	"iter"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// This file goes through every route, whether or not a request would.

// bySite yields each site's route, after the earlier routes that every host passes. Last, it yields those by themselves.
func bySite(routes caddyhttp.RouteList) iter.Seq2[site, caddyhttp.RouteList] {
	return func(yield func(site, caddyhttp.RouteList) bool) {
		var common caddyhttp.RouteList
		for i, s := range sitesOf(routes) {
			if !s.terminal || len(s.hosts) == 0 {
				common = append(common, routes[i])
			} else if !yield(s, append(slices.Clip(common), routes[i])) {
				return
			}
		}
		yield(site{}, common)
	}
}

// visit calls back with every route under routes, and the matchers of those around it and its own.
func (sim *simulator) visit(routes caddyhttp.RouteList, around []caddyhttp.MatcherSets, each func(*caddyhttp.Route, []caddyhttp.MatcherSets)) {
	for i := range routes {
		within := append(slices.Clip(around), routes[i].MatcherSets)
		each(&routes[i], within)
		for _, handler := range routes[i].Handlers {
			var responses []caddyhttp.ResponseHandler
			switch h := handler.(type) {
			case *caddyhttp.Subroute:
				sim.visit(slices.Concat(h.Routes, errorRoutes(h.Errors)), within, each)
			case *caddyhttp.Invoke:
				sim.invoke(h.Name, func(named caddyhttp.RouteList) { sim.visit(named, within, each) })
			case *reverseproxy.Handler:
				responses = h.HandleResponse
			case *intercept.Intercept:
				responses = h.HandleResponse
			}
			for _, response := range responses {
				sim.visit(response.Routes, within, each)
			}
		}
	}
}

// invoke visits a named route, unless it is inside that already.
func (sim *simulator) invoke(name string, visit func(caddyhttp.RouteList)) {
	if route := sim.named[name]; route != nil && !slices.Contains(sim.invoking, name) {
		sim.invoking = append(sim.invoking, name)
		visit(caddyhttp.RouteList{*route})
		sim.invoking = sim.invoking[:len(sim.invoking)-1]
	}
}

// has reports whether any handler under routes is the named module.
func (sim *simulator) has(routes caddyhttp.RouteList, module string) (found bool) {
	sim.visit(routes, nil, func(route *caddyhttp.Route, _ []caddyhttp.MatcherSets) { found = found || runs(route, module) })
	return found
}

// authenticatesAll reports whether routes ask for a login whatever the path.
func (sim *simulator) authenticatesAll(routes caddyhttp.RouteList) (found bool) {
	sim.visit(routes, nil, func(route *caddyhttp.Route, within []caddyhttp.MatcherSets) {
		found = found || runs(route, "authentication") && patternsOf(slices.Concat(within...)) == nil
	})
	return found
}

func runs(route *caddyhttp.Route, module string) bool {
	return slices.ContainsFunc(route.Handlers, func(h caddyhttp.MiddlewareHandler) bool { return caddy.GetModuleName(h) == module })
}
