// Package routeinfo works out where a handler stands among Caddy's routes, which
// Caddy does not tell it.
package routeinfo

import (
	"cmp"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Survey knows where one config's limiters stand. It builds the tree of routes on first
// need, since they are complete only after the last handler has been provisioned.
type Survey struct {
	servers map[*caddyhttp.Server]*server // those with limiters
	places  map[caddyhttp.MiddlewareHandler]*Place

	declared map[string][]declaration // by zone, once a derived name has needed it

	built, simulated sync.Once
	incomplete       bool // a route's handlers were not provisioned
}

// Place is what the routes say about one limiter.
type Place struct {
	// AccessLogs is whether the limiter's server writes access logs.
	AccessLogs bool

	// TrustsForwardedFor is whether its server takes a client's address from the start of
	// X-Forwarded-For, which the client can write.
	TrustsForwardedFor bool

	// HandlesError reports whether the error routes of a request's site handle a status.
	HandlesError func(r *http.Request, status int) bool

	survey          *Survey
	server          *server // empty outside a server
	enclosingErrors []*caddyhttp.HTTPErrorConfig

	// These are worked out from the tree.
	inTree          bool
	isSecond        bool
	meetsAnother    predicate
	responder       Responder
	deferredCaching []string
	deferredHeaders []deferredHeader
	errorRoutes     routeList // of enclosingErrors
	findings        Findings
}

// Responder is a handler that runs routes on a response, as reverse_proxy does in
// handle_response. Its value is the prefix of the placeholders of that response.
type Responder string

// The responders that Caddy has.
const (
	ReverseProxy Responder = "http.reverse_proxy."
	Intercept    Responder = "http.intercept."
)

// Locate returns the place of the limiter that ctx is provisioning.
func (s *Survey) Locate(ctx caddy.Context, limiter caddyhttp.MiddlewareHandler) *Place {
	if s.places == nil {
		s.servers, s.places = map[*caddyhttp.Server]*server{}, map[caddyhttp.MiddlewareHandler]*Place{}
	}
	p := &Place{survey: s, server: new(server)}
	p.HandlesError = p.handlesError
	for _, ancestor := range ctx.Modules() { // unlike the tree, these lead through other modules' routes too
		if subroute, ok := ancestor.(*caddyhttp.Subroute); ok && subroute.Errors != nil {
			p.enclosingErrors = append(p.enclosingErrors, subroute.Errors)
		}
	}
	if config := serverOf(ctx); config != nil {
		s.servers[config] = cmp.Or(s.servers[config], p.server)
		p.server, p.AccessLogs = s.servers[config], config.Logs != nil
		p.TrustsForwardedFor = trustsForwardedFor(config)
	}
	s.places[limiter] = p
	return p
}

func (p *Place) surveyed() *Place {
	p.survey.built.Do(p.survey.build)
	return p
}

// build also works out what requests ask of a Place, so that they only read a field.
func (s *Survey) build() {
	for config, srv := range s.servers {
		b := builder{survey: s, named: config.NamedRoutes, built: map[string]routeList{}}
		routes, errors := b.routes(config.Routes), b.routes(errorRoutes(config.Errors))
		srv.routes = slices.Concat(routes, errors)
		srv.sites, srv.hasSite = sitesOf(routes)
		srv.errorSites, _ = sitesOf(errors)
		outermost := scope{mayBeRewritten: srv.routes.contains(rewrites)}
		lookAhead(routes, outermost)
		lookAhead(errors, outermost)
		findDeferredCaching(srv.sites)
	}
	// A limiter in another module's own routes could follow any other.
	hidden := slices.ContainsFunc(slices.Collect(maps.Values(s.places)), func(p *Place) bool { return !p.inTree })
	for _, p := range s.places {
		if hidden {
			p.meetsAnother = always
		}
		for _, config := range p.enclosingErrors {
			p.errorRoutes = append(p.errorRoutes, (&builder{survey: s}).routes(config.Routes)...)
		}
	}
}

// IsComplete reports whether Caddy has provisioned all the routes. It has not in a config that it rejects midway.
func (s *Survey) IsComplete() bool {
	s.built.Do(s.build)
	return !s.incomplete
}

func trustsForwardedFor(server *caddyhttp.Server) bool {
	// Caddy has cleared the exported field by now.
	proxies := reflect.ValueOf(server).Elem().FieldByName("trustedProxies")
	return proxies.IsValid() && !proxies.IsZero() && server.TrustedProxiesStrict == 0 &&
		slices.ContainsFunc(server.ClientIPHeaders, func(name string) bool { return strings.EqualFold(name, "X-Forwarded-For") })
}

// serverOf returns nil if the handler is provisioned outside a server.
func serverOf(ctx caddy.Context) *caddyhttp.Server {
	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return server
}
