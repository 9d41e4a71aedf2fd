package reply

import (
	"net/http"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// Usage is what a client is told of itself. Durations are whole seconds, rounded up.
type Usage struct {
	Zones []ZoneUsage `json:"zones"`
}

// ZoneUsage is the client's standing in one zone.
type ZoneUsage struct {
	Zone      string        `json:"zone"`
	Unlimited bool          `json:"unlimited"`
	Banned    bool          `json:"banned"`
	Windows   []WindowUsage `json:"windows"`
}

// WindowUsage is its standing under one rate.
type WindowUsage struct {
	Limit     int64  `json:"limit"`
	Window    string `json:"window"`
	Used      int64  `json:"used"`
	Remaining int64  `json:"remaining"`
	Reset     int64  `json:"reset"`
}

// Add lists a zone. A decision with no rates is that of an unlimited client.
func (u *Usage) Add(zone string, d decision.Decision, banned bool) {
	usage := ZoneUsage{Zone: zone, Unlimited: d.Rates() == 0, Banned: banned, Windows: []WindowUsage{}}
	for i := range d.Rates() {
		w, s := d.Limits.Rate(i), d.Status(i)
		usage.Windows = append(usage.Windows, WindowUsage{w.Limit, rate.FormatSize(w.Size), s.Used, s.Remaining, headers.Seconds(s.Reset)})
	}
	u.Zones = append(u.Zones, usage)
}

// Write sends the usage as JSON.
func (u *Usage) Write(w http.ResponseWriter) error {
	forbidCaching(w.Header())
	return writeJSON(w, http.StatusOK, "application/json", u)
}
