package routeinfo

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// This file takes a simulated request through Caddy's routes. It runs no handler.

const limiterModule = "sliding_ratelimit"

// simulatedRequest is a request at one point in the routes. Only its path is known, if that.
type simulatedRequest struct {
	sample
	path string // after rewrites; "" if it is unknown
	root string // of files, as config has it
	http *http.Request

	// original is the request before any rewrite.
	original *http.Request

	// obstacle is set once a real request would have stopped or turned off. The simulated request goes
	// on regardless, to find the limiters that it would have come to.
	obstacle *Obstacle

	passed []*limiterResults

	// These are the placeholders of the headers and variables that handlers have set for certain, and that they may have.
	set, maySet []string

	responding  bool // it is in the routes of a response
	failedLogin bool
}

func (req simulatedRequest) stoppedBy(o Obstacle) simulatedRequest {
	o.Path = req.pattern
	req.obstacle = cmp.Or(req.obstacle, &o)
	return req
}

// or returns a simulated request that has come one of two ways.
func (req simulatedRequest) or(other simulatedRequest) simulatedRequest {
	switch {
	case other.obstacle != nil:
		return req
	case req.obstacle != nil:
		return other
	}
	if req.path != other.path {
		req.path = ""
	}
	if req.root != other.root {
		req.root = unknownRoot
	}
	req.passed, req.set, req.maySet = union(req.passed, other.passed), intersection(req.set, other.set), union(req.maySet, other.maySet)
	return req
}

// union changes neither list, since simulated requests share them.
func union[T comparable](list, more []T) []T {
	for _, item := range more {
		if !slices.Contains(list, item) {
			list = append(slices.Clip(list), item)
		}
	}
	return list
}

func intersection(list, other []string) []string {
	return slices.DeleteFunc(slices.Clone(list), func(item string) bool { return !slices.Contains(other, item) })
}

// simulator has what the simulated requests on one server share.
type simulator struct {
	limiters map[caddyhttp.MiddlewareHandler]*limiterResults
	named    map[string]*caddyhttp.Route
	invoking []string
	host     string // of the site that is being tried

	stepsLeft *int // of the whole config
}

// simulateSite tries a site's routes. failedLogin is true for the error routes of a site that is all behind a login.
func (sim *simulator) simulateSite(of site, routes caddyhttp.RouteList, failedLogin bool) {
	sim.host = of.firstHost()
	for _, s := range sim.samplesFor(routes) {
		req := simulatedRequest{sample: s, failedLogin: failedLogin}.at(s.asked)
		req.original = req.http
		sim.routes(routes, req)
	}
}

func (sim *simulator) routes(routes caddyhttp.RouteList, req simulatedRequest) simulatedRequest {
	groupRan := map[string]matchResult{}
	for i := range routes {
		route := &routes[i]
		matches, ran := req.matches(route.MatcherSets), groupRan[route.Group]
		switch {
		case matches == no && req.path != req.asked && req.unrewritten().matches(route.MatcherSets) != no:
			sim.route(route, req.unrewritten().stoppedBy(Obstacle{RewrittenTo: req.shownPath()}))
		case matches == no:
		case ran == yes:
			sim.route(route, req.stoppedBy(Obstacle{TakenBy: Handle}))
		default:
			after := sim.route(route, req)
			switch {
			case matches == yes && ran == no:
				req, ran = after, yes
			case after.obstacle == nil:
				req, ran = req.or(after), max(ran, matches)
			}
			if route.Group != "" {
				groupRan[route.Group] = ran
			}
		}
	}
	return req
}

// route takes a simulated request through a route that matches it.
func (sim *simulator) route(route *caddyhttp.Route, req simulatedRequest) simulatedRequest {
	outside := req.failedLogin
	picks := func(status int) bool { return allowsError(route.MatcherSets, req.http, status) }
	req.failedLogin = outside && picks(http.StatusUnauthorized) || picksFailedLogins(picks)
	for _, handler := range route.Handlers {
		req = sim.handler(handler, req)
	}
	req.failedLogin = outside
	if route.Terminal {
		return req.stoppedBy(Obstacle{TakenBy: Handle})
	}
	return req
}

func picksFailedLogins(picks func(status int) bool) bool {
	return (picks(http.StatusUnauthorized) || picks(http.StatusForbidden)) && !picks(http.StatusNotFound)
}

func (sim *simulator) handler(handler caddyhttp.MiddlewareHandler, req simulatedRequest) simulatedRequest {
	switch h := handler.(type) {
	case *caddyhttp.Subroute:
		if h.Errors != nil {
			return sim.routes(h.Routes, req).or(sim.routes(h.Errors.Routes, req))
		}
		return sim.routes(h.Routes, req)
	case *caddyhttp.Invoke:
		sim.invoke(h.Name, func(routes caddyhttp.RouteList) { req = sim.routes(routes, req) })
	case *reverseproxy.Handler:
		// The routes of a response can go on to the next handler, as forward_auth's do.
		return sim.responses(h.HandleResponse, req, req.stoppedBy(Obstacle{TakenBy: caddy.GetModuleName(h)}))
	case *intercept.Intercept:
		sim.responses(h.HandleResponse, req, req)
	case *rewrite.Rewrite:
		return req.rewritten(h)
	case *headers.Handler:
		return req.withHeaders(h)
	case *caddyhttp.VarsMiddleware:
		return req.withVars(*h)
	default:
		if answers(handler) {
			return req.stoppedBy(Obstacle{TakenBy: caddy.GetModuleName(handler)})
		}
		if limiter := sim.limiterOf(handler); limiter != nil {
			limiter.add(req)
			limiter.host = cmp.Or(limiter.host, sim.host)
			req.passed = union(req.passed, []*limiterResults{limiter})
		}
	}
	return req
}

// limiterOf asks for the name first, since not every handler can be a map's key.
func (sim *simulator) limiterOf(handler caddyhttp.MiddlewareHandler) *limiterResults {
	if caddy.GetModuleName(handler) != limiterModule {
		return nil
	}
	return sim.limiters[handler]
}

// answers reports whether a handler never passes a request on.
func answers(handler caddyhttp.MiddlewareHandler) bool {
	switch h := handler.(type) {
	case *caddyhttp.StaticResponse:
		return h.StatusCode.String() != strconv.Itoa(http.StatusEarlyHints)
	case *fileserver.FileServer:
		return !h.PassThru
	}
	return slices.Contains([]string{"error", "copy_response", "metrics", limiterModule + "_usage"}, caddy.GetModuleName(handler))
}

// responses returns the simulated request as it may come out of any of the handlers, or else unhandled.
func (sim *simulator) responses(handlers []caddyhttp.ResponseHandler, req, unhandled simulatedRequest) simulatedRequest {
	for _, h := range handlers {
		inside := req
		inside.responding = true
		if h.Match != nil && len(h.Match.StatusCode) > 0 {
			byStatus := caddyhttp.ResponseMatcher{StatusCode: h.Match.StatusCode}
			inside.failedLogin = picksFailedLogins(func(status int) bool { return byStatus.Match(status, nil) })
		}
		if len(h.Routes) > 0 {
			unhandled = unhandled.or(sim.routes(h.Routes, inside))
		}
	}
	unhandled.responding, unhandled.failedLogin = req.responding, req.failedLogin
	return unhandled
}
