package httplimit

import (
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
)

// Rules are the checked config that all gates of a zone have in common.
type Rules struct {
	Algorithm  algorithms.Algorithm
	MaxEntries int64
	Windows    []algorithms.Window
	PlanBy     key.Placeholder
	Plans      map[string][]algorithms.Window // no windows means unlimited

	Key    *key.Template
	Exempt []netip.Prefix

	limiter.Policy
	CostHeader string
	Statuses   []int
	Observe    bool
	ModeBy     key.Placeholder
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

// Options are the checked config in which the gates of one zone may differ.
type Options struct {
	Cost     int64
	CostBy   key.Placeholder
	Styles   headers.Styles
	Response Response
	Status   int
	Jitter   float64
}
