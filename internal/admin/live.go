package admin

import (
	"cmp"
	"net/http"
	"strconv"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
)

const longestSample = 60 // seconds

func sample(w http.ResponseWriter, r *http.Request, zones Zones) error {
	query := r.URL.Query()
	limit, err := limitOf(r, DefaultTop, 1)
	seconds, _ := strconv.Atoi(cmp.Or(query.Get("seconds"), "2"))
	switch name := query.Get("zone"); {
	case err != nil:
		return err
	case seconds < 1 || seconds > longestSample:
		return failf(http.StatusBadRequest, "seconds must be a whole number from 1 to %d", longestSample)
	case name != "" && zones.Zone(name) == nil:
		return noSuchZone(name, zones)
	}
	found, err := live.Take(r.Context(), query.Get("zone"), time.Duration(seconds)*time.Second, limit)
	if err != nil {
		return failf(http.StatusServiceUnavailable, "%w", err)
	}
	return writeJSON(w, found)
}
