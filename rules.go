package slidingratelimit

import (
	"cmp"
	"maps"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/http/httpguts"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

const (
	maxPlans      = 10_000
	maxMaxEntries = 10_000_000
)

var zoneName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// rules are the checked config that all handlers of a zone have in common.
type rules struct {
	algorithm  algorithms.Algorithm
	maxEntries int64
	windows    []algorithms.Window
	planBy     key.Placeholder
	plans      map[string][]algorithms.Window // no windows means unlimited

	key    *key.Template
	exempt []netip.Prefix

	costHeader string
	count      zone.Count
	statuses   []int
	ban        int64
	observe    bool
	modeBy     key.Placeholder

	stores
}

// options are the checked config in which handlers of one zone may differ.
type options struct {
	cost     int64
	costBy   key.Placeholder
	styles   headers.Styles
	response response
	status   int
	jitter   float64
}

// resolve checks the config and fills in the defaults. It reads nothing else,
// so it gives the same answer where a Caddyfile is adapted and where it runs.
func (h *Handler) resolve() (*rules, *options, error) {
	var c checker
	if h.Zone != "" && !zoneName.MatchString(h.Zone) {
		c.failf("zone", "%q is not a name; use 1 to 64 letters, digits, _ or -", h.Zone)
	}
	r := &rules{}
	h.resolveRates(&c, r)
	h.resolveKey(&c, r)
	h.resolveCounting(&c, r)
	r.stores = h.resolveStores(&c)
	o := h.resolveOptions(&c)
	return r, o, c.err
}

func (h *Handler) resolveRates(c *checker, r *rules) {
	var err error
	r.algorithm, err = rate.ParseAlgorithm(cmp.Or(h.Algorithm, "log"))
	c.check("algorithm", err)
	r.maxEntries = c.number("max_entries", h.MaxEntries, rate.DefaultMaxEntries, 1, maxMaxEntries)
	if h.MaxEntries != nil && r.algorithm != algorithms.Log {
		c.failf("max_entries", "the counter has no entries; remove it, or use algorithm log")
	}

	var own []algorithms.Window
	if h.Limit != nil || h.Window != "" {
		own = append(own, c.window("limit", "window", Rate{h.Limit, h.Window}))
	}
	if r.windows = c.windows("rates", own, h.Rates); len(r.windows) == 0 {
		c.failf("rates", "there is no rate; give one, as in 100/1m, or a limit and a window")
	}

	switch {
	case h.Plan == "" && len(h.Plans) == 0:
		return
	case h.Plan == "":
		c.failf("plans", "nothing picks among them; set plan to a placeholder, such as {vars.plan}")
	case len(h.Plans) == 0:
		c.failf("plan", "there are no plans to pick from; list each value with its rates")
	case len(h.Plans) > maxPlans:
		c.failf("plan", "%d plans are too many; the most is %d", len(h.Plans), maxPlans)
	}
	r.planBy = c.placeholder("plan", h.Plan)
	r.plans = map[string][]algorithms.Window{}
	for _, name := range slices.Sorted(maps.Keys(h.Plans)) {
		plan := h.Plans[name]
		if plan.Unlimited == (len(plan.Rates) > 0) {
			c.failf("plan "+name, "give it either rates or unlimited")
		}
		r.plans[name] = c.windows("plan "+name, nil, plan.Rates)
	}
}

func (c *checker) windows(option string, windows []algorithms.Window, rates []Rate) []algorithms.Window {
	for _, r := range rates {
		windows = append(windows, c.window(option, option, r))
	}
	if c.err == nil {
		c.check(option, rate.Sort(windows))
	}
	return windows
}

func (c *checker) window(limitOption, windowOption string, r Rate) algorithms.Window {
	limit := c.number(limitOption, r.Limit, 0, 0, algorithms.MaxLimit)
	if r.Window == "" {
		c.failf(limitOption, "the limit %d has no window; add one, as in window 1m", limit)
	}
	size, err := rate.ParseSize(string(r.Window))
	c.check(windowOption, err)
	if r.Limit == nil {
		c.failf(windowOption, "the window %s has no limit; add one, as in limit 100", r.Window)
	}
	return algorithms.Window{Limit: limit, Size: size}
}

func (h *Handler) resolveKey(c *checker, r *rules) {
	onMissing, err := key.ParseMissing(cmp.Or(h.OnMissingKey, string(key.MissingIP)))
	c.check("on_missing_key", err)
	r.key, err = key.Parse(cmp.Or(h.Key, key.Default), key.Options{
		IPv4Prefix: int(c.number("ipv4_prefix", h.IPv4Prefix, key.DefaultIPv4Prefix, 0, 32)),
		IPv6Prefix: int(c.number("ipv6_prefix", h.IPv6Prefix, key.DefaultIPv6Prefix, 0, 128)),
		OnMissing:  onMissing,
		Show:       h.ShowKeys,
	})
	c.check("key", err)

	for _, entry := range h.Exempt {
		ranges := []string{entry}
		if strings.EqualFold(entry, "private_ranges") {
			ranges = caddyhttp.PrivateRangesCIDR()
		}
		for _, text := range ranges {
			prefix, ok := key.ParseRange(text)
			if !ok {
				c.failf("exempt", "%q is not an address; write 192.0.2.1, 10.0.0.0/8 or private_ranges", text)
			}
			r.exempt = append(r.exempt, prefix)
		}
	}
	slices.SortFunc(r.exempt, netip.Prefix.Compare)
}

func (h *Handler) resolveCounting(c *checker, r *rules) {
	if h.CostHeader != "" && !httpguts.ValidHeaderFieldName(h.CostHeader) {
		c.failf("cost_header", "%q is not a header's name; write it bare, as in X-Cost", h.CostHeader)
	}
	r.costHeader = http.CanonicalHeaderKey(h.CostHeader)

	r.count = keyword(c, "count", h.Count, zone.CountPassed, zone.CountAttempts, zone.CountStatus)
	r.statuses = slices.Sorted(slices.Values(h.CountStatus))
	switch {
	case r.count == zone.CountStatus && len(r.statuses) == 0:
		c.failf("count", "no status is listed; name those that count, such as 401 or 4xx (in JSON, in count_status)")
	case r.count != zone.CountStatus && len(r.statuses) > 0:
		c.failf("count_status", `it has no effect unless count is "status"; set that, or remove it`)
	}
	for _, status := range r.statuses {
		if (status < 1 || status > 5) && (status < 100 || status > 599) {
			c.failf("count", "%d is not a status; use 100 to 599, or a class such as 4xx", status)
		}
	}

	r.ban = c.millis("ban", h.Ban, 0)
	if strings.Contains(h.Mode, "{") {
		r.modeBy = c.placeholder("mode", h.Mode)
	} else {
		r.observe = keyword(c, "mode", h.Mode, "enforce", "observe") == "observe"
	}
}

func (h *Handler) resolveOptions(c *checker) *options {
	o := &options{
		cost:     1,
		styles:   headers.Default,
		response: keyword(c, "response", h.Response, respondAuto, respondJSON, respondProblem, respondError),
		status:   int(c.number("status", h.Status, http.StatusTooManyRequests, 400, 599)),
		jitter:   h.Jitter,
	}
	var err error
	if strings.Contains(string(h.Cost), "{") {
		o.costBy = c.placeholder("cost", string(h.Cost))
	} else if h.Cost != "" {
		o.cost, err = rate.ParseLimit(string(h.Cost))
		c.check("cost", err)
	}
	if len(h.Headers) > 0 {
		o.styles, err = headers.ParseStyles(h.Headers)
		c.check("headers", err)
	} else if h.Headers != nil {
		c.failf("headers", `an empty list could mean the default or none; remove it, or write ["off"]`)
	}
	if !(h.Jitter >= 0 && h.Jitter <= 1) {
		c.failf("jitter", "%g is out of range; use 0 to 1, as in 0.2 for 20%%", h.Jitter)
	}
	return o
}
