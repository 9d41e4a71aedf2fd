package routeinfo

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// predicate reports whether a request may meet something further on. A nil predicate
// is for what no request can meet.
type predicate func(*http.Request) bool

func always(*http.Request) bool { return true }

func either(a, b predicate) predicate {
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	}
	return func(r *http.Request) bool { return a(r) || b(r) }
}

// behind returns the predicate from before a route, given those from inside it and
// from the later routes of its group.
func behind(route *caddyhttp.Route, inside, rivals predicate) predicate {
	sets, whole := stableMatchers(route.MatcherSets)
	excludesRivals := rivals != nil && route.Group != "" && whole
	if inside == nil && !excludesRivals {
		return rivals
	}
	return func(r *http.Request) bool {
		matches, err := sets.AnyMatchWithError(r)
		switch {
		case err != nil || matches && inside != nil && inside(r):
			return true
		case matches && excludesRivals:
			return false
		}
		return rivals != nil && rivals(r)
	}
}

// stableMatchers leaves out the matchers that cannot be asked ahead of time, so they
// are taken to match. whole is whether it has left out none.
func stableMatchers(sets caddyhttp.MatcherSets) (kept caddyhttp.MatcherSets, whole bool) {
	whole = true
	for _, set := range sets {
		known := slices.DeleteFunc(slices.Clone(set), func(matcher any) bool { return !isStable(matcher) })
		kept, whole = append(kept, known), whole && len(known) == len(set)
	}
	return kept, whole
}

// isStable reports whether asking a matcher changes nothing, and whether only a
// handler that rewrites the request can change its answer.
func isStable(matcher any) bool {
	switch m := matcher.(type) {
	case *caddyhttp.MatchPath, *caddyhttp.MatchHost, *caddyhttp.MatchMethod, *caddyhttp.MatchQuery:
		return !strings.Contains(fmt.Sprint(m), "{") // any handler can set a placeholder
	case *caddyhttp.MatchClientIP, *caddyhttp.MatchRemoteIP:
		return true
	case *caddyhttp.MatchNot:
		_, whole := stableMatchers(m.MatcherSets)
		return whole
	}
	return false
}

// rewrites reports whether a handler changes what those matchers see.
func rewrites(handler caddyhttp.MiddlewareHandler) bool {
	switch h := handler.(type) {
	case *rewrite.Rewrite:
		return true
	case *headers.Handler:
		ops := cmp.Or(h.Request, new(headers.HeaderOps))
		names := slices.Concat(slices.Collect(maps.Keys(ops.Set)), slices.Collect(maps.Keys(ops.Add)), slices.Collect(maps.Keys(ops.Replace)))
		return slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, "Host") })
	}
	return false
}
