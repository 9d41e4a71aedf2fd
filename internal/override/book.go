package override

import (
	"iter"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Table is one zone's overrides on this node. It outlives a config, and is safe for
// concurrent use. A nil Table has none, and takes no changes.
type Table struct {
	clock   func() int64
	edition atomic.Pointer[edition]
	changes atomic.Uint64

	// source is nil for a zone in memory.
	source *source

	// One check or change is under way at a time. turn is closed when that ends.
	mu   sync.Mutex
	turn chan struct{}
}

// New returns the empty book of a zone in memory. The clock tells Unix milliseconds.
func New(clock func() int64) *Table {
	b := &Table{clock: clock}
	b.edition.Store(new(edition))
	return b
}

// Of returns what is in force for a key, by this node's copy.
func (b *Table) Of(key store.Key) InForce {
	if b == nil {
		return InForce{}
	}
	e := b.edition.Load()
	if o, found := e.find(key); found {
		return o.at(b.clock() + e.skew)
	}
	return InForce{}
}

// All yields each key that has a ban or a grant in force, in no order.
func (b *Table) All() iter.Seq2[store.Key, InForce] {
	e := b.edition.Load()
	now := b.clock() + e.skew
	return func(yield func(store.Key, InForce) bool) {
		for _, p := range e.pages {
			for key, o := range p {
				if f := o.at(now); f.Any() && !yield(key, f) {
					return
				}
			}
		}
	}
}

// takeTurn returns the turn under way, and whether it is a new one, which the caller must end.
func (b *Table) takeTurn() (turn <-chan struct{}, own bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	own = b.turn == nil
	if own {
		b.turn = make(chan struct{})
	}
	return b.turn, own
}

func (b *Table) awaitOwnTurn() {
	for turn, own := b.takeTurn(); !own; turn, own = b.takeTurn() {
		<-turn
	}
}

func (b *Table) endTurn() {
	b.mu.Lock()
	defer b.mu.Unlock()
	close(b.turn)
	b.turn = nil
}

// publish needs the turn.
func (b *Table) publish(e *edition) {
	old := b.edition.Swap(e)
	for p := range e.pages {
		if e.tokens[p] == old.tokens[p] {
			continue
		}
		b.changes.Add(1)
		if b.source != nil {
			b.source.tell(old.pages[p], e.pages[p])
		}
	}
}
