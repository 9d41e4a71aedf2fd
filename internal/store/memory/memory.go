// Package memory is the store that keeps one zone's usage in this process.
//
// It takes memory as keys arrive and gives it back when they go idle. At its
// ceiling it forgets keys, which then start again with a full quota. The smallest
// usage goes first, and of equals the least recently seen, so that invented keys do
// not push out a customer. A quarter of the table is kept for the keys seen last, or
// a new key would be forgotten before it could reach its limit. Keys that are banned
// or at their limit are spared for as long as they fill less than half of it.
//
// Sliding windows and bans count by the table's clock, which never steps. Calendar
// windows follow the system's, and snapshots are dated by it.
package memory

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

const shardCount = 64

// Table holds the keys. It outlives a config, so it has no ceiling of its own.
type Table struct {
	shards [shardCount]shard
	seed   maphash.Seed // clients can choose digests, but not their place here
	clock  func() int64

	// Offset returns how far the system's clock is ahead when the table's shows now. An owner
	// whose clock is not the node's replaces it before the table is used.
	Offset func(now int64) int64

	// Budget counts the keys' bytes, and all else that the node keeps for the zone.
	Budget keymap.Budget

	// inFlight is never evicted, or pending charges would look settled and slots free.
	// It has no more records than there are requests, each of which removes its own.
	inFlight keymap.Map[ledger.InFlightList]

	// A key's entry in bans lasts as long as its record.
	bans keymap.Map[BanRecord]

	// heldLong is whether the table has ever held a long window or a ban.
	heldLong atomic.Bool

	// stepped is whether the system's clock has ever differed from the table's.
	stepped atomic.Bool

	recency         recency
	keys            atomic.Int64
	sparedBytes     atomic.Int64
	evictions       atomic.Int64
	lastVictimUsage atomic.Int64
}

// Stats describe a table.
type Stats struct {
	Keys, Bytes, Evictions int64
}

// NewTable returns an empty table that reads the given clock, in Unix
// milliseconds. Its owner calls Sweep to free idle keys.
func NewTable(now func() int64) *Table {
	t := &Table{seed: maphash.MakeSeed(), clock: now, Offset: clock.OffsetAt}
	t.inFlight.Budget, t.bans.Budget = &t.Budget, &t.Budget
	return t
}

// Stats returns the table's present size and its evictions so far.
func (t *Table) Stats() Stats {
	return Stats{Keys: t.keys.Load(), Bytes: t.Budget.Used(), Evictions: t.evictions.Load()}
}

// Store is a table under a ceiling.
type Store struct {
	Table    *Table
	MaxBytes int64

	// Evicted, if set, is called after live keys were evicted, with none of the table's locks held.
	Evicted func()
}

// Do implements store.Store, and never fails.
func (s *Store) Do(op *store.Op, result *store.Result) error {
	if grew := s.Table.apply(op, result); grew {
		s.makeRoomFor(op.Key)
	}
	return nil
}

func (t *Table) hash(key store.Key) uint64 { return maphash.Comparable(t.seed, key) }

func (t *Table) apply(op *store.Op, result *store.Result) (grew bool) {
	hash := t.hash(op.Key)
	s := &t.shards[hash%shardCount]
	s.mu.Lock()
	defer s.mu.Unlock()
	clock := t.now(s)
	if t.stepped.Load() && op.Kind != store.Reset && hasCalendarWindow(op.Limits) {
		return t.applyShifted(s, hash, op, clock, result)
	}
	return t.dispatch(s, hash, op, clock, result)
}

func (t *Table) dispatch(s *shard, hash uint64, op *store.Op, clock int64, result *store.Result) (grew bool) {
	switch {
	case op.BanTerms != nil:
		return t.applyBan(s, hash, op, clock, result)
	case op.Tracking != nil:
		return t.applyTracked(s, hash, op, clock, result)
	}
	return t.applyToRecord(s, hash, op, clock, result)
}

func (t *Table) applyTracked(s *shard, hash uint64, op *store.Op, clock int64, result *store.Result) (grew bool) {
	lists := t.inFlight.Lock(op.Key)
	defer lists.Unlock()
	list := lists.Get(op.Key)
	grew = t.applyToRecord(s, hash, list.Screen(op, clock), clock, result)
	added := list.Apply(op, result) && op.Acquires()
	if list.Len() == 0 {
		lists.Delete(op.Key)
	} else {
		lists.Put(op.Key, list, list.HeapBytes())
	}
	return grew || added
}

func (t *Table) applyToRecord(s *shard, hash uint64, op *store.Op, clock int64, result *store.Result) (grew bool) {
	link := s.find(hash, op.Key)
	if link == nil {
		fresh := record{key: op.Key}
		if !fresh.ledger.Apply(op, clock, result) {
			return false
		}
		r := t.insert(s, hash, fresh)
		t.trackLong(r, clock)
		t.touch(s, r, sparedUntil(op, result))
		return true
	}

	r := *link
	before := r.bytes()
	if changed := r.ledger.Apply(op, clock, result); changed {
		t.trackLong(r, clock)
	}
	growth := t.accountGrowth(r, before)
	if r.ledger.Empty() && (op.Kind == store.Reset || t.isIdle(r, clock)) {
		t.remove(s, link)
		return false
	}
	if op.Kind != store.Survey {
		t.touch(s, r, sparedUntil(op, result))
	}
	return growth > 0
}

// accountGrowth adds the change in a record's size to the table's byte counts, and returns the change.
func (t *Table) accountGrowth(r *record, before int64) (growth int64) {
	growth = r.bytes() - before
	t.Budget.Add(growth)
	if growth != 0 && r.sparedUntil != 0 {
		t.sparedBytes.Add(growth)
	}
	return growth
}

// touch keeps what eviction needs to know: that the key was just seen, and for how long to spare it.
func (t *Table) touch(s *shard, r *record, sparedUntil int64) {
	s.ticks++
	if t.recency.running.Load() {
		t.recency.see(r, t.keys.Load())
	}
	t.spare(r, sparedUntil)
}

// sparedUntil returns how long an operation has left its key banned or out of quota, or 0.
func sparedUntil(op *store.Op, result *store.Result) int64 {
	until := result.BannedUntil
	for i, w := range op.Limits.Windows {
		until = max(until, outOfQuotaUntil(w, op.Limits.Algorithm.Used(w, result.Readings[i].Reading, result.Now), op.Cost, result.Now))
	}
	return until
}

// limitedUntil is sparedUntil for a record whose usage came from elsewhere.
func (r *record) limitedUntil(limits *store.Limits, now int64) int64 {
	var readings [store.MaxWindows]store.Reading
	peek, result := store.Op{Limits: limits, Cost: 1}, store.Result{Readings: readings[:0]}
	r.ledger.Apply(&peek, now, &result)
	return sparedUntil(&peek, &result)
}

func outOfQuotaUntil(w algorithms.Window, used, cost, now int64) int64 {
	if used+min(cost, w.Limit) <= w.Limit {
		return 0
	}
	return now + w.Size
}

func (t *Table) spare(r *record, until int64) {
	switch {
	case r.sparedUntil == 0 && until != 0:
		t.sparedBytes.Add(r.bytes())
	case r.sparedUntil != 0 && until == 0:
		t.sparedBytes.Add(-r.bytes())
	}
	r.sparedUntil = until
}
