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

	sweepCandidatesAfter = 2 * longestLife * time.Millisecond
)

// candidates are the keys that have no lease, and may get one.
type candidates struct {
	estimates keymap.Map[rateEstimate]
	sweepDue  atomic.Bool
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
	return estimate, estimate.requests >= busyRequests
}

// sweepSoon schedules a sweep of the candidates. It has its own timer, since a flood of keys
// must not keep busy keys out for long.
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
