package routeinfo

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// This file lets a check of a server's routes fail caddy validate, which calls no module once the
// routes are complete. Caddy provisions named routes last, so the check is added as a named route that
// nothing invokes.

const checkModule = limiterModule + "_check"

// CheckHandler runs the check of routes when it is provisioned. It has no use in a config.
type CheckHandler struct{}

// Checker is the app that a CheckHandler asks.
type Checker interface {
	CheckRoutes(ctx caddy.Context) error
}

// CaddyModule returns the Caddy module information.
func (CheckHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + checkModule, New: func() caddy.Module { return new(CheckHandler) }}
}

// Provision runs the check.
func (CheckHandler) Provision(ctx caddy.Context) error {
	app, err := ctx.App(limiterModule)
	if err != nil {
		return err
	}
	return app.(Checker).CheckRoutes(ctx)
}

// ServeHTTP passes the request on.
func (CheckHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}

// CheckLater has the Checker called after the routes of the server that ctx is provisioning.
// If ctx is in a named route, the Checker may not be called.
func CheckLater(ctx caddy.Context) {
	server := serverOf(ctx)
	if server == nil || server.NamedRoutes[checkModule] != nil {
		return
	}
	if server.NamedRoutes == nil {
		server.NamedRoutes = map[string]*caddyhttp.Route{}
	}
	server.NamedRoutes[checkModule] = &caddyhttp.Route{HandlersRaw: []json.RawMessage{fmt.Appendf(nil, `{"handler": %q}`, checkModule)}}
}

// FindingsSoFar returns the findings of the limiters in the server that ctx is provisioning, and
// leaves the Survey as it is. It returns nil if a named route that is still to come could change them.
func (s *Survey) FindingsSoFar(ctx caddy.Context) map[*Place]*Findings {
	config := serverOf(ctx)
	trial := &Survey{servers: map[*caddyhttp.Server]*server{config: new(server)}, places: map[caddyhttp.MiddlewareHandler]*Place{}}
	found := map[*Place]*Findings{}
	for limiter, p := range s.places {
		if p.server == s.servers[config] {
			trial.places[limiter] = &Place{survey: trial}
			found[p] = &trial.places[limiter].findings
		}
	}
	if !trial.IsComplete() {
		return nil
	}
	trial.simulate()
	return found
}
