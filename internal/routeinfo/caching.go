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
func (p *Place) DeferredCaching() []string {
	p.survey.walked.Do(p.survey.walk)
	return p.deferredCaching
}

func (s *Survey) findDeferredCaching(server *caddyhttp.Server) {
	sim := simulator{named: server.NamedRoutes}
	for _, routes := range bySite(server.Routes) {
		var names []string
		sim.visit(routes, nil, func(route *caddyhttp.Route, _ []caddyhttp.MatcherSets) {
			for _, handler := range route.Handlers {
				names = union(names, deferredCaching(handler))
				if names == nil {
					continue
				}
				if i := slices.IndexFunc(s.places, func(p *Place) bool { return p.handler == handler }); i >= 0 {
					s.places[i].deferredCaching = union(s.places[i].deferredCaching, names)
				}
			}
		})
	}
}

func deferredCaching(handler caddyhttp.MiddlewareHandler) (names []string) {
	h, ok := handler.(*headers.Handler)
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
