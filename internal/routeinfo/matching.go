package routeinfo

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// forecast reports whether a request may meet something further on. A nil forecast
// is for what no request can meet.
type forecast func(*http.Request) bool

func always(*http.Request) bool { return true }

func either(a, b forecast) forecast {
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	}
	return func(r *http.Request) bool { return a(r) || b(r) }
}

// behind returns the forecast from before a route, given those from inside it and
// from the later routes of its group.
func behind(route *caddyhttp.Route, inside, rivals forecast) forecast {
	excludesRivals := rivals != nil && route.Group != "" && allForeseeable(route.MatcherSets)
	if inside == nil && !excludesRivals {
		return rivals
	}
	return func(r *http.Request) bool {
		matches := mayMatch(route.MatcherSets, r)
		switch {
		case matches && inside != nil && inside(r):
			return true
		case matches && excludesRivals:
			return false
		}
		return rivals != nil && rivals(r)
	}
}

// mayMatch takes every matcher to match that cannot be asked ahead of time.
func mayMatch(sets caddyhttp.MatcherSets, r *http.Request) bool {
	return len(sets) == 0 || slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		for _, module := range set {
			if matcher, ok := module.(caddyhttp.RequestMatcherWithError); ok && foreseeable(matcher) {
				if matches, err := matcher.MatchWithError(r); !matches && err == nil {
					return false
				}
			}
		}
		return true
	})
}

// foreseeable reports whether asking a matcher changes nothing, and whether only a
// rewrite changes its answer. Headers and variables are set by many handlers.
func foreseeable(matcher caddyhttp.RequestMatcherWithError) bool {
	switch m := matcher.(type) {
	case *caddyhttp.MatchPath, *caddyhttp.MatchHost, *caddyhttp.MatchMethod, *caddyhttp.MatchQuery, *caddyhttp.MatchClientIP, *caddyhttp.MatchRemoteIP:
		return true
	case *caddyhttp.MatchNot:
		return allForeseeable(m.MatcherSets)
	}
	return false
}

func allForeseeable(sets caddyhttp.MatcherSets) bool {
	for _, module := range slices.Concat(sets...) {
		if matcher, ok := module.(caddyhttp.RequestMatcherWithError); !ok || !foreseeable(matcher) {
			return false
		}
	}
	return true
}
