// Package zone joins one config's rules for a set of keys to their counts. Handlers and
// the admin API both work through it.
package zone

import (
	"net/netip"
	"sync"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// Zone is one config's rules for a set of keys, joined to their counts.
type Zone struct {
	*Rules
	Name     string
	Store    string // a description without secrets
	Limiter  *limiter.Limiter
	Reporter *telemetry.Reporter
	Logger   *zap.Logger

	table                                *memory.Table
	shared                               *shared.Store
	planOf, ratesOf, modeOf, weightOf    *Lookup
	ownPlan                              *Plan
	byValue                              map[string]*Plan  // nil means unlimited
	byRange                              key.Ranges[*Plan] // the plans of byValue that name addresses
	dynamic                              dynamicPlans
	exempt                               key.Ranges[struct{}]
	badRates, badCosts, evictions, drops warningThrottle
	clock                                func() int64
	history                              *telemetry.History
	warned                               sync.Map // has each message as a key
	traffic                              traffic
	stopProbing                          func()
	saveChange                           func() error
}

// Resources are what a zone uses, and does not own.
type Resources struct {
	State     *limiter.State
	Overrides *override.Table
	History   *telemetry.History
	Output    telemetry.Output
	Clock     func() int64

	// Shared is nil for a zone that counts in memory. Store describes either.
	Shared *shared.Store
	Store  string

	// SaveChange saves what an operator has done. It is nil if the zone has no files.
	SaveChange func() error
}

// New returns a zone, and logs what is legal in its rules but probably not meant.
// Close it when the config is unloaded.
func New(name string, rules *Rules, r Resources) *Zone {
	z := &Zone{
		Rules: rules, Name: name, Store: r.Store, Logger: r.Output.Logger.With(zap.String("zone", name)),
		table: r.State.Table, shared: r.Shared, clock: r.Clock, history: r.History, saveChange: r.SaveChange,
	}
	var remote backend.SharedStore // a nil pointer would not make a nil interface
	if r.Shared != nil {
		remote = r.Shared
	}
	z.Limiter = limiter.New(z.Policy, r.State, r.Overrides, remote, limiter.Hooks{
		Hooks: backend.Hooks{Answered: r.History.StoreAnswered, Dropped: z.warnOfDrop, Banned: z.reportLateBan}, Evicted: z.warnOfEviction,
	})
	gauges := telemetry.Gauges{Memory: z.MemoryStats, Meters: z.CostBody != nil, Leases: z.Lease, Running: z.Limiter.Running, Slots: z.HasSlots() || z.RateFrom != ""}
	if z.Queues() {
		gauges.Waiting = z.Limiter.Waiting
	}
	if z.ByVisitors {
		gauges.WaitingIn = z.Limiter.WaitingIn
	}
	if r.Shared != nil {
		gauges.Up, gauges.Journal, z.stopProbing = z.StoreUp, r.State.Journal().Stats, r.Shared.Serve(z.keyspace())
	}
	z.Reporter = telemetry.NewReporter(r.History, r.Output, gauges, z.Sizes(), r.Clock)
	z.traffic.readsAddress = z.ReadsAddress()
	z.traffic.decidedBefore, _ = z.Reporter.Decisions()
	z.makePlans()
	for _, prefix := range z.Exempt {
		z.exempt.Insert(prefix, struct{}{})
	}

	z.Key.Warn = func(message string) { z.Logger.Warn(message) }
	for _, warning := range z.warnings() {
		z.Logger.Warn(warning)
	}
	z.planOf, z.modeOf, z.ratesOf = z.NewLookup("plan", z.PlanBy), z.NewLookup("mode", z.ModeBy), z.NewLookup("rate_from", z.RateFrom)
	if z.weightOf = z.NewLookup("weight", z.WeightBy); z.Fair != nil {
		z.Fair.Warn = z.Key.Warn
	}
	return z
}

// Close gives back the zone's leases, and lets go of its store and its log. Requests that
// are still running may go on.
func (z *Zone) Close() {
	z.Limiter.Close()
	z.Reporter.Close()
	if z.stopProbing != nil {
		z.stopProbing()
	}
}

// Overridden is called when an operator has changed a key on this node. It returns
// why a restart would undo the change, if the zone is in memory and its file has failed.
func (z *Zone) Overridden(key store.Key) (unsaved error) {
	z.Limiter.Reconsider(key)
	if z.saveChange == nil {
		return nil
	}
	if err := z.saveChange(); !z.IsShared() {
		return err
	}
	return nil
}

// StoreLostData reports that the zone's store has lost data since the given time.
func (z *Zone) StoreLostData(confirmed int64) {
	z.history.StoreLostData()
	z.shared.ReportLoss(confirmed, z.clock())
}

func (z *Zone) warnOfEviction() {
	if z.evictions.isDue(z.clock()) {
		z.Logger.Warn("the zone is at max_size, and forgets the keys that have used least; raise it in the memory block", zap.Int64("max_size", z.MaxBytes))
	}
}

func (z *Zone) warnOfDrop(cause error) {
	if z.drops.isDue(z.clock()) {
		z.Logger.Error("changes are dropped from the journal", zap.String("error", cause.Error()))
	}
}

func (z *Zone) reportLateBan(digest store.Key, address netip.Prefix, d decision.Decision) {
	z.Reporter.Banned(z.Observe, &d, new(z.Key.ForLog(key.Stored(digest, address))), address.Addr())
}

func (z *Zone) keyspace() shared.Keyspace {
	return shared.Keyspace{Zone: z.Name, Algorithm: z.Algorithm}
}

// IsShared reports whether the zone counts in a shared store.
func (z *Zone) IsShared() bool { return z.shared != nil }

// StoreUp reports whether the zone's own store decides, and not on_error.
func (z *Zone) StoreUp() bool { return z.shared == nil || z.shared.Up(z.keyspace()) }

// MemoryStats describes what this node holds of the zone.
func (z *Zone) MemoryStats() memory.Stats { return z.table.Stats() }

// IsPlain reports whether every request is held to one window, and counted in memory with nothing else to it.
func (z *Zone) IsPlain() bool {
	varies := z.planOf != nil || z.ratesOf != nil || z.modeOf != nil || len(z.Exempt) > 0
	return !varies && !z.Observe && len(z.Rates) == 1 && !z.HasSlots() && z.Limiter.IsPlain()
}

// Observes reports whether a request is only to be observed.
func (z *Zone) Observes(from key.Values) bool {
	return z.Observe || z.modeOf != nil && z.modeOf.Value(from) == "observe"
}

// Exempts reports whether a client passes uncounted.
func (z *Zone) Exempts(client netip.Addr) bool {
	_, listed := z.exempt.Of(client)
	return listed
}

// ExemptsAll reports whether every client in a range passes uncounted.
func (z *Zone) ExemptsAll(clients netip.Prefix) bool {
	_, listed := z.exempt.LookupPrefix(clients)
	return listed
}
