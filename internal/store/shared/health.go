package shared

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// health is which zones each shard can decide. Only probes change it; a failed
// call merely starts them. So nothing that is wrong with one key or one client
// can take a store down, and no request is spent to find out whether it is back.
type health struct {
	// zones counts the configs that have each zone.
	zones map[Keyspace]int

	// checks has the shards that are being probed.
	checks map[string]*healthCheck

	// ended has the end of each shard's last outage, for some zones at least.
	ended map[string]time.Time
}

// healthCheck lasts from a shard's first failed call, or from Check, until all is well.
type healthCheck struct {
	failures  map[Keyspace]failure
	unchecked map[Keyspace]store.Key // the zones to probe although no call has failed
	outage    *outage                // nil until probes fail
}

// failure is a reason to probe a zone, on the server that holds key.
type failure struct {
	zone  Keyspace
	key   store.Key
	cause error // nil for an unchecked zone
}

// outage never changes once a health check has it.
type outage struct {
	began time.Time

	// down is nil if every zone is down. A zone that a reload adds then does not
	// wait for a store that is known to be down.
	down probeErrors

	// zone and key are from the call that failed first.
	zone Keyspace
	key  store.Key

	full bool // the server only lacks room
}

func newHealth() health {
	return health{zones: map[Keyspace]int{}, checks: map[string]*healthCheck{}, ended: map[string]time.Time{}}
}

func (o *outage) covers(zone Keyspace) bool {
	return o != nil && (o.down == nil || o.down[zone] != nil)
}

func (h *healthCheck) covers(zone Keyspace) bool { return h != nil && h.outage.covers(zone) }

// isDownFor lets operators' calls through to a server that is full, since they may be what frees it.
func (h *health) isDownFor(shard string, op *store.Op) bool {
	check := h.checks[shard]
	if !check.covers(KeyspaceOf(op.Limits)) {
		return false
	}
	return !check.outage.full || op.Kind != store.Reset && op.Kind != store.Metadata && op.Kind != store.Survey
}

// Serve says that a config has the zone, so that probes test it too.
func (s *Store) Serve(zone Keyspace) (cancel func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.health.zones[zone]++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.health.zones[zone]--
		if s.health.zones[zone] == 0 {
			delete(s.health.zones, zone)
		}
	}
}

// Up reports whether every shard is asked to decide the zone.
func (s *Store) Up(zone Keyspace) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.health.checks {
		if h.covers(zone) {
			return false
		}
	}
	return true
}

// SinceOutage returns how long ago the shard that holds key last came back. That is centuries if it was never down.
func (s *Store) SinceOutage(key store.Key) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session == nil {
		return never
	}
	return s.Clock.Now().Sub(s.health.ended[s.session.backend.Route(key)])
}

// Check probes every zone on every shard, in the background.
func (s *Store) Check() {
	zones := s.servedZones()
	go func() {
		backend := s.backendToProbe()
		if backend == nil {
			return
		}
		shards := backend.Shards()
		if len(shards) == 0 && len(zones) > 0 {
			// A Cluster's shards are known once it has been asked something.
			if s.probe(zones[0], store.Key{}) != nil {
				s.addUnchecked(zones, store.Key{})
			}
			shards = backend.Shards()
		}
		for _, key := range shards {
			s.addUnchecked(zones, key)
		}
	}()
}

func (s *Store) servedZones() []Keyspace {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.AppendSeq(make([]Keyspace, 0, len(s.health.zones)), maps.Keys(s.health.zones))
}

// checkOf returns the health check of the shard that holds key, and starts it if need
// be. It returns nil if the store is closed, and needs the store's lock.
func (s *Store) checkOf(key store.Key) *healthCheck {
	if s.closed() {
		return nil
	}
	shard := s.openSession().backend.Route(key)
	h := s.health.checks[shard]
	if h == nil {
		h = &healthCheck{failures: map[Keyspace]failure{}, unchecked: map[Keyspace]store.Key{}}
		s.health.checks[shard] = h
		go s.runHealthCheck(shard, h)
	}
	return h
}

// recordFailure keeps a zone's first failure until the zone is probed.
func (s *Store) recordFailure(f failure) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.checkOf(f.key); h != nil && !h.covers(f.zone) && h.failures[f.zone].cause == nil {
		h.failures[f.zone] = f
	}
}

func (s *Store) addUnchecked(zones []Keyspace, key store.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h := s.checkOf(key); h != nil {
		h.addUnchecked(zones, key)
	}
}

func (h *healthCheck) addUnchecked(zones []Keyspace, key store.Key) {
	for _, zone := range zones {
		if !h.covers(zone) {
			h.unchecked[zone] = key
		}
	}
}

// nextGroup returns the zones to probe next, with failed calls first. It ends a health
// check that has no work left.
func (s *Store) nextGroup(shard string, h *healthCheck) (group []failure, o *outage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	take := func(f failure) (full bool) {
		delete(h.failures, f.zone)
		delete(h.unchecked, f.zone)
		group = append(group, f)
		return len(group) == groupSize
	}
	for _, f := range h.failures {
		if take(f) {
			return group, h.outage
		}
	}
	for zone, key := range h.unchecked {
		if take(failure{zone: zone, key: key}) {
			break
		}
	}
	if len(group) == 0 && h.outage == nil {
		delete(s.health.checks, shard)
	}
	return group, h.outage
}

// beginOutage replaces any smaller outage. The zones in checked need no other probe.
func (s *Store) beginOutage(shard string, h *healthCheck, o *outage, cause error, checked []Keyspace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h.outage = o
	for _, zone := range checked {
		delete(h.unchecked, zone)
	}
	// The outage accounts for the failures of its zones.
	maps.DeleteFunc(h.failures, func(zone Keyspace, _ failure) bool { return o.covers(zone) })
	maps.DeleteFunc(h.unchecked, func(zone Keyspace, _ store.Key) bool { return o.covers(zone) })
	if o.down == nil && s.session != nil {
		s.session.pipeline(shard).hangUp(cause)
	}
}

// endOutage brings every zone up but stillDown. The unchecked zones come up without a
// probe, and get it afterwards.
func (s *Store) endOutage(shard string, h *healthCheck, stillDown probeErrors, unchecked []Keyspace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := *h.outage
	s.health.ended[shard], h.outage = s.Clock.Now(), nil
	if len(stillDown) > 0 {
		o.down, h.outage = stillDown, &o
	}
	h.addUnchecked(unchecked, o.key)
}
