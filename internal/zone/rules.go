package zone

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/meter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Rules are the checked config that all handlers of a zone have in common.
type Rules struct {
	Algorithm  algorithms.Algorithm
	MaxEntries int64
	Rates      []algorithms.Window // any concurrent one comes last
	RateFrom   key.Placeholder
	Calendar   *calendar.Calendar
	PlanBy     key.Placeholder
	Plans      map[string][]algorithms.Window // no rates means unlimited

	Key    *key.Template
	Exempt []netip.Prefix

	// Fair is nil without the fair option. With ByVisitors it is for the requests that have no cookie.
	Fair       *key.Template
	ByVisitors bool
	Weight     int
	WeightBy   key.Placeholder

	limiter.Policy
	CostHeader string
	CostBody   *meter.Fields
	Statuses   []int
	ResetOn    []int
	Observe    bool
	ModeBy     key.Placeholder
}

// Sizes returns the size of every rate, the plans' too, once each and in order.
func (r *Rules) Sizes() []int64 {
	sizes := map[int64]bool{}
	for _, rates := range append(slices.Collect(maps.Values(r.Plans)), r.Rates) {
		for _, w := range rates {
			sizes[w.Size] = true
		}
	}
	return slices.Sorted(maps.Keys(sizes))
}

// BodyFields returns the body's fields that the key reads, followed by the fields of fair, plan and cost.
func (r *Rules) BodyFields(cost key.Placeholder) []*body.Field {
	return key.BodyFields(slices.Concat(r.Key.Placeholders(), r.Fair.Placeholders(), []key.Placeholder{r.PlanBy, cost})...)
}

// ReadsAddress reports whether a client's address decides its key, its plan or whether it is counted.
func (r *Rules) ReadsAddress() bool {
	return r.Key.ReadsClientIP() || r.PlanBy == key.ClientIP || len(r.Exempt) > 0 || r.Fair != nil && r.Fair.ReadsClientIP()
}

// HasSlots reports whether any rate is concurrent.
func (r *Rules) HasSlots() bool { return slices.Contains(r.Sizes(), store.Concurrent) }

// warnings returns what is legal, but probably not meant.
func (r *Rules) warnings() []string {
	warnings := r.Key.Warnings()
	if r.Fair != nil {
		warnings = append(warnings, r.Fair.Warnings()...)
	}
	if _, listed := r.Plans["default"]; listed {
		warnings = append(warnings, "the plan named default is only for the value default; unlisted values get the zone's own rates")
	}
	windows := slices.DeleteFunc(r.Sizes(), func(size int64) bool { return size == store.Concurrent })
	punishes := r.HasBans() && r.Count != limiter.CountStatus || r.Count == limiter.CountAttempts
	switch {
	case r.RateFrom != "": // its windows are unknown
	case len(windows) == 0:
		if r.HasBans() || r.Count != limiter.CountPassed || r.LateCosts {
			warnings = append(warnings, "ban, count, cost_header and cost_body apply to windows, and this zone has only concurrent rates; add one such as 100/1m, or remove them")
		}
	case punishes && r.Algorithm == algorithms.Log && r.MaxWait >= slices.Max(windows):
		warnings = append(warnings, "ban and count attempts apply to a request whose window has no room within max_wait, and max_wait is as long as every window; shorten it, or remove them")
	}
	return warnings
}

// FairText returns the fair option as config spells it.
func (r *Rules) FairText() string {
	switch {
	case r.ByVisitors:
		return "visitors"
	case r.Fair != nil:
		return r.Fair.String()
	}
	return ""
}

// ModeText returns the mode as config spells it.
func (r *Rules) ModeText() string {
	switch {
	case r.ModeBy != "":
		return r.ModeBy.String()
	case r.Observe:
		return "observe"
	}
	return "enforce"
}
