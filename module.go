// Package slidingratelimit is the Caddy module http.handlers.sliding_ratelimit:
// sliding-window rate limiting, in memory or shared over Redis or PostgreSQL.
package slidingratelimit

import (
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/cli"
)

// moduleName is the directive, the global option, and the last part of every module ID.
const moduleName = "sliding_ratelimit"

func init() {
	caddy.RegisterModule(new(Handler))
	caddy.RegisterModule(new(app))
	caddy.RegisterModule(adminAPI{})

	httpcaddyfile.RegisterDirective(moduleName, parseDirective)
	httpcaddyfile.RegisterGlobalOption(moduleName, parseGlobalOption)
	// Before authentication, so that failed logins count.
	httpcaddyfile.RegisterDirectiveOrder(moduleName, httpcaddyfile.Before, "basic_auth")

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
	defer func() {
		if err != nil && h.Zone != "" {
			err = fmt.Errorf("zone %s: %w", h.Zone, err)
		}
	}()
	rules, options, err := h.resolve()
	if err != nil {
		return err
	}
	name := h.Zone
	if name == "" {
		name = derivedName(rules, routeMatchers(ctx))
	}

	loaded, err := ctx.App(moduleName)
	if err != nil {
		return err
	}
	if h.zone, err = loaded.(*app).join(ctx, name, h.Zone != "", rules); err != nil {
		return err
	}
	h.options = options
	h.costOf = newLookup("cost", options.costBy, h.zone.logger)

	server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	h.accessLogs = server != nil && server.Logs != nil
	h.hasErrorRoutes = errorRoutesCheck(ctx, server)
	return nil
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ caddyfile.Unmarshaler       = (*Handler)(nil)
)
