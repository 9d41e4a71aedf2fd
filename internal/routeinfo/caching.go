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

// Says reports whether a response's fields pass a test, or will once its site has added its own.
func (p *Place) Says(test func(http.Header) bool, r *http.Request, status int, h http.Header) bool {
	return test(h) || slices.ContainsFunc(p.surveyed().deferredHeaders, func(d deferredHeader) bool { return test(d.fields) && d.applies(r, status, h) })
}

// IsShared reports whether a response is meant for shared caches.
func IsShared(h http.Header) bool { return cacheControl(h, false, "public", "s-maxage") }

// MayBeShared is also true of one that has a lifetime, and does not forbid them to keep it.
func MayBeShared(h http.Header) bool {
	return cacheControl(h, h["Expires"] != nil, "public", "s-maxage", "max-age")
}

func cacheControl(h http.Header, shared bool, sharing ...string) bool {
	for _, line := range h["Cache-Control"] {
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
	d := deferredHeader{require: ops.Require, fields: ops.Set}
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
				sharing = append(slices.Clip(sharing), newDeferredHeader(within, h.module.(*headers.Handler).Response))
			}
			if p := h.limiter; p != nil {
				p.deferredCaching, p.deferredHeaders = union(p.deferredCaching, names), append(p.deferredHeaders, sharing...)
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
