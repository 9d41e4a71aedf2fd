package routeinfo

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// OriginalPathName is that of the matcher in JSON.
const OriginalPathName = limiterModule + "_original_path"

// MatchOriginalPath matches a request that a rewrite has taken away from the paths: they match
// what the client asked for, and no longer match now. A limiter with a `path` matcher in a
// Caddyfile gets a second route with this one.
type MatchOriginalPath caddyhttp.MatchPath

// CaddyModule returns the Caddy module information.
func (MatchOriginalPath) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers." + OriginalPathName, New: func() caddy.Module { return new(MatchOriginalPath) }}
}

// Provision prepares the paths as Caddy's own matcher does.
func (m MatchOriginalPath) Provision(ctx caddy.Context) error {
	return caddyhttp.MatchPath(m).Provision(ctx)
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m MatchOriginalPath) MatchWithError(r *http.Request) (bool, error) {
	original, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	if original.URL == nil || original.URL.Path == r.URL.Path {
		return false, nil
	}
	if matchesNow, err := caddyhttp.MatchPath(m).MatchWithError(r); matchesNow || err != nil {
		return false, err
	}
	asked := *r
	asked.URL = original.URL
	return caddyhttp.MatchPath(m).MatchWithError(&asked)
}

// matcherOf returns the route's matcher of type M, or nil.
func matcherOf[M caddyhttp.MatchPath | MatchOriginalPath](r route) M {
	for _, set := range r.MatcherSets {
		for _, matcher := range set {
			if m, ok := matcher.(*M); ok {
				return *m
			}
		}
	}
	return nil
}

// pairRoutes marks the routes that have a second one for the original path.
func (l routeList) pairRoutes() {
	paired := map[string]bool{}
	for i, r := range slices.Backward(l) {
		if paths := matcherOf[MatchOriginalPath](r); paths != nil {
			l[i].isSecond, paired[strings.Join(paths, " ")] = true, true
			for _, h := range r.handlers {
				if h.limiter != nil {
					h.limiter.isSecond = true
				}
			}
		} else if len(paired) > 0 {
			isLimiter := func(h handler) bool { return h.limiter != nil }
			l[i].hasSecond = paired[strings.Join(matcherOf[caddyhttp.MatchPath](r), " ")] && slices.ContainsFunc(r.handlers, isLimiter)
		}
	}
}

// IsSecond reports whether the limiter only repeats an earlier one, for the original path. Its Findings are that one's.
func (p *Place) IsSecond() bool { return p.surveyed().isSecond }

var (
	_ caddy.Provisioner                 = MatchOriginalPath(nil)
	_ caddyhttp.RequestMatcherWithError = MatchOriginalPath(nil)
)
