package slidingratelimit

import (
	"net/http"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// liveZone is a zone's rules, joined to its counts.
type liveZone struct {
	*rules
	name     string
	store    string // a description without secrets
	limiter  *zone.Zone
	state    *zone.State
	reporter *telemetry.Reporter
	logger   *zap.Logger

	planOf, modeOf *lookup
	ownPlan        *plan
	byValue        map[string]*plan // nil means unlimited
}

type plan struct {
	limits *store.Limits
	policy *headers.Policy
}

func (a *app) newZone(name string, r *rules) (*liveZone, error) {
	storeConfig, err := r.shared()
	if err != nil {
		return nil, err
	}
	z := &liveZone{rules: r, name: name, store: "memory", logger: a.out.Logger.With(zap.String("zone", name))}
	z.state = hold(a, stateID{name, r.algorithm}, func() *zone.State { return zone.NewState(nodeClock()) }, (*zone.State).Close)
	history := hold(a, historyID(name), func() *telemetry.History { return telemetry.NewHistory(name) }, func(*telemetry.History) {})

	config := zone.Config{Count: r.count, Ban: r.ban, MaxBytes: r.maxBytes, OnError: r.onError, Observer: history}
	gauges := telemetry.Gauges{Memory: z.state.Table.Stats}
	if storeConfig != nil {
		config.Shared = a.link(storeConfig)
		a.releases = append(a.releases, config.Shared.Serve(z.sharedZone()))
		z.store, gauges.Up = storeConfig.description, z.storeUp
	}
	z.limiter = zone.New(config, z.state)
	z.reporter = telemetry.NewReporter(history, a.out, gauges, z.makePlans(), nodeClock())
	a.releases = append(a.releases, z.reporter.Close)

	r.key.Warn = func(message string) { z.logger.Warn(message) }
	for _, warning := range r.key.Warnings() {
		z.logger.Warn(warning)
	}
	if _, listed := r.plans["default"]; listed {
		z.logger.Warn("the plan named default is only for the value default; unlisted values get the zone's own rates")
	}
	z.planOf, z.modeOf = newLookup("plan", r.planBy, z.logger), newLookup("mode", r.modeBy, z.logger)
	return z, nil
}

func (z *liveZone) sharedZone() shared.Zone { return shared.Zone{Name: z.name, Algorithm: z.algorithm} }

func (z *liveZone) storeUp() bool {
	return z.limiter.Shared == nil || z.limiter.Shared.Up(z.sharedZone())
}

// makePlans returns the window sizes of all the plans that it makes.
func (z *liveZone) makePlans() (sizes []int64) {
	makePlan := func(windows []algorithms.Window) *plan {
		if len(windows) == 0 {
			return nil
		}
		for _, w := range windows {
			sizes = append(sizes, w.Size)
		}
		limits := &store.Limits{Zone: z.name, Algorithm: z.algorithm, Windows: windows, MaxEntries: z.maxEntries, NoBans: z.ban == 0}
		return &plan{limits, headers.NewPolicy(limits)}
	}
	z.ownPlan, z.byValue = makePlan(z.windows), map[string]*plan{}
	for value, windows := range z.plans {
		z.byValue[value] = makePlan(windows)
	}
	return sizes
}

// planFor returns nil for an unlimited request.
func (z *liveZone) planFor(repl *caddy.Replacer) *plan {
	if z.planOf != nil {
		if p, listed := z.byValue[z.planOf.value(repl)]; listed {
			return p
		}
	}
	return z.ownPlan
}

func (z *liveZone) observes(repl *caddy.Replacer) bool {
	return z.observe || z.modeOf != nil && z.modeOf.value(repl) == "observe"
}

// exempts does not trust the address of early data, which can be spoofed.
func (z *liveZone) exempts(r *http.Request, client netip.Addr) bool {
	return slices.ContainsFunc(z.exempt, func(p netip.Prefix) bool { return p.Contains(client) }) &&
		(r.TLS == nil || r.TLS.HandshakeComplete)
}

// settles reports whether a request's charge depends on its response.
func (z *liveZone) settles() bool { return z.count == zone.CountStatus || z.costHeader != "" }

func (z *liveZone) forAdmin() *admin.Zone {
	view := &admin.Zone{
		Store: z.store, Mode: z.modeText(), StoreUp: z.storeUp(),
		Template: z.key, Limiter: z.limiter, Table: z.state.Table, Reporter: z.reporter,
		Limits: z.ownPlan.limits, Plans: map[string]*store.Limits{},
	}
	for value, p := range z.byValue {
		if view.Plans[value] = nil; p != nil {
			view.Plans[value] = p.limits
		}
	}
	return view
}
