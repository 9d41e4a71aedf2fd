// Package fleettest lends real stores to nodes on testing/synctest's clock, over a
// network that a test controls.
package fleettest

import (
	"cmp"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// Store runs calls outside synctest's bubble, whose time stands still meanwhile.
type Store struct {
	// Ahead is how far the store's clock is ahead of the bubble's.
	Ahead time.Duration

	real  store.Store
	clock atomic.Int64

	mu    sync.Mutex
	calls chan func() error
	errs  chan error
}

// Start returns the store named memory, redis or postgres. It is called outside the bubble,
// in a package whose TestMain calls testserver.Main.
func Start(t *testing.T, name string) *Store {
	s := &Store{calls: make(chan func() error), errs: make(chan error)}
	switch name {
	case "memory":
		s.real = &memory.Store{Table: memory.NewTable(s.clock.Load), MaxBytes: 1 << 30}
		return s
	case "redis":
		s.real = redis.New(redis.Options{Addresses: []string{testserver.SharedRedis(t).KeepingKeys()}, Prefix: testserver.Namespace(), Timeout: time.Minute, Clock: s.clock.Load})
	case "postgres":
		pool, _ := postgres.ParseURL(Postgres(t).URL)
		s.real = postgres.New(postgres.Options{Pool: pool, Table: []string{testserver.Namespace()}, Timeout: time.Minute, Clock: s.clock.Load})
	}
	t.Cleanup(s.real.(*shared.Store).Close)
	t.Cleanup(func() { close(s.calls) })
	go func() {
		for call := range s.calls {
			s.errs <- call()
		}
	}()
	return s
}

var keepRows sync.Once

// Postgres returns the package's server, which sweeps no rows, since each test's clock starts anew.
func Postgres(t *testing.T) *testserver.Postgres {
	server := testserver.SharedPostgres(t)
	keepRows.Do(func() { server.Query(testserver.KeepRows) })
	return server
}

// Do implements store.Store.
func (s *Store) Do(op *store.Op, result *store.Result) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clock.Store(time.Now().Add(s.Ahead).UnixMilli())
	if _, inMemory := s.real.(*memory.Store); inMemory {
		return s.real.Do(op, result)
	}
	s.calls <- func() error { return s.real.Do(op, result) }
	return <-s.errs
}

// Network is what happens to one call.
type Network struct {
	There, Back time.Duration

	// A call with Unsent fails at once. One with Lost runs, and then fails. One with Vanished
	// fails in the same way, but has not run.
	Unsent, Lost, Vanished error

	// Untraceable leaves no way to find out that a Lost call has run.
	Untraceable bool
}

// Far is a round trip of 30 ms, and Down a store that is known to have failed.
var (
	Far  = Network{There: 15 * time.Millisecond, Back: 15 * time.Millisecond}
	Down = Network{Unsent: shared.ErrDown}
)

// ErrLost is the error of a call that may have run.
var ErrLost = errors.New("the reply was lost")

// Link is one node's way to a store. It has no delay and no fault until it is given some.
type Link struct {
	store.Scanner // nil, since no test scans through a link
	Store         *Store

	// Calls counts those that were not Down, and Leases the leases asked for.
	Calls, Leases atomic.Int64

	// OutageEnded is what the link says of its last outage.
	OutageEnded atomic.Pointer[time.Time]

	network atomic.Pointer[func(*store.Op) Network]
}

// Over gives every call the same fate.
func (l *Link) Over(n Network) { l.OverEach(func(*store.Op) Network { return n }) }

// OverEach has a function decide the fate of each call.
func (l *Link) OverEach(network func(*store.Op) Network) { l.network.Store(&network) }

// Do implements store.Store.
func (l *Link) Do(op *store.Op, result *store.Result) error {
	if op.Kind == store.Lease {
		l.Leases.Add(1)
	}
	var n Network
	if network := l.network.Load(); network != nil {
		n = (*network)(op)
	}
	if !errors.Is(n.Unsent, shared.ErrDown) {
		defer l.Calls.Add(1)
	}
	if n.Unsent != nil {
		return n.Unsent
	}
	time.Sleep(n.There)
	if n.Vanished != nil {
		return store.Doubt(n.Vanished, new(store.Ticket))
	}
	var answer store.Result
	err := l.Store.Do(op, &answer)
	time.Sleep(n.Back)
	switch {
	case err != nil:
		return err
	case n.Lost != nil && n.Untraceable:
		return store.Doubt(n.Lost, nil)
	case n.Lost != nil:
		return store.Doubt(n.Lost, &store.Ticket{Outcome: store.OutcomeOf(&answer)})
	}
	result.Set(&answer)
	return nil
}

// SinceOutage goes by what the test has set.
func (l *Link) SinceOutage(store.Key) time.Duration {
	return time.Since(*cmp.Or(l.OutageEnded.Load(), new(time.Time)))
}
