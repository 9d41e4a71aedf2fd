// Package httplimit holds HTTP requests to a zone's limits. serve.go has the way of a request.
package httplimit

import (
	"net/http"
	"slices"
	"strconv"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

const moduleName = "sliding_ratelimit"

// Group is a zone and the handlers that share it.
type Group struct {
	*zone.Zone
	Secret *visitor.Secret // for fair visitors

	handlers []*Handler
	hasCosts bool      // whether any handler has a cost above 1, or from a placeholder
	needs    bodyNeeds // of its usage handlers

	// followed is whether another zone can follow any of the handlers. It is known once all routes are.
	followed bool
	surveyed sync.Once

	warnCompressed, warnUnreported func()
}

// NewGroup returns a group with no handlers yet.
func NewGroup(z *zone.Zone) *Group {
	g := &Group{Zone: z}
	g.warnCompressed = sync.OnceFunc(func() {
		z.Logger.Warn("cost_body cannot read a compressed reply, which costs what was reserved; let the upstream see the request's Accept-Encoding: identity")
	})
	g.warnUnreported = sync.OnceFunc(func() {
		z.Logger.Warn("a whole reply had none of cost_body's fields, so it cost its reservation or its events; check the fields, and have the upstream report usage")
	})
	return g
}

func (g *Group) isFollowed() bool {
	g.surveyed.Do(func() { g.followed = slices.ContainsFunc(g.Places(), (*routeinfo.Place).Followed) })
	return g.followed
}

// Places returns where the group's handlers stand among the routes.
func (g *Group) Places() (places []*routeinfo.Place) {
	for _, h := range g.handlers {
		places = append(places, h.place)
	}
	return places
}

// Options are the checked config in which the handlers of one zone may differ.
type Options struct {
	Cost     int64
	CostBy   key.Placeholder
	MaxBody  int64
	Styles   headers.Styles
	Response reply.Format
	Status   int
	Jitter   float64
}

// Handler holds the requests of one route to a zone.
type Handler struct {
	zone    *Group
	options Options
	place   *routeinfo.Place
	costOf  *zone.Lookup
	needs   bodyNeeds

	judged sync.Once
	plain  bool // once judged
}

// NewHandler adds a handler at the given place. All are added before any serves.
func (g *Group) NewHandler(options Options, place *routeinfo.Place) *Handler {
	if (options.Cost != 1 || options.CostBy != "") && g.Sizes()[0] == store.Concurrent && g.RateFrom == "" {
		g.WarnOnce("cost applies to windows, and this zone has only concurrent rates, which count requests; add one such as 100/1m, or remove it")
	}
	g.hasCosts = g.hasCosts || options.Cost > 1 || options.CostBy != ""
	if options.MaxBody >= g.needs.most {
		g.needs = g.bodyNeeds(Options{MaxBody: options.MaxBody, Response: options.Response})
	}
	h := &Handler{zone: g, options: options, place: place, costOf: g.NewLookup("cost", options.CostBy), needs: g.bodyNeeds(options)}
	g.handlers = append(g.handlers, h)
	return h
}

func (h *Handler) cost(r *http.Request, from key.Values) int64 {
	if h.zone.CostBody.IsFree(r) {
		return 0
	}
	if h.costOf == nil {
		return h.options.Cost
	}
	return h.zone.ReadCost("cost", h.costOf.Value(from), 1)
}

func replacerOf(r *http.Request) *caddy.Replacer {
	return r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
}

func isInErrorRoute(r *http.Request) bool { return r.Context().Value(caddyhttp.ErrorCtxKey) != nil }

// isPastBackend reports whether the handler is met in the routes of a response. A named
// route may be invoked both there and elsewhere, so the response must be there too.
func (h *Handler) isPastBackend(r *http.Request) bool {
	if h.place.Responder() == "" {
		return false
	}
	status, _ := h.backendAnswer(r, "")
	return status != 0
}

// backendAnswer returns the status and one header of the response whose routes the handler is in.
func (h *Handler) backendAnswer(r *http.Request, header string) (status int, value string) {
	repl, prefix := replacerOf(r), string(h.place.Responder())
	code, _ := repl.GetString(prefix + "status_code")
	status, _ = strconv.Atoi(code)
	value, _ = repl.GetString(prefix + "header." + header)
	return status, value
}
