package lease

import (
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

const (
	// A key gets its first lease after so many requests within one lease's life.
	busyRequests = 3

	// After a lease is forfeited, the keys that share its cool-down get no first lease for this many milliseconds.
	// Otherwise a store that loses answers would take a lease's worth each time.
	coolDown = 10 * longestLife

	sweepCandidatesAfter = 2 * longestLife * time.Millisecond
)

// candidates are the keys that have no lease, and may get one.
type candidates struct {
	estimates keymap.Map[rateEstimate]
	sweepDue  atomic.Bool

	// Keys share these by their first byte.
	coolDownEnds [64]atomic.Int64
}

func (c *candidates) coolDownEnd(key store.Key) *atomic.Int64 {
	return &c.coolDownEnds[int(key[0])%len(c.coolDownEnds)]
}

// countCandidate counts a take of a key that has no lease, and reports whether the key is busy enough for one.
func (p *Pool) countCandidate(take *store.Op, now int64) (estimate rateEstimate, busy bool) {
	defer p.remote.Fallback.MakeRoom()
	shard := p.estimates.Lock(take.Key)
	defer shard.Unlock()
	estimate = shard.Get(take.Key)
	if estimate == (rateEstimate{}) && !p.hasRoom(p.estimates.Budget, candidateShare) {
		return estimate, false
	}
	if now-estimate.since > lifeOf(take.Limits) {
		estimate = rateEstimate{since: now}
	}
	estimate.add(take.Amount, now)
	shard.Put(take.Key, estimate, 0)
	p.sweepSoon()
	return estimate, estimate.requests >= busyRequests && now >= p.coolDownEnd(take.Key).Load()
}

// sweepSoon has its own timer, since a flood of keys must not keep busy ones out for long.
func (p *Pool) sweepSoon() {
	if p.sweepDue.Load() || p.sweepDue.Swap(true) {
		return
	}
	time.AfterFunc(sweepCandidatesAfter, func() {
		p.sweepDue.Store(false)
		now := p.clock()
		p.estimates.Sweep(func(e rateEstimate) bool {
			if now-e.since <= longestLife && !p.closed.Load() {
				p.sweepSoon()
				return false
			}
			return true
		})
	})
}
