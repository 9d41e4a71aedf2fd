package routeinfo

import (
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// serverOf returns nil if the handler is provisioned outside a server.
func serverOf(ctx caddy.Context) *caddyhttp.Server {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return server
}

func errorRoutes(errors *caddyhttp.HTTPErrorConfig) caddyhttp.RouteList {
	if errors == nil {
		return nil
	}
	return errors.Routes
}

// errorRoutesCheck returns a test of whether a request's site has error routes.
func errorRoutesCheck(ctx caddy.Context, server *caddyhttp.Server) func(*http.Request) bool {
	for _, ancestor := range ctx.Modules() {
		if subroute, ok := ancestor.(*caddyhttp.Subroute); ok && len(errorRoutes(subroute.Errors)) > 0 {
			return func(*http.Request) bool { return true }
		}
	}
	if server == nil || len(errorRoutes(server.Errors)) == 0 {
		return func(*http.Request) bool { return false }
	}

	// The error routes' matchers are loaded only after this handler.
	sites := sync.OnceValues(func() (sites, handled []site) { return sitesOf(server.Routes), sitesOf(server.Errors.Routes) })
	return func(r *http.Request) bool {
		all, handled := sites()
		own := slices.IndexFunc(all, func(s site) bool { return s.terminal && s.matches(r) })
		return slices.ContainsFunc(handled, func(e site) bool {
			// A wildcard or catch-all site's error routes match other sites' hosts too.
			foreign := e.terminal && own >= 0 && !e.equal(all[own]) && slices.ContainsFunc(all, e.equal)
			return e.matches(r) && !foreign
		})
	}
}

// site is a top-level route, as far as its host goes. The Caddyfile makes one
// terminal route for each site, and another with equal hosts for its errors.
type site struct {
	hosts    []caddyhttp.MatchHost // none for any host
	terminal bool
}

func sitesOf(routes caddyhttp.RouteList) []site {
	sites := make([]site, len(routes))
	for i, route := range routes {
		sites[i].terminal = route.Terminal
		for _, matcher := range slices.Concat(route.MatcherSets...) {
			if hosts, ok := matcher.(*caddyhttp.MatchHost); ok {
				sites[i].hosts = append(sites[i].hosts, *hosts)
			}
		}
	}
	return sites
}

func (s site) matches(r *http.Request) bool {
	return len(s.hosts) == 0 || slices.ContainsFunc(s.hosts, func(hosts caddyhttp.MatchHost) bool {
		matches, _ := hosts.MatchWithError(r)
		return matches
	})
}

func (s site) equal(other site) bool {
	return s.terminal == other.terminal && slices.EqualFunc(s.hosts, other.hosts, slices.Equal)
}
