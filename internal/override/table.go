package override

import (
	"iter"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Table is one zone's overrides on this node. It outlives a config, and is safe for
// concurrent use. A nil Table has none, and takes no changes.
type Table struct {
	clock    func() int64
	snapshot atomic.Pointer[snapshot]
	changes  atomic.Uint64
	ranges   atomic.Pointer[key.Ranges[store.Key]] // nil unless a range is banned

	endingPardon sync.Mutex

	// source is nil for a zone in memory.
	source *source

	// One update, which is a check or a change, runs at a time. updating is closed when it ends.
	mu       sync.Mutex
	updating chan struct{}
}

// New returns the empty table of a zone in memory. The clock tells Unix milliseconds.
func New(clock func() int64) *Table {
	t := &Table{clock: clock}
	t.snapshot.Store(&noOverrides)
	return t
}

// Of returns what is in force for a key, by this node's copy.
func (t *Table) Of(key store.Key) InForce {
	if t == nil {
		return InForce{}
	}
	snap := t.snapshot.Load()
	if o, found := snap.find(key); found {
		return o.at(t.clock() + snap.skew)
	}
	return InForce{}
}

// Has reports whether a key has a ban, a grant or a pardon in force. In a zone that has never
// had an override, it reads no filter.
func (t *Table) Has(key store.Key) bool {
	return t != nil && t.snapshot.Load() != &noOverrides && t.Of(key).Any()
}

// All yields each key that has a ban, a grant or a pardon in force, in no order.
func (t *Table) All() iter.Seq2[store.Key, InForce] { return t.snapshot.Load().all(t.clock()) }

func (t *Table) isEmpty() bool {
	for range t.All() {
		return false
	}
	return true
}

// adopt gives a new table a copy from elsewhere.
func (t *Table) adopt(snap *snapshot, from origin) {
	t.snapshot.Store(snap)
	if t.indexRanges(snap); !t.isEmpty() {
		t.changes.Add(1)
	}
	if t.source != nil && from.Store == t.source.origin.Load().Store {
		t.source.origin.Store(&from)
	}
}

// tryBeginUpdate begins an update unless one is running, and returns a channel that is closed when the
// update ends. If own is set, the caller has begun the update and must call endUpdate.
func (t *Table) tryBeginUpdate() (done <-chan struct{}, own bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	own = t.updating == nil
	if own {
		t.updating = make(chan struct{})
	}
	return t.updating, own
}

func (t *Table) beginUpdate() {
	for done, own := t.tryBeginUpdate(); !own; done, own = t.tryBeginUpdate() {
		<-done
	}
}

func (t *Table) endUpdate() {
	t.mu.Lock()
	defer t.mu.Unlock()
	close(t.updating)
	t.updating = nil
}

// publish makes snap the table's copy, and reports the changed pages. The caller has begun an update.
func (t *Table) publish(snap *snapshot) {
	old := t.snapshot.Load()
	if snap.tokens == noOverrides.tokens && old == &noOverrides {
		return
	}
	t.snapshot.Store(snap)
	if snap.tokens != old.tokens {
		t.indexRanges(snap)
	}
	for p := range snap.pages {
		if snap.tokens[p] == old.tokens[p] {
			continue
		}
		t.changes.Add(1)
		if t.source != nil {
			t.source.notify(old.pages[p], snap.pages[p])
		}
	}
}
