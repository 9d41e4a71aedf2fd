package shared

import (
	"cmp"
	"slices"
	"time"
)

// queue holds the calls that wait for a pipeline, and shares each batch among their
// zones. The calls that stay behind are from the zones with the most queued.
type queue struct {
	probes []*Call      // they skip the queue, so that they measure only the server
	zones  []*zoneQueue // only the zones that have calls queued
	byZone map[Keyspace]*zoneQueue
	length int
}

// zoneQueue is one zone's calls, oldest first.
type zoneQueue struct {
	zone Keyspace

	// Corrections go first and never give way, since no other store can make them.
	corrections []*Call
	decisions   []*Call
}

func (z *zoneQueue) length() int { return len(z.corrections) + len(z.decisions) }

func shorter(a, b *zoneQueue) int { return cmp.Compare(a.length(), b.length()) }

// isDecision tells a request's own take from a peek that comes to renew or remove an in-flight record.
func (c *Call) isDecision() bool {
	return c.Op.Acquires() || c.Op.IsTake() && (c.Op.Tracking == nil || c.Op.Tracking.ID == 0)
}

func (q *queue) listOf(c *Call) *[]*Call {
	if c.Probe {
		return &q.probes
	}
	zone := KeyspaceOf(c.Op.Limits)
	z := q.byZone[zone]
	if z == nil {
		if q.byZone == nil {
			q.byZone = map[Keyspace]*zoneQueue{}
		}
		z = &zoneQueue{zone: zone}
		q.byZone[zone], q.zones = z, append(q.zones, z)
	}
	if c.isDecision() {
		return &z.decisions
	}
	return &z.corrections
}

func (q *queue) add(c *Call) {
	list := q.listOf(c)
	*list = append(*list, c)
	q.length++
}

// putBack queues calls that were taken before, ahead of the others.
func (q *queue) putBack(calls []*Call) {
	byList := map[*[]*Call][]*Call{}
	for _, c := range calls {
		list := q.listOf(c)
		byList[list] = append(byList[list], c)
	}
	for list, first := range byList {
		*list = append(first, *list...)
	}
	q.length += len(calls)
}

// evict removes the newest decision of the zone with the most, or returns nil.
func (q *queue) evict() *Call {
	if len(q.zones) == 0 {
		return nil
	}
	z := slices.MaxFunc(q.zones, func(a, b *zoneQueue) int { return cmp.Compare(len(a.decisions), len(b.decisions)) })
	if len(z.decisions) == 0 {
		return nil
	}
	last := len(z.decisions) - 1
	c := z.decisions[last]
	z.decisions = slices.Delete(z.decisions, last, last+1)
	q.length--
	return c
}

// take returns the probes and at most room other calls. A zone that has more than
// its share also loses, as excess, the decisions that are due before tooLate.
func (q *queue) take(room int, tooLate time.Duration) (batch, excess []*Call) {
	batch = append(make([]*Call, 0, min(q.length, len(q.probes)+room)), q.probes...)
	q.probes = nil
	slices.SortStableFunc(q.zones, shorter)
	for i, z := range q.zones {
		// What a short queue leaves of its share goes to the longer queues.
		sharers := len(q.zones) - i
		share := (room + sharers - 1) / sharers
		if z.length() > share {
			late := 0
			for late < len(z.decisions) && z.decisions[late].deadline < tooLate {
				late++
			}
			excess = move(excess, &z.decisions, late)
		}
		before := len(batch)
		batch = move(batch, &z.corrections, share)
		batch = move(batch, &z.decisions, share-(len(batch)-before))
		room -= len(batch) - before
	}
	q.length -= len(batch) + len(excess)
	q.dropEmptyZones()
	return batch, excess
}

// move appends the first n calls of from, or all that it has.
func move(to []*Call, from *[]*Call, n int) []*Call {
	n = min(n, len(*from))
	to = append(to, (*from)[:n]...)
	*from = slices.Delete(*from, 0, n)
	return to
}

// filter removes the calls for which keep returns false.
func (q *queue) filter(keep func(*Call) bool) {
	q.length = 0
	filter := func(calls *[]*Call) {
		*calls = slices.DeleteFunc(*calls, func(c *Call) bool { return !keep(c) })
		q.length += len(*calls)
	}
	filter(&q.probes)
	for _, z := range q.zones {
		filter(&z.corrections)
		filter(&z.decisions)
	}
	q.dropEmptyZones()
}

func (q *queue) dropEmptyZones() {
	q.zones = slices.DeleteFunc(q.zones, func(z *zoneQueue) bool {
		if z.length() == 0 {
			delete(q.byZone, z.zone)
		}
		return z.length() == 0
	})
}
