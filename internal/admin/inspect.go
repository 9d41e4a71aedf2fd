package admin

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

func inspect(z *zone.Zone, k key.Key, asked InspectRequest) (Usage, error) {
	usage := Usage{Zone: z.Name, Identity: identity(k), RateFrom: rateFrom(z), Windows: []WindowUsage{}}
	request := limiter.Request{Key: k.Digest, Client: k.Address().Addr(), Limits: z.Limits()}
	if asked.Plan == "" && z.PlanBy.IsAddress() && k.Address().IsValid() {
		asked.Plan = k.Address().Addr().String()
	}
	if plan, listed := z.ListedPlan(asked.Plan); listed && plan == nil {
		usage.Plan, request.Unlimited = asked.Plan, true
	} else if listed {
		usage.Plan, request.Limits = asked.Plan, plan.Limits
	}

	surveyed, err := z.Limiter.Survey(k.Digest, z.Limits())
	if err != nil {
		return Usage{}, storeFailed(z, err)
	}
	_ = z.Limiter.Overrides.Refresh() // on failure, show the overrides that this node has
	found, err := z.Limiter.Standing(&request)
	if err != nil {
		return Usage{}, storeFailed(z, err)
	}

	for i := range found.Rates() {
		w, s := found.Limits.Rate(i), found.Status(i)
		usage.Windows = append(usage.Windows, WindowUsage{&w.Limit, rate.FormatSize(w.Size), s.Used, &s.Remaining, new(headers.Seconds(s.Reset))})
	}
	for _, other := range surveyed {
		window := rate.FormatSize(other.Size)
		if !slices.ContainsFunc(usage.Windows, func(w WindowUsage) bool { return w.Window == window }) {
			usage.Windows = append(usage.Windows, WindowUsage{Window: window, Used: other.Used})
		}
	}
	usage.Unlimited, usage.Banned, usage.BanEndsIn = found.Limits == nil, found.Banned(), headers.Seconds(found.BanLeft)

	o := z.Limiter.Overrides.Of(k.Digest)
	if around := z.Limiter.Overrides.OfRangeAround(request.Client); around.Ban != nil {
		usage.BannedRange, usage.OperatorBan = around.Address.String(), new(termOf(around, around.Ban))
	}
	if o.Ban != nil {
		usage.OperatorBan = new(termOf(o, o.Ban))
	}
	if o.Grant != nil {
		usage.Grant = new(grantOf(o))
	}
	return usage, nil
}
