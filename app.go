package slidingratelimit

import (
	"errors"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// testClock, if a test sets it, is the clock of every zone and store.
var testClock func() int64

// testPrelude keeps Redis from expiring keys by any other clock.
var testPrelude string

func nodeClock() func() int64 {
	if testClock != nil {
		return testClock
	}
	return memory.Clock
}

// app is one config's zones. It takes no config of its own: the first handler
// loads it, and it gives them a common registry and a Start.
type app struct {
	out      telemetry.Output
	zones    map[string]*liveZone
	links    map[linkID]*shared.Store
	releases []func()
}

// CaddyModule returns the Caddy module information.
func (*app) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: moduleName, New: func() caddy.Module {
		return &app{zones: map[string]*liveZone{}, links: map[linkID]*shared.Store{}}
	}}
}

// join returns the zone with the given name, which the first handler defines.
func (a *app) join(ctx caddy.Context, name string, named bool, r *rules) (*liveZone, error) {
	if z := a.zones[name]; z != nil {
		if !named {
			return nil, errors.New("two handlers without a zone have the same matcher, key, algorithm and windows, " +
				"so their counts cannot be told apart; give each a zone, or both the same one to share counts")
		}
		return z, r.conflict(name, z.rules)
	}
	if a.out.Logger == nil {
		events, err := ctx.App("events")
		if err != nil {
			return nil, err
		}
		a.out = telemetry.Output{Logger: ctx.Logger(), Emit: emitter(ctx, events.(*caddyevents.App))}
	}
	z, err := a.newZone(name, r)
	if err != nil {
		return nil, err
	}
	a.zones[name] = z
	if registry := ctx.GetMetricsRegistry(); registry != nil {
		err = registry.Register(z.reporter)
	}
	return z, err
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
	for _, name := range slices.Sorted(maps.Keys(a.zones)) {
		z := a.zones[name]
		a.out.Logger.Info("zone ready", zap.String("zone", name), zap.String("store", z.store),
			zap.Stringer("algorithm", z.algorithm), zap.Strings("rates", rate.FormatAll(z.windows)), zap.Stringer("key", z.key))
	}
	for _, link := range a.links {
		link.Check()
	}
	return nil
}

// Stop leaves all to Cleanup, which also runs for a config that never started.
func (*app) Stop() error { return nil }

// Cleanup lets go of what outlives this config if the next one uses it too.
func (a *app) Cleanup() error {
	for _, release := range slices.Backward(a.releases) {
		release()
	}
	a.releases = nil
	return nil
}

// lasting holds what outlives a config, under keys of the types below.
var lasting = caddy.NewUsagePool()

type (
	linkID    [32]byte
	historyID string
	stateID   struct {
		zone      string
		algorithm algorithms.Algorithm
	}
)

type lastingValue[T any] struct {
	value   T
	destroy func(T)
}

func (v lastingValue[T]) Destruct() error {
	v.destroy(v.value)
	return nil
}

// hold returns the value that other configs have under id, or creates it.
func hold[ID comparable, T any](a *app, id ID, create func() T, destroy func(T)) T {
	held, _, _ := lasting.LoadOrNew(id, func() (caddy.Destructor, error) { return lastingValue[T]{create(), destroy}, nil })
	a.releases = append(a.releases, func() { _, _ = lasting.Delete(id) })
	return held.(lastingValue[T]).value
}

// link returns the one store that all zones with this config share.
func (a *app) link(config *sharedStore) *shared.Store {
	id := linkID(config.id)
	if a.links[id] == nil {
		a.links[id] = hold(a, id, config.open, (*shared.Store).Close)
		watcher := telemetry.NewStoreWatcher(a.out, config.description, nodeClock())
		a.releases = append(a.releases, watcher.Close, a.links[id].Subscribe(watcher))
	}
	return a.links[id]
}

// adminAPI serves /sliding_ratelimit/ on Caddy's admin endpoint.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api." + moduleName, New: func() caddy.Module { return adminAPI{} }}
}

// Routes looks zones up for each request, since Caddy sets up the admin
// endpoint before the config that it belongs to is known to be good.
func (adminAPI) Routes() []caddy.AdminRoute {
	return admin.Routes(func() map[string]*admin.Zone {
		zones := map[string]*admin.Zone{}
		if running, err := caddy.ActiveContext().AppIfConfigured(moduleName); err == nil {
			for name, z := range running.(*app).zones {
				zones[name] = z.forAdmin()
			}
		}
		return zones
	})
}

var (
	_ caddy.App          = (*app)(nil)
	_ caddy.CleanerUpper = (*app)(nil)
	_ caddy.AdminRouter  = adminAPI{}
)
