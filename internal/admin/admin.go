// Package admin is the API with which operators see who is limited, and act on a key.
package admin

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/dustin/go-humanize/english"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// Root is the path of the API.
const Root = "/sliding_ratelimit"

// ZonesPath and LivePath are the paths of the API's routes.
const ZonesPath, LivePath = Root + "/zones", Root + "/live"

// Zones gives access to the zones of one config.
type Zones interface {
	// Zone returns nil if there is none with that name.
	Zone(name string) *zone.Zone

	// Names returns the zones' names, in order.
	Names() []string
}

// Routes returns the API over the zones that the function finds running.
func Routes(zones func() Zones) []caddy.AdminRoute {
	return []caddy.AdminRoute{{
		Pattern: Root + "/",
		Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error { return serve(w, r, zones()) }),
	}}
}

func failf(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

// zoneHandler serves a request about one zone.
type zoneHandler func(http.ResponseWriter, *http.Request, *zone.Zone) error

var zoneRoutes = map[string]struct {
	method string
	serve  zoneHandler
}{
	"top":          {http.MethodGet, top},
	"bans":         {http.MethodGet, scanning(bans)},
	"grants":       {http.MethodGet, scanning(grants)},
	"inspect":      {http.MethodPost, withKey(inspect)},
	"reset":        {http.MethodPost, withKey(reset)},
	"ban":          {http.MethodPost, withKey(ban)},
	"unban":        {http.MethodPost, withKey(unban)},
	"ban-ranges":   {http.MethodPost, withRanges(banRanges)},
	"unban-ranges": {http.MethodPost, withRanges(unbanRanges)},
	"grant":        {http.MethodPost, withKey(grant)},
	"revoke":       {http.MethodPost, withKey(revoke)},
}

func serve(w http.ResponseWriter, r *http.Request, zones Zones) error {
	rest, _ := strings.CutPrefix(strings.TrimSuffix(r.URL.Path, "/"), ZonesPath)
	switch {
	case (rest == "" || rest == LivePath) && r.Method != http.MethodGet:
		return wrongMethod(w, http.MethodGet)
	case rest == "":
		return writeJSON(w, list(zones))
	case rest == LivePath:
		return sample(w, r, zones)
	}
	parts := strings.Split(rest, "/")
	if len(parts) == 3 && parts[0] == "" {
		switch z, route := zones.Zone(parts[1]), zoneRoutes[parts[2]]; {
		case z == nil:
			return noSuchZone(parts[1], zones)
		case r.Method == route.method:
			return route.serve(w, r, z)
		case route.serve != nil:
			return wrongMethod(w, route.method)
		}
	}
	return failf(http.StatusNotFound, "there is no such route; use %s, or %[1]s/<zone>/ and %s",
		ZonesPath, english.WordSeries(slices.Sorted(maps.Keys(zoneRoutes)), "or"))
}

func noSuchZone(name string, zones Zones) error {
	return failf(http.StatusNotFound, "there is no zone %q; the zones are %q", name, zones.Names())
}

func wrongMethod(w http.ResponseWriter, method string) error {
	w.Header().Set("Allow", method)
	return failf(http.StatusMethodNotAllowed, "this route takes %s", method)
}

func writeJSON[Reply any](w http.ResponseWriter, reply Reply) error {
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(reply)
}

func storeFailed(z *zone.Zone, err error) error {
	return failf(http.StatusServiceUnavailable, "asking %s: %w", z.Store, err)
}

func list(zones Zones) []ZoneInfo {
	infos := []ZoneInfo{}
	for _, name := range zones.Names() {
		z := zones.Zone(name)
		stats := z.MemoryStats()
		info := ZoneInfo{
			Name: name, Algorithm: z.Algorithm.String(), Key: z.Key.String(), Rates: rates(z.Rates), Plans: map[string][]Rate{},
			RateFrom: rateFrom(z), Mode: z.ModeText(), Store: z.Store, StoreUp: z.StoreUp(), Keys: stats.Keys, Bytes: stats.Bytes,
			MissingKeys: z.Reporter.MissingKeys(),
		}
		info.Decided, info.Refused = z.Reporter.Decisions()
		for value, windows := range z.Plans {
			info.Plans[value] = rates(windows)
		}
		if z.Calendar != nil {
			info.Timezone = z.Calendar.String()
		}
		infos = append(infos, info)
	}
	return infos
}

func rates(windows []algorithms.Window) []Rate {
	list := []Rate{}
	for _, w := range windows {
		list = append(list, Rate{Limit: w.Limit, Window: rate.FormatSize(w.Size)})
	}
	return list
}

func identity(k key.Key) Identity { return Identity{Key: k.String(), Fingerprint: k.Digest.String()} }

func rateFrom(z *zone.Zone) string {
	if z.RateFrom == "" {
		return ""
	}
	return z.RateFrom.String()
}
