package limiter

import (
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// State is what a zone keeps on this node from one config to the next.
type State struct {
	// Table is the zone's store, or its fallback if it has a shared one.
	Table *memory.Table

	clock    func() int64
	refusals refusals
	banned   bannedKeys
	queue    queue
	running  atomic.Int64 // requests that hold a slot
	stop     chan struct{}

	// Each config has its own leases, but during a reload two share the room for them.
	leaseBytes, sightingBytes atomic.Int64
}

// NewState returns an empty state on the given clock, which tells Unix
// milliseconds. Close it when no config has the zone any more.
func NewState(clock func() int64) *State {
	s := &State{Table: memory.NewTable(clock), clock: clock, stop: make(chan struct{})}
	s.refusals.table = s.Table
	go s.Table.SweepUntil(s.stop)
	return s
}

// Close stops the sweeping. Requests that are still running may go on using s.
func (s *State) Close() { close(s.stop) }

// Wake has the first of a key's waiters ask again.
func (s *State) Wake(key store.Key) { s.queue.wakeFirst(key) }
