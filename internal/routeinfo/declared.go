package routeinfo

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// UnprovisionedZones returns at least the names of the zones whose handlers are still to be
// provisioned. Caddy keeps the JSON of those, and has no later step at which caddy
// validate could fail.
func UnprovisionedZones(ctx caddy.Context, handler string) []string {
	names := UnprovisionedZoneFields(ctx, handler)
	for i, field := range names {
		names[i], _, _ = strings.Cut(field, " ")
	}
	return names
}

// UnprovisionedZoneFields is UnprovisionedZones with any note that the Caddyfile adapter has put after a name and a space.
func UnprovisionedZoneFields(ctx caddy.Context, handler string) []string {
	if app := httpAppOf(ctx); app != nil {
		return zonesOf(app, handler)
	}
	return nil
}

// declaration is where a zone is named. Caddy provisions servers in any order, and a server's named routes too.
type declaration struct {
	server       *caddyhttp.Server
	inNamedRoute bool
}

// CouldHaveComeFirst reports whether a handler that names the zone is still to be
// provisioned, but could have come before the current one in another load of this config.
func (s *Survey) CouldHaveComeFirst(ctx caddy.Context, zone string) bool {
	app, server := httpAppOf(ctx), serverOf(ctx)
	if app == nil || server == nil {
		return false
	}
	if s.declared == nil {
		s.declared = map[string][]declaration{}
		for _, srv := range app.Servers {
			for _, name := range zonesOf([]caddyhttp.RouteList{srv.Routes, errorRoutes(srv.Errors)}, limiterModule) {
				s.declared[name] = append(s.declared[name], declaration{srv, false})
			}
			for _, name := range zonesOf(srv.NamedRoutes, limiterModule) {
				s.declared[name] = append(s.declared[name], declaration{srv, true})
			}
		}
	}
	return slices.ContainsFunc(s.declared[zone], func(d declaration) bool {
		return d.server != server || d.inNamedRoute && firstUnprovisioned(server.Routes, errorRoutes(server.Errors)) == nil
	})
}

func httpAppOf(ctx caddy.Context) *caddyhttp.App {
	for _, ancestor := range ctx.Modules() {
		if app, ok := ancestor.(*caddyhttp.App); ok {
			return app
		}
	}
	return nil
}

func zonesOf(config any, handler string) []string {
	var tree any
	text, _ := json.Marshal(config) // it came from JSON
	_ = json.Unmarshal(text, &tree)
	return zonesIn(tree, handler)
}

func zonesIn(tree any, handler string) (names []string) {
	switch node := tree.(type) {
	case []any:
		for _, child := range node {
			names = append(names, zonesIn(child, handler)...)
		}
	case map[string]any:
		if name, named := node["zone"].(string); named && node["handler"] == handler {
			return []string{name}
		}
		for _, child := range node {
			names = append(names, zonesIn(child, handler)...)
		}
	}
	return names
}
