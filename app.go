package slidingratelimit

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/httplimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// app holds one config's zones. It takes no config of its own: the first handler loads it, and it
// gives the handlers a common registry and a Start.
type app struct {
	out               telemetry.Output
	zones             map[string]*httplimit.Group
	definitions       map[string]*definition
	links             map[linkID]*shared.Store
	longWindows       map[*shared.Store]bool // whether any of the store's zones has a long window
	files             map[string]*zoneFiles  // by zone
	secret            *visitor.Secret        // nil unless a zone has fair visitors
	survey            routeinfo.Survey
	zoneNames         []string        // of all zones, once a usage handler has needed them
	derived           map[string]bool // the names derived from JSON, each with its matchers
	renamed           []renaming      // from Start until the config is sure to serve
	started, rejected bool
	releases          []func()
}

// CaddyModule returns the Caddy module information.
func (*app) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: moduleName, New: func() caddy.Module {
		return &app{
			zones: map[string]*httplimit.Group{}, definitions: map[string]*definition{},
			links: map[linkID]*shared.Store{}, longWindows: map[*shared.Store]bool{},
			files: map[string]*zoneFiles{}, derived: map[string]bool{},
		}
	}}
}

// runningApp returns the app of the config that is serving, or an empty app.
func runningApp() *app {
	if running, err := caddy.ActiveContext().AppIfConfigured(moduleName); err == nil {
		return running.(*app)
	}
	return new(app)
}

// Zone returns the zone with the given name, or nil.
func (a *app) Zone(name string) *zone.Zone {
	if group := a.zones[name]; group != nil {
		return group.Zone
	}
	return nil
}

// Names returns the names of all the zones, in order.
func (a *app) Names() []string { return slices.Sorted(maps.Keys(a.zones)) }

// join returns the zone with the given name, which the first handler defines.
func (a *app) join(ctx caddy.Context, name string, d *definition) (*httplimit.Group, error) {
	if z := a.zones[name]; z != nil {
		return z, d.conflict(name, a.definitions[name])
	}
	if a.out.Logger == nil {
		events, err := ctx.App("events")
		if err != nil {
			return nil, err
		}
		a.out = telemetry.Output{Logger: ctx.Logger(), Emit: emitter(ctx, events.(*caddyevents.App))}
		if err := events.(*caddyevents.App).Subscribe(&caddyevents.Subscription{Events: []string{"started", "stopping"}, Handlers: []caddyevents.Handler{a}}); err != nil {
			return nil, err
		}
	}
	z, err := a.newZone(name, d)
	if err != nil {
		return nil, err
	}
	if a.zones[name], a.definitions[name] = z, d; d.ByVisitors {
		z.Secret = a.secretFor(ctx, z.Zone)
	}
	if registry := ctx.GetMetricsRegistry(); registry != nil {
		err = registry.Register(z.Reporter)
	}
	return z, err
}

func (a *app) newZone(name string, d *definition) (*httplimit.Group, error) {
	r := zone.Resources{Output: a.out, Clock: clock.Node(), Store: "memory"}
	if d.store != nil {
		var err error
		r.Shared, r.Store, err = a.link(d)
		if err != nil {
			return nil, err
		}
		a.longWindows[r.Shared] = a.longWindows[r.Shared] || slices.ContainsFunc(d.Sizes(), store.IsLong)
	}
	var newState bool
	var newOverrides *override.Table
	id := stateID{name, d.Algorithm}
	sweeper := keep(a, sweeperID{}, limiter.NewSweeper, (*limiter.Sweeper).Close)
	r.State = keep(a, id, func() *limiter.State {
		state := limiter.NewState(r.Clock)
		sweeper.Add(state)
		newState = true
		return state
	}, sweeper.Remove)
	if r.Shared != nil {
		r.Overrides = keep(a, sharedOverridesID{id, r.Shared}, func() *override.Table {
			table := override.NewShared(r.Shared, shared.Keyspace{Zone: name, Algorithm: d.Algorithm}, r.Clock, r.State.Wake)
			if running := runningApp().zones[name]; running != nil {
				table.Inherit(running.Limiter.Overrides) // a store's block is often changed during an outage
			} else {
				newOverrides = table
			}
			return table
		}, (*override.Table).Close)
	} else {
		r.Overrides = keep(a, memoryOverridesID(name), func() *override.Table {
			newOverrides = override.New(r.Clock)
			return newOverrides
		}, nil)
	}
	if d.persist != persistOff {
		files, err := a.openFiles(name, d, r.State.Table)
		if err != nil {
			return nil, err
		}
		files.load(newState, newOverrides)
		a.files[name], r.SaveChange = files, files.saveChange
	}
	r.History = keep(a, historyID(name), func() *telemetry.History { return telemetry.NewHistory(name) }, nil)
	z := zone.New(name, &d.Rules, r)
	a.releases = append(a.releases, z.Close)
	return httplimit.NewGroup(z), nil
}

