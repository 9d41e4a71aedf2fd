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
	servers   []*caddyhttp.Server
	places    []*Place
	walked    sync.Once
	simulated sync.Once
}

// Place is what the routes say about one limiter.
type Place struct {
	// AccessLogs is whether its server writes any.
	AccessLogs bool

	// HandlesError reports whether the error routes of a request's site handle a status.
	HandlesError func(r *http.Request, status int) bool

	survey    *Survey
	handler   caddyhttp.MiddlewareHandler
	reached   bool
	ahead     predicate // of another limiter
	responder Responder
	findings  *Findings

	deferredCaching []string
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
		AccessLogs: server != nil && server.Logs != nil, HandlesError: errorRoutesCheck(ctx, server),
		survey: s, handler: limiter,
	}
	s.places = append(s.places, p)
	return p
}

// IsComplete reports whether Caddy has provisioned all the routes. It has not in a config that it rejects midway.
func (s *Survey) IsComplete() bool {
	complete := true
	for _, server := range s.servers {
		sim := simulator{named: server.NamedRoutes}
		sim.visit(slices.Concat(server.Routes, errorRoutes(server.Errors)), nil, func(route *caddyhttp.Route, _ []caddyhttp.MatcherSets) {
			complete = complete && len(route.HandlersRaw) == 0
		})
	}
	return complete
}

// Followed reports whether any request can meet another limiter after this one, on
// its way to the backend. A no is certain.
func (p *Place) Followed() bool {
	p.survey.walked.Do(p.survey.walk)
	return p.ahead != nil
}

// MayMeetAnother reports whether this request may. A no is nearly certain: another
// module can change a request so that a later route matches after all.
func (p *Place) MayMeetAnother(r *http.Request) bool { return p.Followed() && p.ahead(r) }

// Responder returns the responder whose routes may lead here, or "" for none.
func (p *Place) Responder() Responder {
	p.survey.walked.Do(p.survey.walk)
	return p.responder
}

func (s *Survey) walk() {
	for _, server := range s.servers {
		w := walker{places: s.places, named: server.NamedRoutes, invoking: map[string]bool{}}
		w.routes(server.Routes, way{})
		w.routes(errorRoutes(server.Errors), way{})
		s.findDeferredCaching(server)
	}
	// Another module has routes of its own, so a limiter in them could follow any other.
	if slices.ContainsFunc(s.places, func(p *Place) bool { return !p.reached }) {
		for _, p := range s.places {
			p.ahead = always
		}
	}
}

// walker goes through one server's routes from the last to the first. Its methods
// return the predicate of a limiter inside what they walk.
type walker struct {
	places    []*Place
	named     map[string]*caddyhttp.Route
	invoking  map[string]bool
	rewriters int // how many it has met
}

// way is what is known of the surroundings of a route or handler.
type way struct {
	ahead     predicate // of a limiter after it
	responder Responder
}

func (w *walker) routes(routes caddyhttp.RouteList, outer way) predicate {
	// Of the routes in a group, such as a site's handle blocks, only one runs.
	later := map[string]predicate{}
	outside := func(group string) (f predicate) {
		for other, inOther := range later {
			if other != group || group == "" {
				f = either(f, inOther)
			}
		}
		return f
	}
	for _, route := range slices.Backward(routes) {
		var inside, after predicate
		if !route.Terminal {
			after = either(outside(route.Group), outer.ahead)
		}
		for _, handler := range slices.Backward(route.Handlers) {
			inside = either(w.handler(handler, way{either(inside, after), outer.responder}), inside)
		}
		later[route.Group] = behind(&route, inside, later[route.Group])
	}
	return outside("")
}

func (w *walker) handler(handler caddyhttp.MiddlewareHandler, outer way) predicate {
	switch h := handler.(type) {
	case *caddyhttp.Subroute:
		return either(w.routes(h.Routes, outer), w.routes(errorRoutes(h.Errors), outer))
	case *caddyhttp.Invoke:
		return w.invoke(h.Name, outer)
	case *reverseproxy.Handler:
		// These routes can go on to the next handler, as forward_auth's do.
		before := w.rewriters
		w.responses(h.HandleResponse, way{outer.ahead, ReverseProxy})
		if w.rewriters > before {
			return afterRewrite(outer)
		}
	case *intercept.Intercept:
		w.responses(h.HandleResponse, way{nil, Intercept})
	}
	if rewrites(handler) {
		w.rewriters++
		return afterRewrite(outer)
	}
	i := slices.IndexFunc(w.places, func(p *Place) bool { return p.handler == handler })
	if i < 0 {
		return nil
	}
	p := w.places[i]
	p.reached, p.ahead, p.responder = true, either(p.ahead, outer.ahead), cmp.Or(p.responder, outer.responder)
	return always
}

// afterRewrite gives up on the matchers ahead, which will see another request.
func afterRewrite(outer way) predicate {
	if outer.ahead == nil {
		return nil
	}
	return always
}

// responses are past the backend, so their limiters follow none that is before it.
func (w *walker) responses(handlers []caddyhttp.ResponseHandler, inner way) {
	for _, h := range handlers {
		w.routes(h.Routes, inner)
	}
}

func (w *walker) invoke(name string, outer way) predicate {
	route := w.named[name]
	switch {
	case route == nil:
		return nil
	case w.invoking[name]:
		return always // it invokes itself, and may come to a limiter again
	}
	w.invoking[name] = true
	defer delete(w.invoking, name)
	return w.routes(caddyhttp.RouteList{*route}, outer)
}
