package zone

import (
	"fmt"
	"maps"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Plan is the rates that a request is held to. A nil Plan is unlimited.
type Plan struct {
	Limits *store.Limits
	Policy *headers.Policy
}

func (z *Zone) newPlan(rates []algorithms.Window) *Plan {
	if len(rates) == 0 {
		return nil
	}
	limits := store.Limits{Zone: z.Name, Algorithm: z.Algorithm, Calendar: z.Calendar, MaxEntries: z.MaxEntries, NoBans: !z.HasBans()}.WithRates(rates)
	return &Plan{limits, headers.NewPolicy(limits)}
}

func (z *Zone) makePlans() {
	z.ownPlan, z.byValue = z.newPlan(z.Rates), map[string]*Plan{}
	for _, value := range slices.Sorted(maps.Keys(z.Plans)) {
		z.byValue[value] = z.newPlan(z.Plans[value])
		z.addRanges(value)
	}
	z.dynamic.configured = z.Sizes()
}

// addRanges lets a plan whose name is a range be picked by any address in it.
func (z *Zone) addRanges(value string) {
	ranges := key.ParseRanges(value)
	if ranges == nil && z.PlanBy.IsAddress() && value != "default" {
		z.Logger.Warn(fmt.Sprintf("plan reads an address, so the plan %q is never picked; write it as in 192.0.2.1, 10.0.0.0/8 or private_ranges", value))
	}
	for _, prefix := range ranges {
		if _, taken := z.byRange.Get(prefix); !taken {
			z.byRange.Insert(prefix, z.byValue[value])
		} else if len(ranges) == 1 {
			z.Logger.Warn(fmt.Sprintf("the plan %q is for the range %s, which another plan has; keep one of them", value, prefix))
		}
	}
}

// ListedPlan returns the plan that a value of plan picks, by its name or by a range.
func (z *Zone) ListedPlan(value string) (p *Plan, listed bool) {
	if p, listed = z.byValue[value]; listed || z.byRange.Size() == 0 {
		return p, listed
	}
	return z.byRange.Of(key.ParseAddress(value))
}

// PlanFor looks at rate_from, then at plan, and then at the zone's own rates.
func (z *Zone) PlanFor(from key.Values) *Plan {
	if z.ratesOf != nil {
		if p, stated := z.statedPlan(z.ratesOf.Value(from)); stated {
			return p
		}
	}
	if z.planOf != nil {
		if p, listed := z.ListedPlan(z.planOf.Value(from)); listed {
			return p
		}
	}
	return z.ownPlan
}

// Limits returns the limits of the zone's own rates.
func (z *Zone) Limits() *store.Limits { return z.ownPlan.Limits }

// OwnPlan returns the plan with the zone's own rates.
func (z *Zone) OwnPlan() *Plan { return z.ownPlan }
