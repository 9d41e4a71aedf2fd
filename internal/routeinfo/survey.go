package routeinfo

import (
	"cmp"
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Survey knows where one config's limiters stand, and which can follow which. It
// walks the routes on first need, since they are complete only after the last
// handler has been provisioned.
type Survey struct {
	servers []*caddyhttp.Server
	places  []*Place
	walked  sync.Once
}

// Place is what the routes say about one limiter.
type Place struct {
	// AccessLogs is whether its server writes any.
	AccessLogs bool

	// HasErrorRoutes reports whether a request's site has error routes.
	HasErrorRoutes func(*http.Request) bool

	survey            *Survey
	handler           caddyhttp.MiddlewareHandler
	reached, followed bool
	responder         Responder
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
	server := serverOf(ctx)
	if server != nil && !slices.Contains(s.servers, server) {
		s.servers = append(s.servers, server)
	}
	p := &Place{
		AccessLogs: server != nil && server.Logs != nil, HasErrorRoutes: errorRoutesCheck(ctx, server),
		survey: s, handler: limiter,
	}
	s.places = append(s.places, p)
	return p
}

// Followed reports whether a request may meet another limiter after this one, on its
// way to the backend. It takes every matcher to match, so a no is certain.
func (p *Place) Followed() bool {
	p.survey.walked.Do(p.survey.walk)
	return p.followed
}

// Responder returns the responder whose routes may lead here, or "" for none.
func (p *Place) Responder() Responder {
	p.survey.walked.Do(p.survey.walk)
	return p.responder
}

func (s *Survey) walk() {
	for _, server := range s.servers {
		w := walker{places: s.places, named: server.NamedRoutes, invoked: map[invocation]bool{}}
		w.routes(server.Routes, way{})
		w.routes(errorRoutes(server.Errors), way{})
	}
	// Another module has routes of its own, so a limiter in them could follow any other.
	if slices.ContainsFunc(s.places, func(p *Place) bool { return !p.reached }) {
		for _, p := range s.places {
			p.followed = true
		}
	}
}

// walker goes through one server's routes from the last to the first. Its methods
// report whether they found a limiter.
type walker struct {
	places  []*Place
	named   map[string]*caddyhttp.Route
	invoked map[invocation]bool
}

// way is what is known of the surroundings of a route or handler.
type way struct {
	followed  bool // a limiter may come after it
	responder Responder
}

type invocation struct {
	name string
	way
}

func (w *walker) routes(routes caddyhttp.RouteList, outer way) (found bool) {
	later := map[string]bool{} // the groups of the later routes that have a limiter
	for _, route := range slices.Backward(routes) {
		// Of the routes in a group, such as a site's handle blocks, only one runs.
		rivals := len(later)
		if route.Group != "" && later[route.Group] {
			rivals--
		}
		inner := outer
		inner.followed = !route.Terminal && (outer.followed || rivals > 0)
		for _, handler := range slices.Backward(route.Handlers) {
			if w.handler(handler, inner) {
				later[route.Group], inner.followed = true, true
			}
		}
	}
	return len(later) > 0
}

func (w *walker) handler(handler caddyhttp.MiddlewareHandler, outer way) (found bool) {
	switch h := handler.(type) {
	case *caddyhttp.Subroute:
		inErrors := w.routes(errorRoutes(h.Errors), outer)
		return w.routes(h.Routes, outer) || inErrors
	case *caddyhttp.Invoke:
		return w.invoke(invocation{h.Name, outer})
	case *reverseproxy.Handler:
		w.responses(h.HandleResponse, way{outer.followed, ReverseProxy})
		return false
	case *intercept.Intercept:
		w.responses(h.HandleResponse, way{false, Intercept})
		return false
	}
	i := slices.IndexFunc(w.places, func(p *Place) bool { return p.handler == handler })
	if i < 0 {
		return false
	}
	p := w.places[i]
	p.reached, p.followed, p.responder = true, p.followed || outer.followed, cmp.Or(p.responder, outer.responder)
	return true
}

// responses are past the backend, so their limiters follow none that is before it.
func (w *walker) responses(handlers []caddyhttp.ResponseHandler, inner way) {
	for _, h := range handlers {
		w.routes(h.Routes, inner)
	}
}

func (w *walker) invoke(call invocation) (found bool) {
	found, seen := w.invoked[call]
	if route := w.named[call.name]; !seen && route != nil {
		w.invoked[call] = true // what a route that invokes itself is taken to find
		found = w.routes(caddyhttp.RouteList{*route}, call.way)
		w.invoked[call] = found
	}
	return found
}
