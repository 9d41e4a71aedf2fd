package lease

import (
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// A lease lives for one part in livesPerWindow of the shortest window, and for longestLife
// milliseconds at most. Its life bounds how late unspent quota returns.
const (
	livesPerWindow = 50
	longestLife    = 1000
)

func lifeOf(limits *store.Limits) int64 {
	life := int64(longestLife)
	for _, w := range limits.Windows {
		life = min(life, w.Size/livesPerWindow)
	}
	return life
}

// lease is quota that the store has charged to a busy key, and that this node spends
// in memory. It is renewed for as long as the key stays busy. Its shard's lock guards
// it, and its times are on the node's clock.
type lease struct {
	pool     *Pool
	shard    *keymap.Shard[*lease]
	key      store.Key
	limits   *store.Limits
	estimate rateEstimate

	// held is what is left of block. It can be spent until ends, except for
	// aside, the part that a call under way may give back.
	block       *Block
	held, aside int64
	ends        int64

	// The lease is renewed once no more than low is left. At due it is renewed or given back.
	low, due int64
	timer    *time.Timer

	call   *call // nil unless the store is being asked
	ending bool  // it is given back as soon as that can be

	// answer is what the store last said of the key. took is its round trip, and learned
	// is when it arrived.
	answer        store.Result
	took, learned int64

	// asked is the number of the lease's latest renewal, and answered that of the renewal
	// which gave answer. beside is what the store has charged the takes that were sent
	// after the answered renewal, and besideNext those sent after the latest.
	asked, answered    uint64
	beside, besideNext int64
}

// Block is where the store keeps some of a lease's quota. A request's refund goes to
// the block that paid for it, since an earlier block is dated too early to be spent again.
type Block struct {
	lease   *lease
	receipt *store.Receipt
}

// Refund takes back what the block has paid, and reports whether it knows how the key then stands.
// If the block is no longer being spent, it returns the receipt with which the store can refund.
func (b *Block) Refund(amount int64) (d decision.Decision, known bool, forStore *store.Receipt) {
	l := b.lease
	l.shard.Lock()
	defer l.shard.Unlock()
	l.estimate.takeBack(amount)
	if b != l.block {
		return d, false, b.receipt
	}
	l.held += amount
	if now := l.pool.clock(); now < l.ends {
		return l.decision(now), true, nil
	}
	return d, false, nil
}

// covers reports whether the lease can pay for a take now.
func (l *lease) covers(take *store.Op, now int64) bool {
	return now < l.ends && l.held-l.aside >= take.Cost && l.limits.Equal(take.Limits)
}

// spend admits a take that the lease covers.
func (l *lease) spend(amount, now int64) decision.Decision {
	l.held -= amount
	l.estimate.add(amount, now)
	if l.held <= l.low && l.call == nil {
		l.renew(1, now)
	}
	return l.decision(now)
}

// chargedBeside counts a take that the store has charged, and not the lease.
func (l *lease) chargedBeside(amount int64, sent sending) {
	if sent.renewals >= l.answered {
		l.beside += amount
	}
	if sent.renewals >= l.asked {
		l.besideNext += amount
	}
}

// leaveOutOf subtracts the lease's unspent quota from a take's usage, if the usage is sure to include it.
func (l *lease) leaveOutOf(take *backend.Call, sent sending) {
	if l.call != nil || sent.renewals < l.answered || take.Result.Generation != l.answer.Generation {
		return
	}
	for i := range take.Result.Readings {
		reading := &take.Result.Readings[i]
		reading.Current = max(take.Op.Amount, reading.Current-l.held)
	}
}

// decision tells how the key stands, with what the lease holds counted as remaining.
func (l *lease) decision(now int64) decision.Decision {
	d := decision.New(decision.Allowed, l.limits, func(i int) algorithms.Status {
		status := l.status(i, l.beside-l.held, now)
		if status.Used > 0 {
			status.Reset = max(status.Reset, 1) // the entry that it tells of may have expired since
		}
		return status
	})
	d.Source = decision.FromLease
	return d
}

// status reads window i of the store's last answer, with more added to its usage.
func (l *lease) status(i int, more, now int64) algorithms.Status {
	reading := l.answer.Readings[i].Reading
	reading.Current = max(0, reading.Current+more)
	clock := l.storeClock(now)
	return l.limits.Algorithm.Status(l.limits.Windows[i], reading, 0, max(clock, l.answer.Now), clock)
}

// storeClock returns the earliest that the store's clock can be at now.
func (l *lease) storeClock(now int64) int64 { return l.answer.Clock + max(0, now-l.learned) }
