package routeinfo

import (
	"maps"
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

// DeferredCaching returns, in lower case, the names of the caching fields (see DirectsCaches) that the
// limiter's site sets as a response leaves.
func (p *Place) DeferredCaching() []string { return p.surveyed().deferredCaching }

// Says reports whether a response's fields pass a test, or will once its site has added its own.
func (p *Place) Says(test func(http.Header) bool, r *http.Request, status int, h http.Header) bool {
	return test(h) || slices.ContainsFunc(p.surveyed().deferredHeaders, func(d deferredHeader) bool { return test(d.fields) && d.applies(r, status, h) })
}

// IsShared reports whether a response is meant for shared caches.
func IsShared(h http.Header) bool { return shares(h["Cache-Control"], false, "public", "s-maxage") }

// MayBeShared is a wider test than IsShared. It also accepts a response that has a lifetime, for any
// cache or for a CDN, and does not forbid shared caches to keep it.
func MayBeShared(h http.Header) bool {
	for name, lines := range h {
		if DirectsCaches(name) && shares(lines, false, "public", "s-maxage", "max-age") {
			return true
		}
	}
	return shares(h["Cache-Control"], h["Expires"] != nil)
}

func shares(lines []string, shared bool, sharing ...string) bool {
	for _, line := range lines {
		for directive := range strings.SplitSeq(strings.ToLower(line), ",") {
			directive = strings.TrimSpace(directive)
			if directive == "private" || directive == "no-store" {
				return false
			}
			name, _, _ := strings.Cut(directive, "=")
			shared = shared || slices.Contains(sharing, name)
		}
	}
	return shared
}

// deferredHeader is what a header directive sets as a response leaves, and when.
type deferredHeader struct {
	within  []caddyhttp.MatcherSets
	require *caddyhttp.ResponseMatcher
	fields  http.Header
}

func newDeferredHeader(within []caddyhttp.MatcherSets, ops *headers.RespHeaderOps) deferredHeader {
	d := deferredHeader{require: ops.Require, fields: http.Header{}}
	maps.Copy(d.fields, ops.Add)
	maps.Copy(d.fields, ops.Set)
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
			if ops := deferredOps(h); ops != nil {
				names = union(names, cachingFields(ops.Set))
				if d := newDeferredHeader(within, ops); MayBeShared(d.fields) {
					sharing = append(slices.Clip(sharing), d)
				}
			}
			if p := h.limiter; p != nil {
				p.deferredCaching, p.deferredHeaders = union(p.deferredCaching, names), append(p.deferredHeaders, sharing...)
			}
		})
	})
}

// deferredOps returns nil unless the handler changes a response's fields as it leaves.
func deferredOps(of handler) *headers.RespHeaderOps {
	h, ok := of.module.(*headers.Handler)
	if !ok || h.Response == nil || h.Response.HeaderOps == nil || !h.Response.Deferred && h.Response.Require == nil {
		return nil
	}
	return h.Response
}

func cachingFields(h http.Header) (names []string) {
	for name := range h {
		if DirectsCaches(http.CanonicalHeaderKey(name)) {
			names = append(names, strings.ToLower(name))
		}
	}
	return names
}
