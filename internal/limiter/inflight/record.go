// Package inflight tells every node of the requests that are running: which charges may
// yet be given back, and which slots are held. Each such request has a record in the
// store, which a take writes in the same atomic step as its charge.
package inflight

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Store is where records are kept.
type Store interface {
	store.Store

	// Correct is Do for a refund, a late cost, a ban, forgiving, or the removal of a record.
	// What fails is done later, once, and then removes any record that it names.
	Correct(op *store.Op, result *store.Result) error

	// Source is FromStore for a store that outlives this node, whose records need a heartbeat.
	Source() decision.Source
}

func isShared(s Store) bool { return s.Source() == decision.FromStore }

// Track returns what a take does to the key's records. It writes a new one if it has a
// pending amount or claims a slot, and if it is refused it may read the others.
func Track(s Store, pending int64, slot, read bool) *store.Tracking {
	t := &store.Tracking{InFlight: store.InFlight{Amount: pending, Slot: slot}, Claim: slot, Life: lifeIn(s), Read: read}
	if !t.Empty() {
		t.ID = newID()
	}
	return t
}

func newID() uint64 { return rand.Uint64() | 1 }

// Record keeps up one request's record in one store, until it has neither a charge nor a slot.
type Record struct {
	store  Store
	key    store.Key
	limits *store.Limits

	// mu is held during a call, so that no heartbeat is sent after the removal.
	mu     sync.Mutex
	value  store.InFlight
	stored bool // the store may have the record
	timer  *time.Timer
}

// Adopt takes over the record that a take has written. If it wrote none, the Record is empty.
func Adopt(s Store, take *store.Op, result *store.Result) *Record {
	r := &Record{store: s, key: take.Key, limits: take.Limits}
	if result.OK && take.Tracking != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.value = take.Tracking.InFlight
		r.value.Generation, r.value.Time = result.Generation, result.Now
		r.scheduleAfter(result, nil)
	}
	return r
}

// AddSlot records a slot that is never refused. In memory it does so at once. A shared
// store has just failed the request, so there it waits to see if the request lasts.
func AddSlot(s Store, key store.Key, limits *store.Limits) *Record {
	r := &Record{store: s, key: key, limits: limits, value: store.InFlight{ID: newID(), Slot: true}}
	r.mu.Lock()
	defer r.mu.Unlock()
	if isShared(s) {
		r.writeAfter(RetryAfter)
	} else {
		r.write()
	}
	return r
}

// ClaimSlot records a slot in this node's memory. It returns nil if the node's own requests hold them all.
func ClaimSlot(s Store, key store.Key, limits *store.Limits) *Record {
	slotsOnly := limits.WithRates(limits.AllRates()[len(limits.Windows):])
	slotsOnly.NoBans = true
	var result store.Result
	op := store.Op{Kind: store.Take, Key: key, Limits: slotsOnly, Cost: 1, Tracking: Track(s, 0, true, false)}
	if s.Do(&op, &result) != nil || !result.OK {
		return nil
	}
	return Adopt(s, &op, &result)
}

// HasCharge reports whether the record shows a charge as pending. A nil Record has none.
func (r *Record) HasCharge() bool {
	if r == nil {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.value.Amount > 0
}

// Settle runs a correction, and in the same step takes the charge off the record, and the
// slot too unless it is to be kept. read asks for the result's Pending.
func (r *Record) Settle(op *store.Op, result *store.Result, keepSlot, read bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.value.Amount, r.value.Slot = 0, keepSlot
	if r.value.ID != 0 || read || r.limits.HasSlots {
		op.Tracking = &store.Tracking{InFlight: r.value, Life: lifeIn(r.store), Read: read, ReadAlways: read}
	}
	err := r.store.Correct(op, result)
	if keepSlot && (err != nil || result.Untracked) {
		r.value.ID, r.stored = newID(), false // the old record shows the charge as pending until it is corrected
	}
	r.scheduleAfter(result, err)
	return err
}

// FreeSlot waits for the store, so that a client which sends one request after another
// never finds its own last one in the way. A nil Record has no slot.
func (r *Record) FreeSlot() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.value.Slot {
		r.value.Slot = false
		r.write()
	}
}
