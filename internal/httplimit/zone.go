// Package httplimit holds requests to a zone's limits. serve.go has the way of a request.
package httplimit

import (
	"net/http"
	"net/netip"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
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

	logger                     *zap.Logger
	table                      *memory.Table
	planOf, ratesOf, modeOf    *lookup
	ownPlan                    *plan
	byValue                    map[string]*plan  // nil means unlimited
	byRange                    key.Ranges[*plan] // those of byValue that name addresses
	exempt                     key.Ranges[struct{}]
	needs                      bodyNeeds // of its usage handlers
	warnCompressed             func()
	warnUnreported             func()
	badRates, badCosts         occasional
	late                       latePlans
	clock                      func() int64
	stopProbing, saveOverrides func()

	gates      []*Gate
	refundable func() bool // whether another zone can follow any of them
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

	// SaveOverrides is nil unless they are kept in a file.
	SaveOverrides func()
}

// NewZone returns a zone, and logs what is legal in its rules but probably not meant.
// Close it when the config is unloaded.
func NewZone(name string, rules *Rules, r Resources) *Zone {
	z := &Zone{Rules: rules, Name: name, Store: r.Store, logger: r.Output.Logger.With(zap.String("zone", name)), table: r.State.Table, clock: r.Clock}
	z.saveOverrides = r.SaveOverrides
	z.Limiter = limiter.New(z.Policy, r.State, r.Shared, r.Overrides, r.History)
	z.refundable = sync.OnceValue(func() bool { return slices.ContainsFunc(z.Places(), (*routeinfo.Place).Followed) })
	gauges := telemetry.Gauges{Memory: z.MemoryStats, Leases: z.Lease, Running: z.Limiter.Running, Slots: z.HasSlots() || z.RateFrom != ""}
	if z.Queues() {
		gauges.Waiting = z.Limiter.Waiting
	}
	if r.Shared != nil {
		gauges.Up, z.stopProbing = z.StoreUp, r.Shared.Serve(z.keyspace())
	}
	z.Reporter = telemetry.NewReporter(r.History, r.Output, gauges, z.Sizes(), r.Clock)
	z.makePlans()
	for _, prefix := range z.Exempt {
		z.exempt.Insert(prefix, struct{}{})
	}
	z.warnCompressed = sync.OnceFunc(func() {
		z.logger.Warn("cost_body cannot read a compressed reply, which costs what was reserved; let the upstream see the request's Accept-Encoding: identity")
	})
	z.warnUnreported = sync.OnceFunc(func() {
		z.logger.Warn("a whole reply had none of cost_body's fields, so it cost its reservation or its events; check the fields, and have the upstream report usage")
	})

	z.Key.Warn = func(message string) { z.logger.Warn(message) }
	for _, warning := range z.warnings() {
		z.logger.Warn(warning)
	}
	z.planOf, z.modeOf = newLookup("plan", z.PlanBy, z.logger), newLookup("mode", z.ModeBy, z.logger)
	z.ratesOf = newLookup("rate_from", z.RateFrom, z.logger)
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

// Overridden is called when an operator has changed a key's ban or grant on this node.
func (z *Zone) Overridden(key store.Key) {
	z.Limiter.Reconsider(key)
	if z.saveOverrides != nil {
		z.saveOverrides()
	}
}

func (z *Zone) keyspace() shared.Keyspace {
	return shared.Keyspace{Zone: z.Name, Algorithm: z.Algorithm}
}

// StoreUp reports whether the zone's own store decides, and not on_error.
func (z *Zone) StoreUp() bool { return z.Limiter.Shared == nil || z.Limiter.Shared.Up(z.keyspace()) }

// MemoryStats describes what this node holds of the zone.
func (z *Zone) MemoryStats() memory.Stats { return z.table.Stats() }

func (z *Zone) observes(repl *caddy.Replacer) bool {
	return z.Observe || z.modeOf != nil && z.modeOf.value(repl) == "observe"
}

// exempts does not trust the address of early data, which can be spoofed.
func (z *Zone) exempts(r *http.Request, client netip.Addr) bool {
	if len(z.Exempt) == 0 {
		return false
	}
	_, listed := z.exempt.Of(client)
	return listed && (r.TLS == nil || r.TLS.HandshakeComplete)
}

// ExemptsAll reports whether every client in a range passes uncounted.
func (z *Zone) ExemptsAll(clients netip.Prefix) bool {
	_, listed := z.exempt.LookupPrefix(clients)
	return listed
}

// isListed reports whether count status or reset_on has a status. The client's leaving is none.
func isListed(statuses []int, status int) bool {
	return status != statusClientGone && slices.ContainsFunc(statuses, func(listed int) bool { return caddyhttp.StatusCodeMatches(status, listed) })
}
