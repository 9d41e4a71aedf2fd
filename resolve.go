package slidingratelimit

import (
	"cmp"
	"maps"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/http/httpguts"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/httplimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/meter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

const (
	maxPlans        = 10_000
	maxMaxEntries   = 10_000_000
	maxRepeatBans   = 7
	leastMaxBody    = 1 << 10
	defaultFairWait = 5000 // milliseconds
)

var zoneName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// definition is the checked config that all handlers of a zone have in common.
type definition struct {
	zone.Rules

	persist   persistence
	directory string // as config has it

	storeName string
	store     storeBlock // nil for a zone that counts in memory
}

// resolve checks the config and fills in the defaults. It reads nothing else,
// so it gives the same answer where a Caddyfile is adapted and where it runs.
func (h *Handler) resolve() (*definition, httplimit.Options, error) {
	var c setting.Checker
	if h.Zone != "" && !zoneName.MatchString(h.Zone) {
		c.Failf("zone", "%q is not a name; use 1 to 64 letters, digits, _ or -", h.Zone)
	}
	d := new(definition)
	h.resolveRates(&c, &d.Rules)
	h.resolvePlans(&c, &d.Rules)
	h.resolveTimezone(&c, &d.Rules)
	h.resolveKey(&c, &d.Rules)
	h.resolveCounting(&c, &d.Rules)
	h.resolveCosts(&c, &d.Rules)
	h.resolveBans(&c, &d.Rules)
	h.resolveFair(&c, &d.Rules)
	h.resolveStores(&c, d)
	h.resolveLease(&c, &d.Rules)
	options := h.resolveOptions(&c)
	// Such a zone's quota would tell a stranger how often an account's logins have failed.
	if c.Err == nil && h.Headers == nil && d.Count == limiter.CountStatus && key.BodyFields(d.Key.Placeholders()...) != nil {
		options.Styles = 0
	}
	h.resolveBody(&c, &d.Rules, &options)
	return d, options, c.Err
}

func (h *Handler) resolveRates(c *setting.Checker, r *zone.Rules) {
	var err error
	r.Algorithm, err = rate.ParseAlgorithm(cmp.Or(h.Algorithm, "log"))
	c.Check("algorithm", err)
	r.MaxEntries = c.Number("max_entries", h.MaxEntries, rate.DefaultMaxEntries, 1, maxMaxEntries)
	if h.MaxEntries != nil && r.Algorithm != algorithms.Log {
		c.Failf("max_entries", "the counter has no entries; remove it, or use algorithm log")
	}

	var own []algorithms.Window
	if h.Limit != nil || h.Window != "" {
		own = append(own, resolveWindow(c, "limit", "window", Rate{h.Limit, h.Window}))
	}
	r.Rates = resolveWindows(c, "rates", own, h.Rates)
	if len(r.Rates) == 0 {
		c.Failf("rates", "there is no rate; give one, as in 100/1m, or a limit and a window")
	}
	c.Check("rates", rate.CheckAlgorithm(r.Algorithm, r.Rates))
	if h.RateFrom != "" {
		r.RateFrom = c.Placeholder("rate_from", h.RateFrom)
	}
}

func (h *Handler) resolvePlans(c *setting.Checker, r *zone.Rules) {
	switch {
	case h.Plan == "" && len(h.Plans) == 0:
		return
	case h.Plan == "":
		c.Failf("plans", "nothing picks among them; set plan to a placeholder, such as {vars.plan}")
	case len(h.Plans) == 0:
		c.Failf("plan", "there are no plans to pick from; list each value with its rates")
	case len(h.Plans) > maxPlans:
		c.Failf("plan", "%d plans are too many; the most is %d", len(h.Plans), maxPlans)
	}
	r.PlanBy = c.Placeholder("plan", h.Plan)
	r.Plans = map[string][]algorithms.Window{}
	for _, name := range slices.Sorted(maps.Keys(h.Plans)) {
		plan := h.Plans[name]
		if plan.Unlimited == (len(plan.Rates) > 0) {
			c.Failf("plan "+name, "give it either rates or unlimited")
		}
		r.Plans[name] = resolveWindows(c, "plan "+name, nil, plan.Rates)
		c.Check("plan "+name, rate.CheckAlgorithm(r.Algorithm, r.Plans[name]))
	}
}

func (h *Handler) resolveTimezone(c *setting.Checker, r *zone.Rules) {
	if h.Timezone == "" {
		return
	}
	var err error
	r.Calendar, err = calendar.Of(h.Timezone)
	c.Check("timezone", err)
	switch {
	case r.Algorithm != algorithms.Log:
		c.Failf("timezone", "it is for calendar windows, which need the algorithm log; use that, or remove it")
	case r.RateFrom == "" && !slices.ContainsFunc(r.Sizes(), calendar.IsSize):
		c.Failf("timezone", "it has no effect on sliding windows; write a rate as in 5000/calendar-day, or remove it")
	}
}

func resolveWindows(c *setting.Checker, option string, windows []algorithms.Window, rates []Rate) []algorithms.Window {
	for _, r := range rates {
		windows = append(windows, resolveWindow(c, option, option, r))
	}
	if c.Err == nil {
		c.Check(option, rate.Sort(windows))
	}
	return windows
}

func resolveWindow(c *setting.Checker, limitOption, windowOption string, r Rate) algorithms.Window {
	limit := c.Number(limitOption, r.Limit, 0, 0, algorithms.MaxLimit)
	if r.Window == "" {
		c.Failf(limitOption, "the limit %d has no window; add one, as in window 1m", limit)
	}
	size, err := rate.ParseSize(string(r.Window))
	c.Check(windowOption, err)
	if r.Limit == nil {
		c.Failf(windowOption, "the window %s has no limit; add one, as in limit 100", r.Window)
	}
	return algorithms.Window{Limit: limit, Size: size}
}

func (h *Handler) resolveKey(c *setting.Checker, r *zone.Rules) {
	onMissing, err := key.ParseMissing(cmp.Or(h.OnMissingKey, string(key.MissingIP)))
	c.Check("on_missing_key", err)
	r.Key, err = key.Parse(cmp.Or(h.Key, map[bool]string{false: key.Default, true: "global"}[h.Fair != ""]), key.Options{
		IPv4Prefix:    int(c.Number("ipv4_prefix", h.IPv4Prefix, key.DefaultIPv4Prefix, 0, 32)),
		IPv6Prefix:    int(c.Number("ipv6_prefix", h.IPv6Prefix, key.DefaultIPv6Prefix, 0, 128)),
		OnMissing:     onMissing,
		IgnoreCase:    h.IgnoreCase && !h.IgnoreAccents,
		IgnoreAccents: h.IgnoreAccents,
		Show:          h.ShowKeys,
	})
	c.Check("key", err)
	if err == nil && (h.IgnoreCase || h.IgnoreAccents) && !r.Key.HasText() && h.Fair == "" {
		c.Failf(map[bool]string{true: "ignore_case", false: "ignore_accents"}[h.IgnoreCase], "it has no effect on the key %s; use a key such as {body.username}, or remove it", r.Key)
	}

	for _, entry := range h.Exempt {
		ranges := key.ParseRanges(entry)
		if ranges == nil {
			c.Failf("exempt", "%q is not an address; write 192.0.2.1, 10.0.0.0/8 or private_ranges", entry)
		}
		r.Exempt = append(r.Exempt, ranges...)
	}
	slices.SortFunc(r.Exempt, netip.Prefix.Compare)
}

func (h *Handler) resolveCosts(c *setting.Checker, r *zone.Rules) {
	if h.CostHeader != "" && !httpguts.ValidHeaderFieldName(h.CostHeader) {
		c.Failf("cost_header", "%q is not a header's name; write it bare, as in X-Cost", h.CostHeader)
	}
	r.CostHeader, r.LateCosts = http.CanonicalHeaderKey(h.CostHeader), h.CostHeader != "" || len(h.CostBody) > 0
	if len(h.CostBody) == 0 {
		return
	}
	if h.CostHeader != "" {
		c.Failf("cost_body", "it does not go with cost_header, since a request has one true cost; remove one of them")
	}
	var err error
	r.CostBody, err = meter.ParseFields(h.CostBody)
	c.Check("cost_body", err)
}

func (h *Handler) resolveBans(c *setting.Checker, r *zone.Rules) {
	last := c.Millis("ban", string(h.Ban), 0)
	if last > 0 {
		r.Bans = []int64{last}
	}
	switch {
	case len(h.RepeatBans) > 0 && h.Ban == "":
		c.Failf("repeat_bans", "there is no first ban; set ban too")
	case len(h.RepeatBans) > maxRepeatBans:
		c.Failf("ban", "%d durations are too many; the most is %d", 1+len(h.RepeatBans), 1+maxRepeatBans)
	}
	for _, duration := range h.RepeatBans {
		next := c.Millis("repeat_bans", string(duration), 0)
		if next < last {
			c.Failf("ban", "%q is shorter than the ban before it; list them from the shortest, or write one duration without a space, as in 1h30m", duration)
		}
		r.Bans, last = append(r.Bans, next), next
	}
}

func (h *Handler) resolveFair(c *setting.Checker, r *zone.Rules) {
	r.ByVisitors, r.Weight = strings.EqualFold(h.Fair, "visitors"), 1
	switch {
	case c.Err != nil || h.Fair == "" && h.Weight == "":
		return
	case h.Weight != "" && (h.Fair == "" || r.ByVisitors):
		c.Failf("weight", "it is for the values of a template, as in fair {header.X-Org}; add that, or remove it")
	case len(r.Key.Placeholders()) == 0 && (r.HasBans() || r.Count == limiter.CountAttempts):
		c.Failf("fair", "on a global key, ban and count attempts would punish everyone; put them in a zone of their own")
	case !r.ByVisitors && !strings.Contains(h.Fair, "{"):
		c.Failf("fair", "%q has no placeholder; write visitors, or a template such as {header.X-Org}", h.Fair)
	case strings.Contains(string(h.Weight), "{"):
		r.WeightBy = c.Placeholder("weight", string(h.Weight))
	case h.Weight != "":
		if r.Weight, _ = strconv.Atoi(string(h.Weight)); r.Weight < 1 || r.Weight > zone.MaxWeight {
			c.Failf("weight", "%q is not a whole number from 1 to %d, or a placeholder", h.Weight, zone.MaxWeight)
		}
	}
	r.MaxWait = cmp.Or(r.MaxWait, defaultFairWait)

	// Strangers are told apart by their addresses, and requests without a value are one flow.
	template, options := h.Fair, r.Key.Options
	if options.OnMissing = key.MissingShared; r.ByVisitors {
		template = key.Default
	}
	var err error
	r.Fair, err = key.Parse(template, options)
	c.Check("fair", err)
}

func (h *Handler) resolveBody(c *setting.Checker, r *zone.Rules, o *httplimit.Options) {
	o.MaxBody = c.Number("max_body", h.MaxBody, body.DefaultMax, leastMaxBody, body.LargestMax)
	switch {
	case c.Err != nil:
	case key.BodyFields(r.RateFrom) != nil:
		c.Failf("rate_from", "a client could write its own rates into the body; use plan %s to pick among yours", r.RateFrom)
	case key.BodyFields(r.WeightBy) != nil:
		c.Failf("weight", "a client could write its own weight into the body; use a placeholder that it cannot set")
	case key.BodyFields(r.ModeBy) != nil:
		c.Failf("mode", "a client could write observe into the body; use a placeholder that it cannot set")
	case h.MaxBody != nil && r.BodyFields(o.CostBy) == nil && r.MaxWait == 0:
		c.Failf("max_body", "it has no effect unless requests wait, or key, plan or cost reads a field such as {body.username}; to bound uploads, use Caddy's request_body")
	}
}

func (h *Handler) resolveCounting(c *setting.Checker, r *zone.Rules) {
	r.Count = setting.Keyword(c, "count", h.Count, limiter.CountPassed, limiter.CountAttempts, limiter.CountStatus)
	r.Statuses = slices.Sorted(slices.Values(h.CountStatus))
	switch {
	case r.Count == limiter.CountStatus && len(r.Statuses) == 0:
		c.Failf("count", "no status is listed; name those that count, such as 401 or 4xx (in JSON, in count_status)")
	case r.Count != limiter.CountStatus && len(r.Statuses) > 0:
		c.Failf("count_status", `it has no effect unless count is "status"; set that, or remove it`)
	}
	checkStatuses(c, "count", r.Statuses)
	h.resolveResetOn(c, r)

	if h.Reserve != nil && r.Count != limiter.CountStatus {
		c.Failf("reserve", "it has no effect unless the zone counts by status; add that, as in count status 404, or remove it")
	}
	r.NoReserve = h.Reserve != nil && !*h.Reserve

	r.MaxWait, r.Guard = c.Millis("max_wait", string(h.MaxWait), 0), queue.DefaultGuard
	if r.MaxWait > queue.LongestWait {
		c.Failf("max_wait", "%q is too long; the most is %s", h.MaxWait, rate.FormatDuration(queue.LongestWait))
	}
	if strings.Contains(h.Mode, "{") {
		r.ModeBy = c.Placeholder("mode", h.Mode)
	} else {
		r.Observe = setting.Keyword(c, "mode", h.Mode, "enforce", "observe") == "observe"
	}
}

func checkStatuses(c *setting.Checker, option string, statuses []int) {
	for _, status := range statuses {
		if (status < 1 || status > 5) && (status < 100 || status > 599) {
			c.Failf(option, "%d is not a status; use 100 to 599, or a class such as 4xx", status)
		}
	}
}

func (h *Handler) resolveResetOn(c *setting.Checker, r *zone.Rules) {
	r.ResetOn = slices.Sorted(slices.Values(h.ResetOn))
	checkStatuses(c, "reset_on", r.ResetOn)
	if len(r.ResetOn) > 0 && r.Count != limiter.CountStatus {
		c.Failf("reset_on", "it clears counted failures, so the zone must count by status; add that, as in count status 401, or remove it")
	}
	for status := 100; status <= 599; status++ {
		matches := func(listed int) bool { return caddyhttp.StatusCodeMatches(status, listed) }
		if slices.ContainsFunc(r.ResetOn, matches) && slices.ContainsFunc(r.Statuses, matches) {
			c.Failf("reset_on", "%d would both count as a failure and clear them; list only what a success gets, as in 302", status)
		}
	}
}

func (h *Handler) resolveStores(c *setting.Checker, d *definition) {
	cmp.Or(h.Memory, &Memory{}).check(c, d)
	d.OnError = setting.Keyword(c, "on_error", h.OnError, backend.OnErrorLocal, backend.OnErrorAllow, backend.OnErrorDeny)

	blocks := h.storeBlocks()
	switch names := slices.Sorted(maps.Keys(blocks)); {
	case len(names) > 1:
		c.Failf(names[0], "a zone has one shared store, and this one has %s too; remove one", names[1])
	case len(names) == 1:
		d.storeName, d.store = names[0], blocks[names[0]].check(c)
	}
}

// resolveLease checks a memory zone too, so that adding a store later breaks nothing.
func (h *Handler) resolveLease(c *setting.Checker, r *zone.Rules) {
	r.Lease = h.Lease
	switch {
	case !r.Lease:
	case r.HasBans():
		c.Failf("lease", "it does not go with ban, since leased quota that nobody has spent could start one; remove one of them")
	case r.Count != limiter.CountPassed:
		c.Failf("lease", "it does not go with count %s, for which the store must see every request; remove one of them", r.Count)
	case r.LateCosts:
		c.Failf("lease", "it does not go with %s, since a lease is charged before any cost is known; remove one of them",
			map[bool]string{true: "cost_header", false: "cost_body"}[r.CostBody == nil])
	case r.HasSlots():
		c.Failf("lease", "it does not go with a concurrent rate, for which the store must see every request; put that rate in a zone of its own")
	}
}

func (h *Handler) resolveOptions(c *setting.Checker) httplimit.Options {
	o := httplimit.Options{
		Cost:   1,
		Styles: headers.Default,
		Response: setting.Keyword(c, "response", h.Response, reply.Auto, reply.JSON, reply.Problem,
			reply.HTML, reply.OpenAI, reply.Error),
		Status: int(c.Number("status", h.Status, http.StatusTooManyRequests, 400, 599)),
		Jitter: h.Jitter,
	}
	var err error
	if strings.Contains(string(h.Cost), "{") {
		o.CostBy = c.Placeholder("cost", string(h.Cost))
	} else if h.Cost != "" {
		o.Cost, err = rate.ParseLimit(string(h.Cost))
		c.Check("cost", err)
	}
	if len(h.Headers) > 0 {
		o.Styles, err = headers.ParseStyles(h.Headers)
		c.Check("headers", err)
	} else if h.Headers != nil {
		c.Failf("headers", `an empty list could mean the default or none; remove it, or write ["off"]`)
	}
	if !(h.Jitter >= 0 && h.Jitter <= 1) {
		c.Failf("jitter", "%g is out of range; use 0 to 1, as in 0.2 for 20%%", h.Jitter)
	}
	return o
}
