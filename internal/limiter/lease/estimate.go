package lease

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"

const (
	// minRequests is the fewest requests that a lease is taken for.
	minRequests = 2

	// A lease is this many times what the key's rate would spend, so that few run out.
	headroom = 2

	// A rate is measured over at least one part in shortestSample of a life, or a few
	// requests that come together would look like a flood.
	shortestSample = 4
)

// rateEstimate is what a key has used on this node since some time. What costs nothing, or is
// given back, is left out: a lease for it would only keep quota from other nodes.
type rateEstimate struct {
	since, last    int64
	requests, cost int64
}

func (e *rateEstimate) add(cost, now int64) {
	if cost > 0 {
		e.last, e.requests, e.cost = now, e.requests+1, min(e.cost+cost, algorithms.MaxUsage)
	}
}

func (e *rateEstimate) takeBack(cost int64) {
	e.requests = max(0, e.requests-1)
	e.cost = max(e.requests, e.cost-cost)
}

// wants returns the least and the most that a lease of the given life should hold.
// Both are 0 for a key that has gone quiet.
func (e *rateEstimate) wants(life, now int64) (least, most int64) {
	if e.requests < minRequests || now-e.last > life/2 {
		return 0, 0
	}
	least = minRequests * e.cost / e.requests
	most = headroom * e.cost * life / max(now-e.since, life/shortestSample, 1)
	return least, min(max(least, most), algorithms.MaxLimit)
}

// moveOn begins a new sample, unless this one is too short to tell a rate by.
func (e *rateEstimate) moveOn(life, now int64) {
	if now-e.since >= life/2 {
		*e = rateEstimate{since: now}
	}
}
