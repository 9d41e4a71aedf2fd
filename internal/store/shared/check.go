package shared

import (
	"cmp"
	"errors"
	"slices"
	"time"
)

// This file is how a health check decides that an outage has begun or ended. Neither
// takes longer with more zones, unless only some of them lack a right.

// quickProbe is the pause between probes before a shard is down, and slowProbe after.
const (
	quickProbe = 50 * time.Millisecond
	slowProbe  = 250 * time.Millisecond
)

// runHealthCheck is a health check's goroutine.
func (s *Store) runHealthCheck(shard string, h *healthCheck) {
	for round := 0; !s.closed(); round++ {
		group, o := s.nextGroup(shard, h)
		switch {
		case len(group) == 0 && o == nil:
			return
		case len(group) > 0:
			o = s.diagnose(shard, h, group, o)
		}
		switch {
		case o != nil:
			if s.pause(slowProbe) {
				s.recheck(shard, h, o, round)
			}
		case group[0].cause != nil:
			s.pause(quickProbe) // or a flood on one bad key would be a flood of probes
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

// diagnose probes a group of zones. If a zone fails twice in a row, it is down, together
// with every other zone that fails the second time. It returns the outage, if any.
func (s *Store) diagnose(shard string, h *healthCheck, group []failure, earlier *outage) *outage {
	began, p := s.Clock.Now(), prober{s, shard, group[0].key}
	var zones []Keyspace
	for _, f := range group {
		zones = append(zones, f.zone)
	}
	slices.SortFunc(zones, byName)

	first := p.probeGroup(zones)
	if len(first) == 0 {
		s.reportTransient(group)
	}
	if len(first) == 0 || !s.pause(quickProbe) {
		return earlier
	}

	// Some other zones join the second try, to tell a fault of the server from a zone's own.
	others := mixAlgorithms(slices.DeleteFunc(s.servedZones(), func(zone Keyspace) bool { return slices.Contains(zones, zone) }))
	sample, rest := cutGroup(others)
	sample = slices.Concat(zones, sample)
	failed := p.probeGroup(sample)
	confirmed := slices.IndexFunc(zones, func(zone Keyspace) bool { return first[zone] != nil && failed[zone] != nil })
	if confirmed < 0 {
		s.reportTransient(group)
		return earlier
	}
	if p.probeRest(sample, rest, failed); s.closed() {
		return earlier
	}

	o := &outage{began: began, zone: zones[confirmed], key: p.key}
	_, o.full = errors.AsType[Full](failed[o.zone])
	if earlier != nil {
		o.began = earlier.began
	}
	if len(failed) < len(sample)+len(rest) {
		o.down = failed
	}
	s.beginOutage(shard, h, o, failed[o.zone], others)
	s.subscribers.notify(func(w Watcher) { w.Down(shard, o.down.zoneNames(), failed[o.zone]) })
	return o
}

func byName(a, b Keyspace) int {
	return cmp.Or(cmp.Compare(a.Zone, b.Zone), cmp.Compare(a.Algorithm, b.Algorithm))
}

// reportTransient reports failed calls once probes have shown that the store works.
func (s *Store) reportTransient(group []failure) {
	var transient error
	for _, f := range group {
		if errors.Is(f.cause, ErrBusy) {
			s.subscribers.notify(func(w Watcher) { w.Overloaded(f.zone.Zone) })
		} else {
			transient = cmp.Or(transient, f.cause)
		}
	}
	if transient != nil {
		s.subscribers.notify(func(w Watcher) { w.CallFailed(transient) })
	}
}

// recheck probes one of the zones that are down, a different zone in each round. If it
// works and so does a group of the others, the outage ends for all. If some of the group
// fail, every zone is probed, and the outage goes on for the zones that fail.
func (s *Store) recheck(shard string, h *healthCheck, o *outage, round int) {
	zones, p := s.servedZones(), prober{s, shard, o.key}
	if len(zones) == 0 {
		zones = append(zones, o.zone)
	}
	var unchecked []Keyspace
	if down := slices.DeleteFunc(zones, func(zone Keyspace) bool { return !o.covers(zone) }); len(down) > 0 {
		slices.SortFunc(down, byName)
		i := round % len(down)
		if len(p.probeGroup(down[i:i+1])) > 0 {
			return
		}
		sample, rest := cutGroup(mixAlgorithms(slices.Delete(down, i, i+1)))
		if failed := p.probeGroup(sample); len(failed) > 0 {
			p.probeRest(sample, rest, failed)
			s.endOutage(shard, h, failed, nil)
			return
		}
		unchecked = rest
	}
	s.endOutage(shard, h, nil, unchecked)
	s.subscribers.notify(func(w Watcher) { w.Up(shard, s.Clock.Now().Sub(o.began)) })
}
