package routeinfo

import (
	"net/http"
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

func findDeferredCaching(sites []site) {
	eachSite(sites, func(_ site, routes routeList) {
		var names []string
		routes.eachHandler(func(h handler, _ []caddyhttp.MatcherSets) {
			names = union(names, deferredCaching(h))
			if p := h.limiter; p != nil {
				p.deferredCaching = union(p.deferredCaching, names)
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
