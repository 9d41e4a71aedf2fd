package shared

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// health is which zones each shard can decide. Only probes change that; a failed
// call merely starts them. So nothing that is wrong with one key or one client
// can take a store down, and no request is spent to find out whether it is back.
type health struct {
	// zones counts the configs that have each zone.
	zones map[Keyspace]int

	// inquiries has the shards that are being probed.
	inquiries map[string]*inquiry

	// ended has each shard's last outage that is over, for some zones at least.
	ended map[string]span
}

type span struct{ from, to time.Time }

// inquiry lasts from a shard's first failed call until all is well again.
type inquiry struct {
	suspects map[Keyspace]suspect
	outage   *outage // nil until probes fail
}

type suspect struct {
	key   store.Key
	cause error // nil for a check at start
}

// outage covers every zone but those that have been seen to work, so that one
// which a reload adds does not wait for a store that is known to be down.
type outage struct {
	began  time.Time
	spared map[Keyspace]bool

	// zone and key are those of the call that failed first.
	zone Keyspace
	key  store.Key
}

func newHealth() health {
	return health{zones: map[Keyspace]int{}, inquiries: map[string]*inquiry{}, ended: map[string]span{}}
}

func (q *inquiry) covers(zone Keyspace) bool {
	return q != nil && q.outage != nil && !q.outage.spared[zone]
}

func (h *health) isDown(shard string, zone Keyspace) bool { return h.inquiries[shard].covers(zone) }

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
	for _, q := range s.health.inquiries {
		if q.covers(zone) {
			return false
		}
	}
	return true
}

// LastOutage returns how long the shard that holds key was last down, and how long ago
// that ended. It has lasted no time if there was none.
func (s *Store) LastOutage(key store.Key) (lasted, ago time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session == nil {
		return 0, 0
	}
	last := s.health.ended[s.session.backend.Route(key)]
	return last.to.Sub(last.from), s.probeClock.now().Sub(last.to)
}

// Check probes every zone on every shard, in the background.
func (s *Store) Check() {
	zones := s.servedZones()
	check := func(key store.Key) {
		for _, zone := range zones {
			s.suspect(zone, key, nil)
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

// suspect has the zone probed on the shard that holds key.
func (s *Store) suspect(zone Keyspace, key store.Key, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed() {
		return
	}
	shard := s.openSession().backend.Route(key)
	q := s.health.inquiries[shard]
	if q == nil {
		q = &inquiry{suspects: map[Keyspace]suspect{}}
		s.health.inquiries[shard] = q
		go s.inquire(shard, q)
	}
	if !q.covers(zone) && q.suspects[zone].cause == nil {
		q.suspects[zone] = suspect{key, cause}
	}
}

// next returns what an inquiry has to look into, and ends it if that is nothing.
func (s *Store) next(shard string, q *inquiry) (suspects map[Keyspace]suspect, o *outage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	suspects, q.suspects = q.suspects, map[Keyspace]suspect{}
	if len(suspects) == 0 && q.outage == nil {
		delete(s.health.inquiries, shard)
	}
	return suspects, q.outage
}

// setOutage replaces an inquiry's outage, which is never changed in place.
func (s *Store) setOutage(shard string, q *inquiry, o *outage, cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// What failed before this has been accounted for, or dates from the outage.
	covered := func(zone Keyspace, _ suspect) bool { return q.covers(zone) }
	maps.DeleteFunc(q.suspects, covered)
	if q.outage != nil && cause == nil {
		s.health.ended[shard] = span{q.outage.began, s.probeClock.now()}
	}
	q.outage = o
	maps.DeleteFunc(q.suspects, covered)
	if cause != nil && len(o.spared) == 0 && s.session != nil {
		s.session.lane(shard).hangUp(cause)
	}
}
