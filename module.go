// Package slidingratelimit is the Caddy module http.handlers.sliding_ratelimit:
// sliding-window rate limiting, in memory or shared over Redis or PostgreSQL.
package slidingratelimit

import (
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/cli"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

func init() {
	caddy.RegisterModule(new(Handler))
	caddy.RegisterModule(new(UsageHandler))
	caddy.RegisterModule(new(app))
	caddy.RegisterModule(adminAPI{})
	caddy.RegisterModule(new(routeinfo.MatchOriginalPath))
	caddy.RegisterModule(routeinfo.CheckHandler{})

	httpcaddyfile.RegisterDirective(moduleName, parseDirective)
	httpcaddyfile.RegisterGlobalOption(moduleName, parseGlobalOption)
	// Before authentication, so that failed logins count.
	httpcaddyfile.RegisterDirectiveOrder(moduleName, httpcaddyfile.Before, "basic_auth")
	// The usage directive has no default order: it must follow authentication and precede the zones, whose
	// own default place is before authentication.
	httpcaddyfile.RegisterHandlerDirective(usageName, parseUsageDirective)

	caddycmd.RegisterCommand(cli.Command())
}

// CaddyModule returns the Caddy module information.
func (*Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers." + moduleName,
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision checks the config and joins its zone. It touches no network, and
// changes nothing that a running config can see.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	if err := checkImports(ctx, h.Zone); err != nil {
		return err
	}
	defer func() {
		if err != nil && h.Zone != "" {
			err = fmt.Errorf("zone %s: %w", h.Zone, err)
		}
	}()
	d, options, err := h.resolve()
	if err != nil {
		return err
	}
	loaded, err := ctx.App(moduleName)
	if err != nil {
		return err
	}
	a := loaded.(*app)
	name := h.Zone
	if name == "" {
		if name, err = a.nameFor(ctx, d); err != nil {
			return err
		}
	}
	group, err := a.join(ctx, name, d)
	if err != nil {
		return err
	}
	h.handler = group.NewHandler(options, a.survey.Locate(ctx, h))
	if group.ReadsHeaders() {
		routeinfo.CheckLater(ctx)
	}
	return nil
}

// ServeHTTP decides the request, and then refuses it or passes it on.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return h.handler.ServeHTTP(w, r, next)
}

// adminAPI serves /sliding_ratelimit/ on Caddy's admin endpoint.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api." + moduleName, New: func() caddy.Module { return adminAPI{} }}
}

// Routes looks zones up for each request, since Caddy sets up the admin
// endpoint before the config that it belongs to is known to be good.
func (adminAPI) Routes() []caddy.AdminRoute {
	return admin.Routes(func() admin.Zones { return runningApp() })
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ caddy.AdminRouter           = adminAPI{}
	_ caddyfile.Unmarshaler       = (*Handler)(nil)
)
