package routeinfo

import (
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
)

// DirectsCaches reports whether a response field, spelled as in http.Header, is Cache-Control or one that a CDN prefers to it.
func DirectsCaches(name string) bool {
	return strings.HasSuffix(name, "Cache-Control") || name == "Surrogate-Control"
}

// DeferredCaching returns the fields of that kind which the limiter's site sets as a response leaves, in lower case.
func (p *Place) DeferredCaching() []string { return p.surveyed().deferredCaching }

// IsForSharedCaches reports whether a response says that they may keep it, or will once its site has added its own fields.
func (p *Place) IsForSharedCaches(r *http.Request, status int, h http.Header) bool {
	return allowsSharing(h) || slices.ContainsFunc(p.surveyed().deferredSharing, func(d deferredHeader) bool { return d.applies(r, status, h) })
}

func allowsSharing(h http.Header) (allows bool) {
	for _, line := range h["Cache-Control"] {
		for directive := range strings.SplitSeq(strings.ToLower(line), ",") {
			switch directive = strings.TrimSpace(directive); {
			case directive == "private" || directive == "no-store":
				return false
			case directive == "public" || strings.HasPrefix(directive, "s-maxage"):
				allows = true
			}
		}
	}
	return allows
}

// deferredHeader is when a header directive takes effect.
type deferredHeader struct {
	within  []caddyhttp.MatcherSets
	require *caddyhttp.ResponseMatcher
}

func newDeferredHeader(within []caddyhttp.MatcherSets, require *caddyhttp.ResponseMatcher) deferredHeader {
	d := deferredHeader{require: require}
	for _, sets := range within {
		stable, _ := stableMatchers(sets)
		d.within = append(d.within, stable)
	}
	return d
}

func (d deferredHeader) applies(r *http.Request, status int, h http.Header) bool {
	return (d.require == nil || d.require.Match(status, h)) &&
		!slices.ContainsFunc(d.within, func(sets caddyhttp.MatcherSets) bool { return resultOf(sets.AnyMatchWithError(r)) == no })
}

func findDeferredCaching(sites []site) {
	eachSite(sites, func(_ site, routes routeList) {
		var names []string
		var sharing []deferredHeader
		routes.eachHandler(func(h handler, within []caddyhttp.MatcherSets) {
			deferred := deferredCaching(h)
			if names = union(names, deferred); deferred != nil {
				if ops := h.module.(*headers.Handler).Response; allowsSharing(ops.Set) {
					sharing = append(slices.Clip(sharing), newDeferredHeader(within, ops.Require))
				}
			}
			if p := h.limiter; p != nil {
				p.deferredCaching, p.deferredSharing = union(p.deferredCaching, names), append(p.deferredSharing, sharing...)
			}
		})
	})
}

func deferredCaching(of handler) (names []string) {
	h, ok := of.module.(*headers.Handler)
	if !ok || h.Response == nil || h.Response.HeaderOps == nil || !h.Response.Deferred && h.Response.Require == nil {
		return nil
	}
	for name := range h.Response.Set {
		if DirectsCaches(http.CanonicalHeaderKey(name)) {
			names = append(names, strings.ToLower(name))
		}
	}
	return names
}
