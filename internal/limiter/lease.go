package limiter

import (
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A lease lives for one part in livesAWindow of the shortest window, and for longestLife
// milliseconds at most. That is how late its quota can return.
const (
	livesAWindow = 50
	longestLife  = 1000
)

func lifeOf(limits *store.Limits) int64 {
	life := int64(longestLife)
	for _, w := range limits.Windows {
		life = min(life, w.Size/livesAWindow)
	}
	return life
}

// lease is quota that the store has charged to a busy key, and that this node spends
// in memory. It is renewed for as long as the key stays busy. Its shard's lock guards
// it, and its times are on the node's clock.
type lease struct {
	shard  *leaseShard
	key    store.Key
	limits *store.Limits
	demand demand

	// held is what is left of block. It can be spent until ends, but for the part
	// that is aside, which a trip under way may give back.
	block       *block
	held, aside int64
	ends        int64

	// The lease is renewed once no more than low is left. At due it is renewed or given back.
	low, due int64
	timer    *time.Timer

	trip   *trip // nil unless the store is being asked
	ending bool  // it is given back as soon as that can be

	// answer is what the store last said of the key. took is its round trip, and learned
	// is when it arrived.
	answer        store.Result
	took, learned int64

	// The shard numbers its questions for leases. asked is this lease's latest, and answered
	// the one that answer is to. beside is what the store has charged the requests that went
	// to it after that one, and besideNext those that went after the latest.
	asked, answered    uint64
	beside, besideNext int64
}

// block is where the store keeps some of a lease's quota. A request's refund goes to
// the block that paid for it, since an earlier block is dated too early to be spent again.
type block struct {
	// receipt is nil once a failure has left that place unknown.
	receipt *store.Receipt
}

// covers reports whether the lease can pay for r now.
func (s *lease) covers(r Request, now int64) bool {
	return now < s.ends && s.held-s.aside >= r.need() && s.limits.Equal(r.Limits)
}

// spend admits a request that the lease covers.
func (s *lease) spend(r Request, now int64) (decision.Decision, *Hold) {
	s.held -= r.Cost
	s.demand.add(r.Cost, now)
	var h *Hold
	if r.Refundable && r.Cost > 0 {
		h = s.shard.limiter.newLeasedHold(r, s)
	}
	if s.held <= s.low && s.trip == nil {
		s.renew(1, now)
	}
	return s.decision(now), h
}

// refund takes back what a block paid, if that is still the one being spent. Otherwise
// it returns the receipt that the store needs, which is nil if the charge must stand.
func (s *lease) refund(paid *block, amount int64) (decision.Decision, *store.Receipt) {
	s.shard.mu.Lock()
	defer s.shard.mu.Unlock()
	s.demand.takeBack(amount)
	if paid != s.block {
		return decision.Decision{}, paid.receipt
	}
	s.held += amount
	if now := s.shard.now(); now < s.ends {
		return s.decision(now), nil
	}
	return decision.Decision{}, nil
}

// chargedBeside notes a request that the store has charged, and not the lease.
func (s *lease) chargedBeside(r Request) {
	if r.questionsBefore >= s.answered {
		s.beside += r.Cost
	}
	if r.questionsBefore >= s.asked {
		s.besideNext += r.Cost
	}
}

// leaveOutOf takes what the lease holds out of the store's answer to r, if that is sure to include it.
func (s *lease) leaveOutOf(answer *store.Result, r Request) {
	if s.trip != nil || r.questionsBefore < s.answered || answer.Generation != s.answer.Generation {
		return
	}
	for i := range answer.Readings {
		reading := &answer.Readings[i]
		reading.Current = max(r.Cost, reading.Current-s.held)
	}
}

// decision tells how the key stands, with what the lease holds counted as remaining.
func (s *lease) decision(now int64) decision.Decision {
	d := decision.New(decision.Allowed, s.limits, func(i int) algorithms.Status {
		status := s.status(i, s.beside-s.held, now)
		if status.Used > 0 {
			status.Reset = max(status.Reset, 1) // the entry that it tells of may have expired since
		}
		return status
	})
	d.Source = decision.FromLease
	return d
}

// status reads window i of the store's last answer, with so much more usage.
func (s *lease) status(i int, more, now int64) algorithms.Status {
	reading := s.answer.Readings[i].Reading
	reading.Current = max(0, reading.Current+more)
	clock := s.storeClock(now)
	return s.limits.Algorithm.Status(s.limits.Windows[i], reading, 0, max(clock, s.answer.Now), clock)
}

// storeClock returns the earliest that the store's clock can be at now.
func (s *lease) storeClock(now int64) int64 { return s.answer.Clock + max(0, now-s.learned) }

// learn takes in an answer of the store.
func (s *lease) learn(answer *store.Result, asked, now int64) {
	s.answer.Set(answer)
	s.took, s.learned = max(1, now-asked), now
}
