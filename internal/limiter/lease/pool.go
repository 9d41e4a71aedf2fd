package lease

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// Leases take up to one part in leaseShare of max_size, and candidates one in
	// candidateShare. Keys that find no room are decided by the store.
	leaseShare     = 4
	candidateShare = 16

	// A lease has its timer, block and call, and a reading for each window.
	leaseBytes, readingBytes = 720, 48

	// maxTries bounds how often one request is decided anew because of this node's leases.
	maxTries = 3

	// closeWithin bounds how long a store that hangs can hold up a reload or a stop.
	closeWithin = 5 * time.Second
)

// Budgets count a zone's leases and candidates. During a reload, two pools share them.
type Budgets struct{ leases, candidates *keymap.Budget }

// NewBudgets returns parts of a zone's budget.
func NewBudgets(zone *keymap.Budget) Budgets { return Budgets{zone.Part(), zone.Part()} }

// Pool is one config's leases for one zone. It is safe for concurrent use.
type Pool struct {
	remote *backend.Remote
	clock  func() int64
	leases keymap.Map[*lease]
	candidates

	renewals atomic.Uint64 // how many have been asked for, which numbers them
	calls    atomic.Int64  // now under way
	closed   atomic.Bool
}

// NewPool returns a pool in front of remote. Close it when the config is unloaded.
func NewPool(remote *backend.Remote, budgets Budgets, clock func() int64) *Pool {
	p := &Pool{remote: remote, clock: clock}
	p.leases.Budget, p.estimates.Budget = budgets.leases, budgets.candidates
	return p
}

// Take admits a take from its key's lease, and returns the Block that has paid. Otherwise the
// store decides, and no refusal stands that this node's own lease may have caused.
func (p *Pool) Take(c *backend.Call) (decision.Decision, *Block) {
	for try := 1; ; try++ {
		d, paid, err := p.spend(&c.Op)
		switch {
		case paid != nil:
			return d, paid
		case err != nil:
			return p.remote.FallBack(c, shared.Unsent{Cause: err}), nil // it has waited for the store once already
		}

		sent := sending{p.clock(), p.renewals.Load()}
		switch d = p.remote.Take(c); {
		case d.Source != decision.FromStore:
			return d, nil
		case d.Passes():
			p.admitted(c, sent)
			return c.Decision(decision.Allowed), nil
		// A lease that is gone by now may have been given back after the store decided.
		case try == maxTries || !p.makeRoom(&c.Op) && !p.remote.ChangedSince(c):
			return d, nil
		}
	}
}

// sending is when a take went to the store, and how many renewals had gone before it.
type sending struct {
	time     int64
	renewals uint64
}

// spend pays from the key's lease if it can, and waits for a renewal that could pay. The error is that renewal's.
func (p *Pool) spend(take *store.Op) (d decision.Decision, paid *Block, err error) {
	shard := p.leases.Lock(take.Key)
	defer shard.Unlock()
	l := shard.Get(take.Key)
	if l == nil || !l.limits.Equal(take.Limits) {
		return d, nil, nil
	}
	now, source := p.clock(), decision.FromLease
	if now >= l.ends && l.call == nil {
		l.renewOrGiveBack(now)
	}
	if !l.covers(take, now) && l.call != nil && l.call.brings >= take.Cost {
		err = l.awaitCall()
		now, source = p.clock(), decision.FromAwaitedLease
	}
	if !l.covers(take, now) {
		return d, nil, err
	}
	paid = l.block
	d = l.spend(take.Amount, now)
	d.Source = source
	return d, paid, nil
}

// admitted learns of a take that the store has admitted itself, and leases if the key is
// busy. It takes what this node's lease holds out of the call's usage.
func (p *Pool) admitted(c *backend.Call, sent sending) {
	take := &c.Op
	shard := p.leases.Lock(take.Key)
	defer shard.Unlock()
	now := p.clock()
	if l := shard.Get(take.Key); l != nil {
		l.chargedBeside(take.Amount, sent)
		if l.limits.Equal(take.Limits) {
			l.leaveOutOf(c, sent)
			l.estimate.add(take.Amount, now)
			if l.call == nil && l.held < take.Cost {
				l.renew(take.Cost, now)
			}
		}
		return
	}

	estimate, busy := p.countCandidate(take, now)
	if !busy || p.closed.Load() {
		return
	}
	// Keys near their limit come here with every request, so it allocates nothing for them.
	candidate := lease{pool: p, shard: shard, key: take.Key, limits: take.Limits, estimate: estimate, answer: c.Result, took: max(1, now-sent.time), learned: now}
	if _, worthwhile := candidate.nextLease(1, now); worthwhile && p.hasRoom(p.leases.Budget, leaseShare) {
		p.open(candidate, now)
	}
}

func (p *Pool) hasRoom(in *keymap.Budget, share int64) bool {
	return in.Used() < p.remote.Fallback.MaxBytes/share
}

// open fetches a key's first lease.
func (p *Pool) open(l lease, now int64) {
	l.answer.Readings = slices.Clone(l.answer.Readings)
	l.shard.Put(l.key, &l, leaseBytes+readingBytes*int64(len(l.limits.Windows)))
	p.estimates.Delete(l.key)
	p.remote.Fallback.MakeRoom()
	l.renew(1, now)
}

// makeRoom reports whether a take that the store has refused is worth another try
// because of what this node holds. A lease that cannot pay for it is given back first,
// since it would make the refusal, or its numbers, untrue.
func (p *Pool) makeRoom(take *store.Op) bool {
	shard := p.leases.Lock(take.Key)
	defer shard.Unlock()
	l := shard.Get(take.Key)
	if l == nil || l.call != nil && l.awaitCall() != nil {
		return false
	}
	return l.covers(take, p.clock()) || l.held > 0 && l.surrender() == nil
}

// GiveBack returns the key's lease to the store, if it has one, and waits for the answer.
func (p *Pool) GiveBack(key store.Key) {
	shard := p.leases.Lock(key)
	defer shard.Unlock()
	if l := shard.Get(key); l != nil {
		_ = l.surrender() // the backend has reported any failure
	}
}

// Close gives back all the leases. Requests that are still running may go on, and are decided by the store.
func (p *Pool) Close() {
	p.closed.Store(true)
	var keys []store.Key
	p.leases.Sweep(func(l *lease) bool {
		keys = append(keys, l.key)
		return false
	})
	done := make(chan struct{})
	go func() {
		var workers sync.WaitGroup
		for first := range min(len(keys), maxCalls) {
			workers.Go(func() {
				for i := first; i < len(keys); i += maxCalls {
					p.GiveBack(keys[i])
				}
			})
		}
		workers.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeWithin):
	}
}
