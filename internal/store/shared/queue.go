package shared

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// queue holds the calls that wait for a lane, and shares each batch among their
// zones. Whatever has to stay behind is from the zones with the most queued.
type queue struct {
	probes []*Call // they go at once, to tell of the server and not of the queue
	lines  []*line // of the zones that have calls queued
	byZone map[Keyspace]*line
	length int
}

// line is one zone's calls, oldest first.
type line struct {
	zone Keyspace

	// Corrections go first and never give way, since no other store can make them.
	corrections []*Call
	decisions   []*Call
}

func (l *line) length() int { return len(l.corrections) + len(l.decisions) }

func shorter(a, b *line) int { return cmp.Compare(a.length(), b.length()) }

// isDecision tells a request's own take from a peek that comes to renew or remove a mark.
func (c *Call) isDecision() bool {
	return c.Op.Acquires() || c.Op.IsTake() && (c.Op.Tracking == nil || c.Op.Tracking.ID == 0)
}

// isRenewal tells the upkeep of a lease or a mark, which goes with the corrections.
func (c *Call) isRenewal() bool {
	return c.Op.Kind == store.Lease || c.Op.Amount == 0 && c.Op.Tracking != nil && !c.Op.Tracking.Empty()
}

// wanted reports whether the call is still worth sending. A decision that nobody
// waits for must not be charged, a renewal is made anew, and a note was reported as failed.
// A refund is as good late.
func (c *Call) wanted() bool {
	return !c.released || !c.isDecision() && !c.Probe && !c.isRenewal() && c.Op.Kind != store.Metadata && c.Op.Kind != store.Survey
}

func (q *queue) placeOf(c *Call) *[]*Call {
	if c.Probe {
		return &q.probes
	}
	zone := KeyspaceOf(c.Op.Limits)
	l := q.byZone[zone]
	if l == nil {
		if q.byZone == nil {
			q.byZone = map[Keyspace]*line{}
		}
		l = &line{zone: zone}
		q.byZone[zone], q.lines = l, append(q.lines, l)
	}
	if c.isDecision() {
		return &l.decisions
	}
	return &l.corrections
}

func (q *queue) add(c *Call) {
	place := q.placeOf(c)
	*place = append(*place, c)
	q.length++
}

// putBack queues calls that have had a turn already, ahead of the others.
func (q *queue) putBack(calls []*Call) {
	byPlace := map[*[]*Call][]*Call{}
	for _, c := range calls {
		place := q.placeOf(c)
		byPlace[place] = append(byPlace[place], c)
	}
	for place, first := range byPlace {
		*place = append(first, *place...)
	}
	q.length += len(calls)
}

// evict removes the newest decision of the zone with the most, or returns nil.
func (q *queue) evict() *Call {
	if len(q.lines) == 0 {
		return nil
	}
	l := slices.MaxFunc(q.lines, func(a, b *line) int { return cmp.Compare(len(a.decisions), len(b.decisions)) })
	if len(l.decisions) == 0 {
		return nil
	}
	last := len(l.decisions) - 1
	c := l.decisions[last]
	l.decisions = slices.Delete(l.decisions, last, last+1)
	q.length--
	return c
}

// take returns the probes and at most room other calls. A zone that has more than
// its share also loses, as excess, the decisions that are due before tooLate.
func (q *queue) take(room int, tooLate time.Duration) (batch, excess []*Call) {
	batch = append(make([]*Call, 0, min(q.length, len(q.probes)+room)), q.probes...)
	q.probes = nil
	slices.SortStableFunc(q.lines, shorter)
	for i, l := range q.lines {
		// What a short line leaves of its share goes to the longer ones.
		sharers := len(q.lines) - i
		share := (room + sharers - 1) / sharers
		if l.length() > share {
			late := 0
			for late < len(l.decisions) && l.decisions[late].deadline < tooLate {
				late++
			}
			excess = move(excess, &l.decisions, late)
		}
		before := len(batch)
		batch = move(batch, &l.corrections, share)
		batch = move(batch, &l.decisions, share-(len(batch)-before))
		room -= len(batch) - before
	}
	q.length -= len(batch) + len(excess)
	q.dropEmptyLines()
	return batch, excess
}

// move appends the first n calls of from, or all that it has.
func move(to []*Call, from *[]*Call, n int) []*Call {
	n = min(n, len(*from))
	to = append(to, (*from)[:n]...)
	*from = slices.Delete(*from, 0, n)
	return to
}

// sift shows keep every call, and removes those that it does not keep.
func (q *queue) sift(keep func(*Call) bool) {
	q.length = 0
	sift := func(calls *[]*Call) {
		*calls = slices.DeleteFunc(*calls, func(c *Call) bool { return !keep(c) })
		q.length += len(*calls)
	}
	sift(&q.probes)
	for _, l := range q.lines {
		sift(&l.corrections)
		sift(&l.decisions)
	}
	q.dropEmptyLines()
}

func (q *queue) dropEmptyLines() {
	q.lines = slices.DeleteFunc(q.lines, func(l *line) bool {
		if l.length() == 0 {
			delete(q.byZone, l.zone)
		}
		return l.length() == 0
	})
}
