package limiter

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	leaseShards = 64

	// Leases take up to one part in leaseShare of max_size, and sightings one in
	// sightingShare. Keys that find no room are decided by the store.
	leaseShare    = 4
	sightingShare = 16

	// These allow for a map that has just doubled. A lease has its timer, block and
	// trip, and a reading for each window.
	sightingBytes, leaseBytes, readingBytes = 120, 800, 48

	// After a lease is forfeited, its shard opens none for this many milliseconds.
	// Otherwise a store that loses answers would take a lease's worth each time.
	waryFor = 10 * longestLife

	// sightingsLast is in milliseconds.
	sightingsLast = 2 * longestLife
)

// leaseShard has the leases of some keys, and what it knows of those that may get one.
type leaseShard struct {
	limiter *Limiter

	mu     sync.Mutex
	leases map[store.Key]*lease
	closed bool

	// questions counts the leases that have been asked for.
	questions uint64

	// No key gets a first lease before waryUntil.
	waryUntil int64

	// sightings are dropped together, so that a flood of keys leaves nothing behind.
	sightings    map[store.Key]demand
	sightingsEnd int64
}

func newLeaseShards(l *Limiter) []leaseShard {
	shards := make([]leaseShard, leaseShards)
	for i := range shards {
		shards[i].limiter = l
	}
	return shards
}

func (l *Limiter) shardOf(key store.Key) *leaseShard { return &l.leases[key[0]%leaseShards] }

func (sh *leaseShard) now() int64 { return sh.limiter.state.clock() }

// serve admits a request from its key's lease, and waits for a renewal that could pay for
// it. Otherwise it returns an Undecided, and notes in r what the store's part needs to know.
func (sh *leaseShard) serve(r *Request) (decision.Decision, *Hold) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	defer func() { r.questionsBefore = sh.questions }()
	s := sh.leases[r.Key]
	if s == nil || !s.limits.Equal(r.Limits) {
		return decision.Decision{}, nil
	}
	now, source := sh.now(), decision.FromLease
	if now >= s.ends && s.trip == nil {
		s.renewOrGiveBack(now)
	}
	if !s.covers(*r, now) && s.trip != nil && s.trip.brings >= r.need() {
		r.storeFailed = s.awaitTrip()
		now, source = sh.now(), decision.FromAwaitedLease
	}
	if !s.covers(*r, now) {
		return decision.Decision{}, nil
	}
	d, h := s.spend(*r, now)
	d.Source = source
	return d, h
}

// admitted notes a request that the store has admitted itself, and leases if the key is
// busy. It takes what this node's lease holds out of the answer's usage.
func (sh *leaseShard) admitted(r Request, answer *store.Result, asked int64) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	now := sh.now()
	if s := sh.leases[r.Key]; s != nil {
		s.chargedBeside(r)
		if s.limits.Equal(r.Limits) {
			s.leaveOutOf(answer, r)
			s.demand.add(r.Cost, now)
			if s.trip == nil && s.held < r.need() {
				s.renew(r.need(), now)
			}
		}
		return
	}

	seen := sh.sight(r, now)
	if seen.requests < busyRequests || sh.closed || now < sh.waryUntil {
		return
	}
	// Keys near their limit come here with every request, so it allocates nothing for them.
	candidate := lease{shard: sh, key: r.Key, limits: r.Limits, demand: seen, answer: *answer, took: max(1, now-asked), learned: now}
	if _, worthwhile := candidate.nextLease(1, now); worthwhile {
		sh.open(candidate, now)
	}
}

// sight counts a request of a key that has no lease, and returns the key's demand.
func (sh *leaseShard) sight(r Request, now int64) demand {
	seen, known := sh.sightings[r.Key]
	if !known && !sh.limiter.reserve(&sh.limiter.state.sightingBytes, sightingBytes, sightingShare) {
		return demand{}
	}
	if now-seen.since > lifeOf(r.Limits) {
		seen = demand{since: now}
	}
	seen.add(r.Cost, now)
	if sh.sightings == nil {
		sh.sightings, sh.sightingsEnd = map[store.Key]demand{}, now+sightingsLast
		time.AfterFunc(millis(sightingsLast), sh.dropSightings)
	}
	sh.sightings[r.Key] = seen
	return seen
}

func (sh *leaseShard) dropSightings() {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if left := sh.sightingsEnd - sh.now(); left > 0 && !sh.closed {
		time.AfterFunc(millis(left), sh.dropSightings)
		return
	}
	sh.limiter.release(&sh.limiter.state.sightingBytes, sightingBytes*int64(len(sh.sightings)))
	sh.sightings = nil
}

func (s *lease) bytes() int64 { return leaseBytes + readingBytes*int64(len(s.limits.Windows)) }

// open fetches a key's first lease, if there is room to keep it.
func (sh *leaseShard) open(s lease, now int64) {
	if !sh.limiter.reserve(&sh.limiter.state.leaseBytes, s.bytes(), leaseShare) {
		return
	}
	s.answer.Readings = slices.Clone(s.answer.Readings)
	if sh.leases == nil {
		sh.leases = map[store.Key]*lease{}
	}
	sh.leases[s.key], sh.sightings[s.key] = &s, demand{}
	s.renew(1, now)
}

func (sh *leaseShard) remove(s *lease) {
	delete(sh.leases, s.key)
	sh.limiter.release(&sh.limiter.state.leaseBytes, s.bytes())
	if len(sh.leases) == 0 {
		sh.leases = nil // a map never shrinks
	}
}

// makeRoom reports whether a request that the store has refused is worth another try
// because of what this node holds. A lease that cannot pay for it is given back first,
// since it would make the refusal, or its numbers, untrue.
func (sh *leaseShard) makeRoom(r Request) bool {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	s := sh.leases[r.Key]
	if s == nil || s.trip != nil && s.awaitTrip() != nil {
		return false
	}
	return s.covers(r, sh.now()) || s.held > 0 && s.surrender() == nil
}

func (sh *leaseShard) has(key store.Key) bool {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	return sh.leases[key] != nil
}

// surrender gives back the key's lease, if it has one.
func (sh *leaseShard) surrender(key store.Key) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if s := sh.leases[key]; s != nil {
		_ = s.surrender() // the observer has heard of any failure
	}
}

// close ends the taking of leases, and returns the keys that have one.
func (sh *leaseShard) close() []store.Key {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.closed = true
	return slices.Collect(maps.Keys(sh.leases))
}

// reserve counts bytes against max_size, unless that takes total past one part in share of it.
func (l *Limiter) reserve(total *atomic.Int64, bytes, share int64) bool {
	if total.Add(bytes) > l.MaxBytes/share {
		total.Add(-bytes)
		return false
	}
	l.state.Table.Reserve(bytes)
	l.local.MakeRoom()
	return true
}

func (l *Limiter) release(total *atomic.Int64, bytes int64) {
	total.Add(-bytes)
	l.state.Table.Reserve(-bytes)
}
