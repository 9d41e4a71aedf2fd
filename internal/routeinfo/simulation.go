package routeinfo

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// This file takes simulated requests through the tree. It runs no handler.

// simulatedRequest is a request at one point in the routes. Only its path is known, if that.
type simulatedRequest struct {
	sample
	host string // its site's first host, which matchers do not see
	path string // after rewrites; "" if it is unknown
	root string // of files, as config has it
	http *http.Request

	// original is the request before any rewrite.
	original *http.Request

	// obstacle is set once a real request would have stopped or turned off. This one goes
	// on regardless, to find the limiters that it would have come to.
	obstacle *Obstacle

	passed *passedLimiters

	// usageCalls is shared by all the site's simulated requests.
	usageCalls *[]usageCall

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

// or returns a simulated request that has taken either of two branches.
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
	if req.passed != other.passed {
		req.passed = &passedLimiters{earlier: req.passed, alternative: other.passed}
	}
	req.set, req.maySet = intersection(req.set, other.set), union(req.maySet, other.maySet)
	return req
}

// union changes neither list, since simulated requests share them.
func union(list, more []string) []string {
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

// simulate takes each site's samples through its routes, and then through its error routes.
func (s *Survey) simulate() {
	s.built.Do(s.build)
	stepsLeft := maxSteps
	run := func(of site, routes routeList, failedLogin bool) {
		usageCalls := new([]usageCall)
		for _, sample := range samplesFor(routes, &stepsLeft) {
			req := simulatedRequest{sample: sample, host: of.firstHost, failedLogin: failedLogin, usageCalls: usageCalls}.at(sample.asked)
			req.original = req.http
			req.throughRoutes(routes)
		}
	}
	for _, srv := range s.servers {
		behindLogin := map[string]bool{}
		eachSite(srv.sites, func(of site, routes routeList) {
			run(of, routes, false)
			routes.eachHandler(func(h handler, within []caddyhttp.MatcherSets) {
				if h.name == "authentication" && patternsOf(slices.Concat(within...)) == nil { // whatever the path
					behindLogin[of.hostsKey] = true
				}
			})
		})
		eachSite(srv.errorSites, func(of site, routes routeList) { run(of, routes, behindLogin[of.hostsKey]) })
	}
}

func (req simulatedRequest) throughRoutes(routes routeList) simulatedRequest {
	groupRan := map[string]matchResult{}
	for _, route := range routes {
		matches, ran := req.matches(route.MatcherSets), groupRan[route.Group]
		if route.hasSecond && req.path != req.asked {
			matches = max(matches, req.unrewritten().matches(route.MatcherSets))
		}
		switch {
		case route.isSecond:
		case matches == no && req.path != req.asked && req.unrewritten().matches(route.MatcherSets) != no:
			req.unrewritten().stoppedBy(Obstacle{RewrittenTo: req.shownPath()}).throughRoute(route)
		case matches == no:
		case ran == yes:
			req.stoppedBy(Obstacle{TakenBy: Handle}).throughRoute(route)
		default:
			after := req.throughRoute(route)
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

func (req simulatedRequest) throughRoute(route route) simulatedRequest {
	outside := req.failedLogin
	picks := func(status int) bool { return allowsError(route.MatcherSets, req.http, status) }
	req.failedLogin = outside && picks(http.StatusUnauthorized) || picksFailedLogins(picks)
	for _, h := range route.handlers {
		req = req.throughHandler(h)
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

func (req simulatedRequest) throughHandler(h handler) simulatedRequest {
	switch {
	case h.responder == ReverseProxy:
		// The routes of a response can go on to the next handler, as forward_auth's do.
		return req.throughResponses(h.branches, req.stoppedBy(Obstacle{TakenBy: h.name}))
	case h.responder == Intercept:
		req.throughResponses(h.branches, req)
	case len(h.branches) == 1:
		return req.throughRoutes(h.branches[0].routes)
	case len(h.branches) == 2: // a subroute and its error routes
		return req.throughRoutes(h.branches[0].routes).or(req.throughRoutes(h.branches[1].routes))
	case h.limiter != nil:
		h.limiter.findings.add(req)
		req.passed = &passedLimiters{limiter: &h.limiter.findings, earlier: req.passed}
	case answers(h):
		if usage, ok := h.module.(UsageHandler); ok && req.obstacle == nil {
			*req.usageCalls = append(*req.usageCalls, usageCall{usage, req.maySet})
		}
		return req.stoppedBy(Obstacle{TakenBy: h.name})
	}
	switch m := h.module.(type) {
	case *rewrite.Rewrite:
		return req.rewritten(m)
	case *headers.Handler:
		return req.withHeaders(m)
	case *caddyhttp.VarsMiddleware:
		return req.withVars(*m)
	}
	return req
}

// answers reports whether a handler never passes a request on.
func answers(h handler) bool {
	switch m := h.module.(type) {
	case *caddyhttp.StaticResponse:
		return m.StatusCode.String() != strconv.Itoa(http.StatusEarlyHints)
	case *fileserver.FileServer:
		return !m.PassThru
	}
	return slices.Contains([]string{"error", "copy_response", "metrics", limiterModule + "_usage"}, h.name)
}

// throughResponses returns the request as it may come out of any of the branches, or else unhandled.
func (req simulatedRequest) throughResponses(branches []branch, unhandled simulatedRequest) simulatedRequest {
	for _, b := range branches {
		inside := req
		inside.responding = true
		if b.match != nil && len(b.match.StatusCode) > 0 {
			byStatus := caddyhttp.ResponseMatcher{StatusCode: b.match.StatusCode}
			inside.failedLogin = picksFailedLogins(func(status int) bool { return byStatus.Match(status, nil) })
		}
		if len(b.routes) > 0 {
			unhandled = unhandled.or(inside.throughRoutes(b.routes))
		}
	}
	unhandled.responding, unhandled.failedLogin = req.responding, req.failedLogin
	return unhandled
}
