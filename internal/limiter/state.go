package limiter

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/lease"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// State is what a zone keeps on this node from one config to the next.
type State struct {
	// Table is the zone's store, or its fallback if it has a shared one. Its Budget counts the rest too.
	Table *memory.Table

	clock        func() int64
	shared       backend.State
	queues       *queue.Queues
	leaseBudgets lease.Budgets
	running      atomic.Int64 // requests that hold a slot
}

// NewState returns an empty state on the given clock, which tells Unix milliseconds.
// Its owner gives it to a Sweeper.
func NewState(clock func() int64) *State {
	table := memory.NewTable(clock)
	return &State{
		Table: table, clock: clock,
		shared: backend.NewState(&table.Budget, clock), queues: queue.New(&table.Budget), leaseBudgets: lease.NewBudgets(&table.Budget),
	}
}

// Wake has the first of a key's waiters ask again.
func (s *State) Wake(key store.Key) { s.queues.WakeFirst(key) }

// Journal has what the zone's shared store has yet to take.
func (s *State) Journal() *backend.Journal { return s.shared.Journal }

// Sweep frees what has expired.
func (s *State) Sweep() {
	if s.Table.Budget.Used() > 0 {
		s.Table.Sweep()
		s.shared.Sweep()
	}
}

// Sweeper sweeps any number of states with one goroutine, which takes about 1% of a core at most.
type Sweeper struct {
	states sync.Map // has each *State as a key
	stop   chan struct{}
}

// NewSweeper returns a Sweeper that runs until it is closed.
func NewSweeper() *Sweeper {
	s := &Sweeper{stop: make(chan struct{})}
	go s.run()
	return s
}

// Add has a state swept until it is removed.
func (s *Sweeper) Add(state *State) { s.states.Store(state, nil) }

// Remove stops sweeping a state. Requests that are still running may go on using the state.
func (s *Sweeper) Remove(state *State) { s.states.Delete(state) }

// Close ends the goroutine.
func (s *Sweeper) Close() { close(s.stop) }

func (s *Sweeper) run() {
	for pause := time.Second; ; {
		select {
		case <-s.stop:
			return
		case <-time.After(pause):
		}
		began := time.Now()
		for state := range s.states.Range {
			state.(*State).Sweep()
		}
		pause = min(time.Second+100*time.Since(began), time.Minute)
	}
}
