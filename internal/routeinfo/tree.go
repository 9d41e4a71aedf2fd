package routeinfo

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// This file is the tree of a config's routes. Questions go to the tree, and need not know which of Caddy's handlers hold routes.

const limiterModule = "sliding_ratelimit"

// server is a root of the tree.
type server struct {
	routes            routeList // with the error routes last
	sites, errorSites []site
	hasSite           map[string]bool // by hostsKey, whether sites has a terminal route for those hosts
}

type routeList []route

type route struct {
	*caddyhttp.Route
	handlers []handler

	// A limiter's route may have a second, for requests that were rewritten away from its paths.
	hasSecond, isSecond bool
}

type handler struct {
	module    caddyhttp.MiddlewareHandler
	name      string    // of the module
	limiter   *Place    // nil for any other handler
	branches  []branch  // a subroute's routes and any error routes, a named route, or the routes of responses
	responder Responder // if the branches run on a response
	recursive bool      // an invoke inside the route that it names, which has no branch
}

type branch struct {
	routes routeList
	match  *caddyhttp.ResponseMatcher // nil unless it handles only some responses
}

// builder makes the tree of one server.
type builder struct {
	survey     *Survey
	named      map[string]*caddyhttp.Route
	built      map[string]routeList // named routes, which their invokers share; nil while one is being built
	recursions int
}

func (b *builder) routes(routes caddyhttp.RouteList) routeList {
	list := make(routeList, len(routes))
	for i := range routes {
		list[i].Route = &routes[i]
		b.survey.incomplete = b.survey.incomplete || len(routes[i].HandlersRaw) > 0
		for _, module := range routes[i].Handlers {
			list[i].handlers = append(list[i].handlers, b.handler(module))
		}
	}
	list.pairRoutes()
	return list
}

func (b *builder) handler(module caddyhttp.MiddlewareHandler) handler {
	h := handler{module: module, name: caddy.GetModuleName(module)}
	var responses []caddyhttp.ResponseHandler
	switch m := module.(type) {
	case *caddyhttp.Subroute:
		h.branches = []branch{{routes: b.routes(m.Routes)}}
		if m.Errors != nil {
			h.branches = append(h.branches, branch{routes: b.routes(m.Errors.Routes)})
		}
	case *caddyhttp.Invoke:
		if routes, begun := b.built[m.Name]; begun && routes == nil {
			h.recursive = true
			b.recursions++
		} else if b.named[m.Name] != nil {
			h.branches = []branch{{routes: b.namedRoute(m.Name)}}
		}
	case *reverseproxy.Handler:
		h.responder, responses = ReverseProxy, m.HandleResponse
	case *intercept.Intercept:
		h.responder, responses = Intercept, m.HandleResponse
	}
	for _, response := range responses {
		h.branches = append(h.branches, branch{b.routes(response.Routes), response.Match})
	}
	if h.name == limiterModule { // not every handler can be a map's key
		h.limiter = b.survey.places[module]
	}
	return h
}

func (b *builder) namedRoute(name string) routeList {
	routes, recursions := b.built[name], b.recursions
	if routes == nil {
		b.built[name] = nil
		routes = b.routes(caddyhttp.RouteList{*b.named[name]})
		b.built[name] = routes
	}
	if b.recursions > recursions { // where a cycle is cut depends on where it was entered
		delete(b.built, name)
	}
	return routes
}

// walk visits each route before those inside it. within has the matchers of the routes around it, and then its own.
func (l routeList) walk(around []caddyhttp.MatcherSets, visit func(r route, within []caddyhttp.MatcherSets)) {
	for _, r := range l {
		within := append(slices.Clip(around), r.MatcherSets)
		visit(r, within)
		for _, h := range r.handlers {
			for _, b := range h.branches {
				b.routes.walk(within, visit)
			}
		}
	}
}

// eachHandler visits a route's handlers before those inside any of them.
func (l routeList) eachHandler(visit func(h handler, within []caddyhttp.MatcherSets)) {
	l.walk(nil, func(r route, within []caddyhttp.MatcherSets) {
		for _, h := range r.handlers {
			visit(h, within)
		}
	})
}

func (l routeList) contains(test func(handler) bool) (found bool) {
	l.eachHandler(func(h handler, _ []caddyhttp.MatcherSets) { found = found || test(h) })
	return found
}

func errorRoutes(errors *caddyhttp.HTTPErrorConfig) caddyhttp.RouteList {
	if errors == nil {
		return nil
	}
	return errors.Routes
}

// site is a top-level route. The Caddyfile makes one terminal route for each
// site, and another with equal hosts for its errors.
type site struct {
	route
	hosts     caddyhttp.MatcherSets // none for any host
	hostsKey  string                // equal for equal hosts
	firstHost string
}

func sitesOf(routes routeList) (sites []site, terminalKeys map[string]bool) {
	terminalKeys = map[string]bool{}
	for _, r := range routes {
		s := site{route: r}
		for _, matcher := range slices.Concat(r.MatcherSets...) {
			if m, ok := matcher.(*caddyhttp.MatchHost); ok {
				if s.hosts == nil && len(*m) > 0 {
					s.firstHost = (*m)[0]
				}
				s.hosts, s.hostsKey = append(s.hosts, caddyhttp.MatcherSet{m}), s.hostsKey+fmt.Sprintf("%q", *m)
			}
		}
		sites, terminalKeys[s.hostsKey] = append(sites, s), terminalKeys[s.hostsKey] || r.Terminal
	}
	return sites, terminalKeys
}

func (s site) matches(r *http.Request) bool {
	matches, _ := s.hosts.AnyMatchWithError(r)
	return matches
}

// eachSite visits each site with its route, preceded by the earlier routes that every host passes.
// Last, it visits those common routes alone, with a zero site. The list is valid only during the call.
func eachSite(sites []site, visit func(site, routeList)) {
	var common routeList
	for _, s := range sites {
		if s.Terminal && s.hosts != nil {
			visit(s, append(common, s.route))
		} else {
			common = append(common, s.route)
		}
	}
	visit(site{}, common)
}
