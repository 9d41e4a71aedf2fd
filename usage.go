package slidingratelimit

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/httplimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

const usageName = moduleName + "_usage"

// UsageHandler answers a client with its own standing in some zones, as JSON. It finds the
// client's key and rates as each zone does, charges nothing, and answers a client
// that is limited or banned too.
//
// Put it after authentication, or a forged header would read another client's usage,
// and before the zones, or they would count and refuse the request.
type UsageHandler struct {
	// The names of the zones to report on, which the same config must have.
	Zones []string `json:"zones"`

	zones func() []*httplimit.Group
}

// CaddyModule returns the Caddy module information.
func (*UsageHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + usageName, New: func() caddy.Module { return new(UsageHandler) }}
}

// Provision checks that the zones exist.
func (u *UsageHandler) Provision(ctx caddy.Context) error {
	if err := u.checkNames(); err != nil {
		return err
	}
	loaded, err := ctx.App(moduleName)
	if err != nil {
		return err
	}
	a := loaded.(*app)
	if a.zoneNames == nil {
		a.zoneNames = slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(routeinfo.UnprovisionedZones(ctx, moduleName), maps.Keys(a.zones)))))
	}
	for _, name := range u.Zones {
		if !slices.Contains(a.zoneNames, name) {
			return fmt.Errorf("there is no zone %q; the zones are %q, and a limiter gets its name from its zone option", name, a.zoneNames)
		}
	}
	// The zones usually come later in the config.
	u.zones = sync.OnceValue(func() (zones []*httplimit.Group) {
		for _, name := range u.Zones {
			zones = append(zones, a.zones[name])
		}
		return zones
	})
	return nil
}

func (u *UsageHandler) checkNames() error {
	if len(u.Zones) == 0 {
		return errors.New("no zone is named; list those to report on")
	}
	for i, name := range u.Zones {
		if slices.Contains(u.Zones[:i], name) {
			return fmt.Errorf("the zone %q is named twice; keep one", name)
		}
	}
	return nil
}

// ReportsOn lets the check of routes find a handler that comes before its zone's authentication.
func (u *UsageHandler) ReportsOn(zone string) bool { return slices.Contains(u.Zones, zone) }

// ServeHTTP answers the request, and passes nothing on.
func (u *UsageHandler) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	return httplimit.ServeUsage(w, r, u.zones())
}

// UnmarshalCaddyfile reads the directive, which goes inside route:
//
//	sliding_ratelimit_usage [<matcher>] <zone>...
func (u *UsageHandler) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	u.Zones = d.RemainingArgs()
	if d.NextBlock(0) {
		return d.Err("it takes the names of zones, and no block")
	}
	if i := slices.IndexFunc(u.Zones, func(name string) bool { return !zoneName.MatchString(name) }); i >= 0 {
		return d.Errf("%q is not the name of a zone; write any matcher first, as in %s /usage api", u.Zones[i], usageName)
	}
	if err := u.checkNames(); err != nil {
		return d.WrapErr(err)
	}
	return nil
}

func parseUsageDirective(helper httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	u := new(UsageHandler)
	return u, u.UnmarshalCaddyfile(helper.Dispenser)
}

var (
	_ caddy.Provisioner           = (*UsageHandler)(nil)
	_ caddyhttp.MiddlewareHandler = (*UsageHandler)(nil)
	_ caddyfile.Unmarshaler       = (*UsageHandler)(nil)
	_ routeinfo.UsageHandler      = (*UsageHandler)(nil)
)
