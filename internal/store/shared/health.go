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

	// ended has each shard's last outage that is over, for some zones at least.
	ended map[string]span
}

type span struct{ from, to time.Time }

// healthCheck lasts from a shard's first failed call until all is well again.
type healthCheck struct {
	failures map[Keyspace]failure
	outage   *outage // nil until probes fail
}

type failure struct {
	key   store.Key
	cause error // nil for a check at start
}

// outage covers every zone that has not been seen to work, so that a zone
// which a reload adds does not wait for a store that is known to be down.
type outage struct {
	began   time.Time
	working map[Keyspace]bool

	// zone and key are from the call that failed first.
	zone Keyspace
	key  store.Key
}

func newHealth() health {
	return health{zones: map[Keyspace]int{}, checks: map[string]*healthCheck{}, ended: map[string]span{}}
}

func (h *healthCheck) covers(zone Keyspace) bool {
	return h != nil && h.outage != nil && !h.outage.working[zone]
}

func (h *health) isDown(shard string, zone Keyspace) bool { return h.checks[shard].covers(zone) }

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

// LastOutage returns how long the shard that holds key was last down, and how long ago
// it came back. lasted is 0 if the shard was never down.
func (s *Store) LastOutage(key store.Key) (lasted, ago time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session == nil {
		return 0, 0
	}
	last := s.health.ended[s.session.backend.Route(key)]
	return last.to.Sub(last.from), s.Clock.Now().Sub(last.to)
}

// Check probes every zone on every shard, in the background.
func (s *Store) Check() {
	zones := s.servedZones()
	check := func(key store.Key) {
		for _, zone := range zones {
			s.requestProbe(zone, key, nil)
		}
	}
	go func() {
		backend := s.backendToProbe()
		if backend == nil {
			return
		}
		shards := backend.Shards()
		if len(shards) == 0 && len(zones) > 0 {
			// A Cluster's shards are known once it has been asked something.
			if s.probe(zones[0], store.Key{}) != nil {
				check(store.Key{})
			}
			shards = backend.Shards()
		}
		for _, key := range shards {
			check(key)
		}
	}()
}

func (s *Store) servedZones() []Keyspace {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.health.zones))
}

// requestProbe has the zone probed on the shard that holds key.
func (s *Store) requestProbe(zone Keyspace, key store.Key, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed() {
		return
	}
	shard := s.openSession().backend.Route(key)
	h := s.health.checks[shard]
	if h == nil {
		h = &healthCheck{failures: map[Keyspace]failure{}}
		s.health.checks[shard] = h
		go s.runHealthCheck(shard, h)
	}
	if !h.covers(zone) && h.failures[zone].cause == nil {
		h.failures[zone] = failure{key, cause}
	}
}

// next returns the failures that a health check has to probe, and ends the check if it has no work.
func (s *Store) next(shard string, h *healthCheck) (failures map[Keyspace]failure, o *outage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	failures, h.failures = h.failures, map[Keyspace]failure{}
	if len(failures) == 0 && h.outage == nil {
		delete(s.health.checks, shard)
	}
	return failures, h.outage
}

// setOutage replaces a health check's outage, which is never changed in place.
func (s *Store) setOutage(shard string, h *healthCheck, o *outage, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Earlier failures have been accounted for, or date from the outage.
	covered := func(zone Keyspace, _ failure) bool { return h.covers(zone) }
	maps.DeleteFunc(h.failures, covered)
	if h.outage != nil && cause == nil {
		s.health.ended[shard] = span{h.outage.began, s.Clock.Now()}
	}
	h.outage = o
	maps.DeleteFunc(h.failures, covered)
	if cause != nil && len(o.working) == 0 && s.session != nil {
		s.session.pipeline(shard).hangUp(cause)
	}
}
