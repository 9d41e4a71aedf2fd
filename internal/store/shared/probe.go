package shared

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// groupSize zones are probed at once. Probes skip the queue and the congestion window,
	// so two groups must be a load that any working store can bear.
	groupSize = fewCalls / 2

	// probeSuffix makes a zone's name into a name that no zone can have, and that a
	// right to the zone's keys still covers.
	probeSuffix = ":.probe"

	// probeWindow is about how long, in milliseconds, a key that a probe leaves behind lives.
	probeWindow = 1000
)

// probeErrors has the zones whose probes failed.
type probeErrors map[Keyspace]error

func (failed probeErrors) zoneNames() (names []string) {
	for zone := range failed {
		names = append(names, zone.Zone)
	}
	slices.Sort(names)
	return names
}

// serverFault reports whether a whole group failed, and not for lack of a right.
func (failed probeErrors) serverFault(group []Keyspace) bool {
	return !slices.ContainsFunc(group, func(zone Keyspace) bool {
		_, denied := errors.AsType[Denied](failed[zone])
		return failed[zone] == nil || denied
	})
}

// mixAlgorithms makes the zones' algorithms alternate. A group then has every
// algorithm of the zones after it, since a server may run only one of the scripts.
func mixAlgorithms(zones []Keyspace) []Keyspace {
	byAlgorithm := map[algorithms.Algorithm][]Keyspace{}
	for _, zone := range zones {
		byAlgorithm[zone.Algorithm] = append(byAlgorithm[zone.Algorithm], zone)
	}
	mixed := make([]Keyspace, 0, len(zones))
	for i := 0; len(mixed) < len(zones); i++ {
		for _, same := range byAlgorithm {
			if i < len(same) {
				mixed = append(mixed, same[i])
			}
		}
	}
	return mixed
}

func cutGroup(zones []Keyspace) (group, rest []Keyspace) {
	n := min(len(zones), groupSize)
	return zones[:n], zones[n:]
}

// prober probes zones on one shard.
type prober struct {
	*Store
	shard string
	key   store.Key
}

// probeGroup probes a few zones together.
func (p prober) probeGroup(zones []Keyspace) probeErrors {
	key, failed := p.keyOn(p.shard, p.key), probeErrors{}
	var mu sync.Mutex
	var probes sync.WaitGroup
	for _, zone := range zones {
		probes.Go(func() {
			if err := p.probe(zone, key); err != nil && !errors.Is(err, ErrBusy) {
				mu.Lock()
				defer mu.Unlock()
				failed[zone] = err
			}
		})
	}
	probes.Wait()
	return failed
}

// probeRest adds to the errors of a group that has been probed, one more group at a time.
// After a fault of the server the rest fail unprobed, since each group could take a timeout.
func (p prober) probeRest(group, rest []Keyspace, failed probeErrors) {
	for len(rest) > 0 && !failed.serverFault(group) {
		group, rest = cutGroup(rest)
		maps.Copy(failed, p.probeGroup(group))
	}
	for _, zone := range rest {
		failed[zone] = failed[group[0]]
	}
}

// keyOn returns a key of the shard. It prefers the key that failed, which behind
// a proxy leads to the same server, and in a Cluster to a gone master's successor.
func (s *Store) keyOn(shard string, failed store.Key) store.Key {
	if backend := s.backendToProbe(); backend != nil && backend.Route(failed) != shard {
		if key, there := backend.Shards()[shard]; there {
			return key
		}
	}
	return failed
}

// backendToProbe returns nil if the store is closed, since only a request may open it again.
func (s *Store) backendToProbe() Backend {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed() {
		return nil
	}
	return s.openSession().backend
}

// probe does what deciding the zone takes. It makes a key, since a store that is
// full or read-only still answers reads. Then it changes the key and its lifetime,
// which takes other rights.
func (s *Store) probe(zone Keyspace, key store.Key) error {
	var result store.Result
	op := store.Op{Kind: store.Settle, Key: key, Cost: 1, Amount: 1, Limits: &store.Limits{
		Zone: zone.Zone + probeSuffix, Algorithm: zone.Algorithm, MaxEntries: 1,
		Windows: []algorithms.Window{{Limit: 1, Size: probeWindow}},
	}}
	if err := s.call(&op, &result, true); err != nil {
		return err
	}
	op.Kind, op.Amount, op.Receipt = store.Ban, result.Now+2*probeWindow, result.Receipt()
	err := s.call(&op, &result, true)
	op.Kind = store.Reset
	_ = s.call(&op, &result, true) // or else the key expires
	return err
}
