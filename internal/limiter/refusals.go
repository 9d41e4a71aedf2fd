package limiter

import (
	"encoding/binary"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

const (
	// freshFor bounds, in milliseconds, how long a node can miss a reset or a
	// refund that was made on another.
	freshFor = 1000

	// Refusals take up to one part in refusalShare of max_size.
	refusalShare = 4

	// evictionSample refusals compete for each place that is needed.
	evictionSample = 8

	sweepPause = 10 * time.Second
	sweepStep  = 1024 // refusals under one hold of the lock
)

// refusals remembers a shared store's last refusal of each key. While that is
// fresh it stands in for the store, so a flood from a refused key barely reaches
// it. After that it serves the fallback, which would otherwise forgive the key.
type refusals struct {
	table    *memory.Table // which gives up the room
	sweeping sync.Once     // begins with the first refusal

	mu    sync.Mutex
	byKey map[store.Key]*refusal
	bytes int64

	// changes counts this node's changes to keys, which share the counters.
	changes [1024]uint32
	resets  uint32
}

// memo is how things stood when a question went to the store.
type memo struct {
	asked           int64
	changes, resets uint32
	known           *refusal
}

func (rs *refusals) changesOf(key store.Key) *uint32 {
	return &rs.changes[int(binary.LittleEndian.Uint16(key[:]))%len(rs.changes)]
}

// changesTo returns a number that moves on whenever this node changes the key.
func (rs *refusals) changesTo(key store.Key) uint32 {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return *rs.changesOf(key)
}

func (rs *refusals) memo(key store.Key, now int64) memo {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.memoLocked(key, now)
}

func (rs *refusals) memoLocked(key store.Key, now int64) memo {
	return memo{asked: now, changes: *rs.changesOf(key), resets: rs.resets, known: rs.byKey[key]}
}

// recall repeats a refusal if the store has just refused the very same question.
// Other limits, another cost or another config go to the store, with the memo: a
// reload may have brought another store, or another way to count.
func (rs *refusals) recall(limiter uint64, request Request, now int64) (decision.Decision, memo) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	m := rs.memoLocked(request.Key, now)
	switch r := m.known; {
	case r == nil:
	case now < r.freshEnds && r.limiter == limiter && r.cost == request.need() && r.decision.Limits.Equal(request.Limits):
		return r.repeat(now), m
	default:
		r.freshEnds = 0 // this request may well be charged, and outdate it
	}
	return decision.Decision{}, m
}

// uphold refuses a take without the store, if that left the key banned, or waiting
// for no more than the take asks of the same rates. Otherwise it is Undecided.
func (rs *refusals) uphold(op *store.Op, now int64) decision.Decision {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	var d decision.Decision
	switch r := rs.byKey[op.Key]; {
	case r == nil:
		return d
	case r.covers(op.Limits, op.Cost, now):
		d = r.repeat(now)
	case now < r.banEnds && !op.Limits.NoBans:
		blank := func(int) algorithms.Status { return algorithms.Status{} }
		d = decision.New(decision.Refused, op.Limits, blank).WithBan(r.learned+r.decision.BanLeft, now)
	case r.earlier.covers(op.Limits, op.Cost, now):
		d = r.earlier.repeat(now)
	default:
		return d
	}
	d.Source = decision.FromMemory
	return d.ForCost(op.Cost)
}

// remember keeps the refusal or ban that a call got from the store.
func (l *Limiter) remember(c *call, d decision.Decision, m memo, repeatable bool) {
	// The store decided at some time between asked and now. Counting from the
	// former refuses no rightful retry, and from the latter promises none too soon.
	r := &refusal{decision: d, limiter: l.number, cost: c.op.Cost, learned: l.state.clock()}
	if repeatable {
		r.freshEnds = m.asked + min(d.Wait(), freshFor)
	}
	// Only the fallback has a use for more, and it knows itself what can never fit.
	if l.OnError != OnErrorDeny {
		r.banEnds = m.asked + d.BanLeft
		if d.Wait() != algorithms.Never {
			r.waitEnds = m.asked + d.Wait()
		}
	}
	rs := &l.state.refusals
	rs.sweeping.Do(func() { go rs.sweepUntil(l.state.stop, l.state.clock) })
	rs.add(c.op.Key, r, m, l.MaxBytes/refusalShare)
	l.local.MakeRoom()
}

func (rs *refusals) add(key store.Key, r *refusal, m memo, maxBytes int64) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if *rs.changesOf(key) != m.changes {
		r.freshEnds = 0 // a refund may have overtaken the refusal
	}
	if rs.resets != m.resets || r.ends() <= r.learned {
		return
	}
	r.keepCheapest(rs.byKey[key])
	rs.remove(key)
	if rs.byKey == nil {
		rs.byKey = map[store.Key]*refusal{}
	}
	rs.byKey[key] = r
	rs.account(r.bytes())
	// After a reload has lowered max_size, the refusals that follow share the work.
	for evicted := 0; rs.bytes > maxBytes && evicted < evictionSample; evicted++ {
		rs.remove(rs.leastUseful(r.learned))
	}
}

// leastUseful picks from a sample. A ban outranks a wait, and then a later end an earlier.
func (rs *refusals) leastUseful(now int64) (victim store.Key) {
	var least *refusal
	sampled := 0
	for key, r := range rs.byKey {
		banned := r.banEnds > now
		if least == nil || !banned && least.banEnds > now || banned == (least.banEnds > now) && r.ends() < least.ends() {
			victim, least = key, r
		}
		sampled++
		if sampled == evictionSample {
			break
		}
	}
	return victim
}

func (rs *refusals) account(bytes int64) {
	rs.bytes += bytes
	rs.table.Reserve(bytes)
}

func (rs *refusals) remove(key store.Key) {
	if r := rs.byKey[key]; r != nil {
		delete(rs.byKey, key)
		rs.account(-r.bytes())
	}
}

// admitted forgets the refusal that was known before the store admitted the key.
func (rs *refusals) admitted(key store.Key, m memo) {
	if m.known == nil {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byKey[key] == m.known {
		rs.remove(key)
	}
}

// changed forgets as much as op makes untrue. A reset holds on this node even
// if the store has failed it.
func (rs *refusals) changed(op *store.Op, done bool) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	*rs.changesOf(op.Key)++
	switch r := rs.byKey[op.Key]; {
	case op.Kind == store.Reset:
		rs.resets++
		rs.remove(op.Key)
	case r == nil:
	case op.Lowers() && done:
		r.freshEnds, r.waitEnds = 0, 0
		if r.earlier != nil {
			r.earlier.waitEnds = 0
		}
	default:
		r.freshEnds = 0
	}
}

// sweepUntil frees the refusals that have ended, until stop is closed.
func (rs *refusals) sweepUntil(stop <-chan struct{}, clock func() int64) {
	for {
		select {
		case <-stop:
			return
		case <-time.After(sweepPause):
			rs.sweep(clock())
		}
	}
}

func (rs *refusals) sweep(now int64) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	seen := 0
	for key, r := range rs.byKey {
		if r.ends() <= now {
			rs.remove(key)
		}
		seen++
		if seen%sweepStep == 0 {
			rs.mu.Unlock() // lets requests in
			rs.mu.Lock()
		}
	}
	if len(rs.byKey) == 0 {
		rs.byKey = nil // a map never shrinks
	}
}
