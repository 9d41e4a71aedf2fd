package shared

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// quickProbe is the pause between probes before a shard is down, and slowProbe after.
	quickProbe = 50 * time.Millisecond
	slowProbe  = 250 * time.Millisecond

	// probeSuffix makes a zone's name into a name that no zone can have, and that a
	// right to the zone's keys still covers.
	probeSuffix = ":.probe"

	// probeWindow is about how long, in milliseconds, a key that a probe leaves behind lives.
	probeWindow = 1000
)

// runHealthCheck is a health check's goroutine.
func (s *Store) runHealthCheck(shard string, h *healthCheck) {
	for round := 0; ; round++ {
		failures, o := s.next(shard, h)
		switch {
		case len(failures) == 0 && o == nil:
			return
		case len(failures) > 0:
			o = s.diagnose(shard, h, failures, o)
		}
		// Without a pause, a flood on one bad key would be a flood of probes.
		pause := quickProbe
		if o != nil {
			pause = slowProbe
		}
		if !s.pause(pause) {
			return
		}
		if o != nil {
			s.recheck(shard, h, o, round)
		}
	}
}

// pause returns false, early, if the store is closed.
func (s *Store) pause(d time.Duration) bool {
	select {
	case <-s.closing:
		return false
	case <-s.Clock.After(d):
		return true
	}
}

// diagnose probes the zones that had failures. If a zone fails twice in a row, it is down, together
// with every other zone that fails the second time. It returns the outage, if any.
func (s *Store) diagnose(shard string, h *healthCheck, failures map[Keyspace]failure, earlier *outage) *outage {
	began := s.Clock.Now()
	zones := slices.SortedFunc(maps.Keys(failures), byName)
	key := failures[zones[0]].key

	first := s.probeAll(shard, zones, key)
	var second map[Keyspace]error
	all := slices.Compact(slices.SortedFunc(slices.Values(append(s.servedZones(), zones...)), byName))
	if len(first) > 0 && s.pause(quickProbe) {
		second = s.probeAll(shard, all, key)
	}
	confirmed := slices.IndexFunc(zones, func(zone Keyspace) bool { return first[zone] != nil && second[zone] != nil })
	if s.closed() {
		return earlier
	}
	if confirmed < 0 {
		s.reportTransient(zones, failures)
		return earlier
	}

	o := &outage{began: began, working: map[Keyspace]bool{}, zone: zones[confirmed], key: key}
	if earlier != nil {
		o.began = earlier.began
	}
	var names []string
	for _, zone := range all {
		if second[zone] == nil {
			o.working[zone] = true
		} else {
			names = append(names, zone.Zone)
		}
	}
	if len(o.working) == 0 {
		names = nil
	}
	s.setOutage(shard, h, o, second[o.zone])
	s.subscribers.notify(func(w Watcher) { w.Down(shard, names, second[o.zone]) })
	return o
}

func byName(a, b Keyspace) int {
	return cmp.Or(cmp.Compare(a.Zone, b.Zone), cmp.Compare(a.Algorithm, b.Algorithm))
}

// reportTransient reports failed calls once probes have shown that the store works.
func (s *Store) reportTransient(zones []Keyspace, failures map[Keyspace]failure) {
	var transient error
	for _, zone := range zones {
		if cause := failures[zone].cause; errors.Is(cause, ErrBusy) {
			s.subscribers.notify(func(w Watcher) { w.GaveWay(zone.Zone) })
		} else {
			transient = cmp.Or(transient, cause)
		}
	}
	if transient != nil {
		s.subscribers.notify(func(w Watcher) { w.Hiccup(transient) })
	}
}

// recheck probes one of the zones that are down, a different one in each round,
// and the others only if it works. It ends the outage when none is left.
func (s *Store) recheck(shard string, h *healthCheck, o *outage, round int) {
	zones := s.servedZones()
	if len(zones) == 0 {
		zones = append(zones, o.zone)
	}
	down := slices.DeleteFunc(zones, func(zone Keyspace) bool { return o.working[zone] })
	if len(down) > 0 {
		slices.SortFunc(down, byName)
		i := round % len(down)
		if len(s.probeAll(shard, down[i:i+1], o.key)) > 0 {
			return
		}
		failed := s.probeAll(shard, slices.Concat(down[:i], down[i+1:]), o.key)
		if len(failed) > 0 {
			smaller := *o
			smaller.working = maps.Clone(o.working)
			for _, zone := range down {
				smaller.working[zone] = failed[zone] == nil
			}
			s.setOutage(shard, h, &smaller, nil)
			return
		}
	}
	s.setOutage(shard, h, nil, nil)
	s.subscribers.notify(func(w Watcher) { w.Up(shard, s.Clock.Now().Sub(o.began)) })
}

// probeAll probes the zones together, and returns the errors of those that fail.
func (s *Store) probeAll(shard string, zones []Keyspace, key store.Key) map[Keyspace]error {
	key = s.keyOn(shard, key)
	failed := map[Keyspace]error{}
	var mu sync.Mutex
	var probes sync.WaitGroup
	for _, zone := range zones {
		probes.Go(func() {
			if err := s.probe(zone, key); err != nil && !errors.Is(err, ErrBusy) {
				mu.Lock()
				defer mu.Unlock()
				failed[zone] = err
			}
		})
	}
	probes.Wait()
	return failed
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
