package backend

import (
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// freshFor bounds, in milliseconds, how long a node can miss a reset or a refund that was made on another.
const freshFor = 1000

// refusal is one answer of the store. A nil refusal means that there is none.
type refusal struct {
	decision decision.Decision
	asker    *Remote
	cost     int64
	learned  int64

	// Until freshUntil it stands in for the store. Until holdsUntil it binds the fallback.
	freshUntil, holdsUntil int64
}

func (r *refusal) at(now int64) decision.Decision { return r.decision.Aged(max(0, now-r.learned)) }

func (r *refusal) repeatFor(asker *Remote, limits *store.Limits, cost, now int64) (d decision.Decision, repeated bool) {
	if r == nil || now >= r.freshUntil || r.asker != asker || r.cost != cost || !r.decision.Limits.Equal(limits) {
		return d, false
	}
	return r.at(now), true
}

// covers reports whether the store would still refuse that cost under those limits.
func (r *refusal) covers(limits *store.Limits, cost, now int64) bool {
	return r != nil && now < r.holdsUntil && cost >= r.cost && limits.NoBans == r.decision.Limits.NoBans && limits.SameRates(r.decision.Limits)
}

func (r *refusal) expire() {
	if r != nil {
		r.freshUntil = 0
	}
}

func (r *refusal) ends() int64 {
	if r == nil {
		return 0
	}
	return max(r.freshUntil, r.holdsUntil)
}

// entry is what the store last said of one key.
type entry struct {
	// take is the last refusal of a request, and cheaper an earlier one of a smaller cost or
	// other rates. Without it, asking for more would be a way to have a refusal forgotten.
	take, cheaper  *refusal
	peek, overflow *refusal

	// The key's ban certainly lasts until banEnds, and is certainly over at banOver.
	banEnds, banOver int64
}

func (e *entry) refusals() [4]*refusal { return [...]*refusal{e.take, e.cheaper, e.peek, e.overflow} }

func (e *entry) ends() int64 {
	return max(e.banEnds, e.take.ends(), e.cheaper.ends(), e.peek.ends(), e.overflow.ends())
}

func (e *entry) heapBytes() int64 {
	bytes := int64(unsafe.Sizeof(*e))
	for _, r := range e.refusals() {
		if r != nil {
			bytes += int64(unsafe.Sizeof(*r)) + int64(r.decision.Rates()-1)*int64(unsafe.Sizeof(algorithms.Status{}))
		}
	}
	return bytes
}

func (e *entry) setBan(left, asked, learned int64) { e.banEnds, e.banOver = asked+left, learned+left }

// setTake keeps the cheapest of the earlier refusals that still hold, unless r covers it.
func (e *entry) setTake(r *refusal) {
	earlier := [...]*refusal{e.take, e.cheaper}
	e.take, e.cheaper = r, nil
	for _, other := range earlier {
		holds := other != nil && other.holdsUntil > r.learned && !r.covers(other.decision.Limits, other.cost, r.learned)
		if holds && (e.cheaper == nil || other.cost < e.cheaper.cost) {
			e.cheaper = other
		}
	}
}

// stillRefuses decides a take without the store, if that left the key banned, or waiting
// for no more than the take asks of the same rates.
func (e *entry) stillRefuses(op *store.Op, now int64) (d decision.Decision, refuses bool) {
	banned := now < e.banEnds && !op.Limits.NoBans
	switch {
	case e.take.covers(op.Limits, op.Cost, now):
		d = e.take.at(now)
	case e.cheaper.covers(op.Limits, op.Cost, now):
		d = e.cheaper.at(now)
	case banned:
		d = decision.OfBan(op.Limits, e.banOver-now)
	default:
		return d, false
	}
	if banned {
		d = d.WithBan(e.banOver, now)
	}
	return d.ForCost(op.Cost), true
}