// link returns the one store that all zones with an equal block share.
func (a *app) link(d *definition) (s *shared.Store, description string, err error) {
	var host setting.Host
	description, open := d.store.prepare(&host)
	if host.Err != nil {
		return nil, "", host.Err
	}
	id := linkID(host.Digest(d.storeName + asJSON(d.store)))
	if a.links[id] == nil {
		a.links[id] = keep(a, id, open, (*shared.Store).Close)
		watcher := telemetry.NewStoreWatcher(a.out, description, clock.Node())
		a.releases = append(a.releases, watcher.Close, a.links[id].Subscribe(watcher))
	}
	return a.links[id], description, nil
}

// emitter emits in the background, because Caddy runs subscribers before it
// returns and a request must not wait for them.
func emitter(ctx caddy.Context, events *caddyevents.App) func(string, map[string]any) {
	return func(event string, data map[string]any) {
		go func() {
			if ctx.Err() == nil {
				events.Emit(ctx, event, data)
			}
		}()
	}
}

// Start runs only for a config that is to serve, never for caddy validate.
func (a *app) Start() error {
	if err := a.checkOrder((*routeinfo.Place).Findings); err != nil {
		return err
	}
	for _, name := range a.Names() {
		z, file := a.zones[name], zap.Skip()
		if a.files[name].expectsCounts() {
			file = zap.String("file", a.files[name].counts.Path())
		}
		a.out.Logger.Info("zone ready", zap.String("zone", name), zap.String("store", z.Store),
			zap.Stringer("algorithm", z.Algorithm), zap.Strings("rates", rate.FormatAll(z.Rates)), zap.Stringer("key", z.Key), file)
	}
	a.started = true
	a.warnOfTraps()
	a.warnOfInheritedCounts(runningApp())
	a.renamed = a.renamings(runningApp())
	for link, hasLongWindow := range a.longWindows {
		if link.Check(); hasLongWindow {
			link.CheckDisk()
		}
	}
	return nil
}

// CheckRoutes implements routeinfo.Checker. What it cannot yet know is left to Start.
func (a *app) CheckRoutes(ctx caddy.Context) error {
	found := a.survey.FindingsSoFar(ctx)
	return a.checkOrder(func(p *routeinfo.Place) *routeinfo.Findings { return found[p] })
}

func (a *app) checkOrder(findings func(*routeinfo.Place) *routeinfo.Findings) error {
	for _, name := range a.Names() {
		if err := a.zones[name].CheckOrder(findings); err != nil {
			a.rejected = true
			return fmt.Errorf("zone %s: %w", name, err)
		}
	}
	return nil
}

func (a *app) warnOfTraps() {
	for _, name := range a.Names() {
		a.zones[name].WarnOfTraps()
	}
}

// Handle receives Caddy's started and stopping events. Saving begins at started, because until then
// another app can still reject the config. On exit it saves early, because Caddy waits for running
// requests and a service manager may kill the process first.
func (a *app) Handle(_ context.Context, e caddy.Event) error {
	for name, z := range a.zones {
		switch files := a.files[name]; {
		case e.Name() == "started":
			hooks := override.Hooks{Changed: func() {}, Lost: z.StoreLostData}
			if files != nil {
				files.start(z.Zone, a.out.Logger)
				hooks.Changed = files.overrides.SaveSoon
			}
			z.Limiter.Overrides.Start(hooks)
		case files != nil && caddy.Exiting():
			files.saveSoon()
		}
	}
	if e.Name() == "started" {
		for _, r := range a.renamed {
			go r.carryBans()
		}
		a.renamed = nil
	}
	return nil
}

// Stop leaves all to Cleanup, which also runs for a config that never started.
func (*app) Stop() error { return nil }

// Cleanup releases this config's resources. A resource that the next config also uses lives on.
func (a *app) Cleanup() error {
	// This is the only call that caddy validate makes once the routes are whole.
	if !a.started && !a.rejected && a.releases != nil && a.survey.IsComplete() {
		a.warnOfTraps()
	}
	for _, release := range slices.Backward(a.releases) {
		release()
	}
	a.releases = nil
	return nil
}

// lasting holds what outlives a config, under keys of the types below.
var lasting = caddy.NewUsagePool()

type (
	linkID       [32]byte
	sweeperID    struct{}
	historyID    string
	directoryID  string
	countsFileID struct {
		directory string
		stateID
	}
	overridesFileID struct{ directory, zone string }
	stateID         struct {
		zone      string
		algorithm algorithms.Algorithm
	}
	memoryOverridesID string
	sharedOverridesID struct {
		stateID
		link *shared.Store
	}
)

type lastingValue[T any] struct {
	value   T
	destroy func(T)
}

func (v lastingValue[T]) Destruct() error {
	if v.destroy != nil {
		v.destroy(v.value)
	}
	return nil
}

// keep returns the value that other configs have under id, or creates it. destroy, which may be nil,
// runs once no config uses the value.
func keep[ID comparable, T any](a *app, id ID, create func() T, destroy func(T)) T {
	kept, _, _ := lasting.LoadOrNew(id, func() (caddy.Destructor, error) { return lastingValue[T]{create(), destroy}, nil })
	a.releases = append(a.releases, func() { _, _ = lasting.Delete(id) })
	return kept.(lastingValue[T]).value
}

var (
	_ caddy.App           = (*app)(nil)
	_ caddy.CleanerUpper  = (*app)(nil)
	_ caddyevents.Handler = (*app)(nil)
	_ routeinfo.Checker   = (*app)(nil)
)
