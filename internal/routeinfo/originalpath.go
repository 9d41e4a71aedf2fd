package routeinfo

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

const originalPathName = limiterModule + "_original_path"

// MatchOriginalPath matches a request that a rewrite has taken away from the paths: they match
// what the client asked for, and no longer match now. A limiter with a `path` matcher in a
// Caddyfile gets a second route with this one.
type MatchOriginalPath struct {
	// The paths, as in the `path` matcher.
	Path caddyhttp.MatchPath `json:"path"`

	// What the limiter's matcher leaves out, which is judged by the original path too.
	Not *caddyhttp.MatchNot `json:"not,omitempty"`
}

// CaddyModule returns the Caddy module information.
func (*MatchOriginalPath) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.matchers." + originalPathName, New: func() caddy.Module { return new(MatchOriginalPath) }}
}

// SecondMatcher returns the matcher of a limiter's second route, which catches requests that were
// rewritten away from its paths. It returns nil if the first matcher has no path.
//
// Widening the first would change how Caddy sorts it, and widen the neighbours that Caddy
// merges it with. The path * sorts the second after all limiters with a path of their own.
func SecondMatcher(first caddy.ModuleMap) caddy.ModuleMap {
	if first["path"] == nil {
		return nil
	}
	second, original := maps.Clone(first), caddy.ModuleMap{"path": first["path"]}
	if first["not"] != nil {
		original["not"] = first["not"]
		delete(second, "not")
	}
	second["path"], second[originalPathName] = json.RawMessage(`["*"]`), caddyconfig.JSON(original, nil)
	return second
}

// Provision prepares Caddy's own matchers.
func (m *MatchOriginalPath) Provision(ctx caddy.Context) error {
	if err := m.Path.Provision(ctx); err != nil || m.Not == nil {
		return err
	}
	return m.Not.Provision(ctx)
}

// MatchWithError implements caddyhttp.RequestMatcherWithError.
func (m *MatchOriginalPath) MatchWithError(r *http.Request) (bool, error) {
	original, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	if original.URL == nil || original.URL.Path == r.URL.Path {
		return false, nil
	}
	if matchesNow, err := m.Path.MatchWithError(r); matchesNow || err != nil {
		return false, err
	}
	asked := *r
	asked.URL = original.URL
	if matches, err := m.Path.MatchWithError(&asked); !matches || m.Not == nil {
		return matches, err
	}
	return m.Not.MatchWithError(&asked)
}

// matcherOf returns the route's matcher of type M, or nil.
func matcherOf[M caddyhttp.MatchPath | MatchOriginalPath](r route) *M {
	for _, matcher := range slices.Concat(r.MatcherSets...) {
		if m, ok := matcher.(*M); ok {
			return m
		}
	}
	return nil
}

// pairRoutes marks the routes that have a second one for the original path.
func (l routeList) pairRoutes() {
	paired := map[string]bool{}
	for i, r := range slices.Backward(l) {
		if m := matcherOf[MatchOriginalPath](r); m != nil {
			l[i].isSecond, paired[strings.Join(m.Path, " ")] = true, true
			for _, h := range r.handlers {
				if h.limiter != nil {
					h.limiter.isSecond = true
				}
			}
		} else if paths := matcherOf[caddyhttp.MatchPath](r); paths != nil && len(paired) > 0 {
			isLimiter := func(h handler) bool { return h.limiter != nil }
			l[i].hasSecond = paired[strings.Join(*paths, " ")] && slices.ContainsFunc(r.handlers, isLimiter)
		}
	}
}

// IsSecond reports whether the limiter only repeats an earlier limiter, for the original path. Ask the
// earlier limiter for the Findings.
func (p *Place) IsSecond() bool { return p.surveyed().isSecond }

var (
	_ caddy.Provisioner                 = (*MatchOriginalPath)(nil)
	_ caddyhttp.RequestMatcherWithError = (*MatchOriginalPath)(nil)
)
