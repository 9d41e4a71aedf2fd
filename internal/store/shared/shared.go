// Package shared is the way to a store that nodes share. It makes a store.Store
// of a Backend, and owns all that the backends have in common:
//
//   - Calls that arrive while a batch is in flight travel together in the next
//     (pipeline.go, batch.go), and a lone call leaves at once.
//   - A server gets as much as it answers in good time (congestion.go). Beyond
//     that, the zone with the most queued gives way (queue.go).
//   - Deadlines leave out the time that the node is short of CPU (clock.go).
//   - Probes, and nothing else, say whether a server is down (health.go, check.go).
package shared

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const defaultMaxQueue = 1 << 16

var (
	// ErrBusy means that the store had more to do than it could answer in time.
	// Clients can cause a backlog, so this error must not lift a limit.
	ErrBusy = errors.New("the store cannot keep up")

	// ErrDown means that the store is known to be failing, and was not asked.
	ErrDown = errors.New("the store is down")
)

// Unsent is the error of a call that has not run, and never will.
type Unsent struct{ Cause error }

func (e Unsent) Error() string { return e.Cause.Error() }

func (e Unsent) Unwrap() error { return e.Cause }

// Full is the error of a server that has no room. It can still read and delete.
type Full struct{ Cause error }

func (e Full) Error() string { return e.Cause.Error() }

func (e Full) Unwrap() error { return e.Cause }

// Denied is the error of a metadata call or a probe for which the store's user lacks
// a right. It says nothing about the server's health, nor about other zones.
type Denied struct{ error }

// Deny wraps an error as Denied.
func Deny(err error) error { return Unsent{Denied{err}} }

// NeverRan reports whether a failed call was not even tried by the server.
func NeverRan(err error) bool {
	_, unsent := errors.AsType[Unsent](err)
	return unsent || errors.Is(err, ErrDown)
}

// Options are a Store's bounds.
type Options struct {
	// Timeout is how long the store may keep a caller waiting.
	Timeout time.Duration

	// Location is the same for stores that hold the same data.
	Location string

	// MayBeVolatile is for a backend whose Conns are Volatile.
	MayBeVolatile bool

	// MaxQueue is how many calls may wait in a pipeline. The default is 65,536.
	MaxQueue int

	// Clock times outages and the pauses between probes. The default is the system's.
	Clock Clock
}

// Clock tells the time, as package time does.
type Clock interface {
	Now() time.Time
	After(time.Duration) <-chan time.Time
}

type systemClock struct{}

func (systemClock) Now() time.Time                         { return time.Now() }
func (systemClock) After(d time.Duration) <-chan time.Time { return time.After(d) }

// Keyspace names a zone's keys. They start afresh when its algorithm changes.
type Keyspace struct {
	Zone      string
	Algorithm algorithms.Algorithm
}

// KeyspaceOf returns the keys that limits are for.
func KeyspaceOf(limits *store.Limits) Keyspace { return Keyspace{limits.Zone, limits.Algorithm} }

// Store is a shared store. It opens its backend on first use. It also works after
// Close, by opening the backend for as long as there is work, because Caddy
// unloads a config while that config's requests are still running.
type Store struct {
	Options
	open        func(advise func(message string)) Backend
	errTimeout  error
	subscribers subscribers
	closing     chan struct{}
	sessions    sync.WaitGroup

	lastLoss   atomic.Int64 // when it was reported
	diskWarned atomic.Bool

	// mu guards the rest, and all that a session holds.
	mu      sync.Mutex
	session *session // nil while the backend is not open
	health  health
}

// New returns a store that touches no network until it is used. The backend may
// pass advise whatever it finds that endangers the counts.
func New(o Options, open func(advise func(message string)) Backend) *Store {
	o.MaxQueue = cmp.Or(o.MaxQueue, defaultMaxQueue)
	o.Clock = cmp.Or[Clock](o.Clock, systemClock{})
	return &Store{
		Options:    o,
		open:       open,
		errTimeout: fmt.Errorf("no answer within the timeout of %s", o.Timeout),
		closing:    make(chan struct{}),
		health:     newHealth(),
	}
}

// Do implements store.Store. It takes no context, so that a client can neither
// dodge a charge nor fail the store by hanging up.
func (s *Store) Do(op *store.Op, result *store.Result) error {
	return s.observe(op, s.call(op, result, false))
}

// observe returns a call's error, and has the store probed if the error may mean an outage.
func (s *Store) observe(op *store.Op, err error) error {
	if err == nil || errors.Is(err, ErrDown) {
		return err
	}
	if _, denied := errors.AsType[Denied](err); !denied {
		s.recordFailure(failure{KeyspaceOf(op.Limits), op.Key, err})
	}
	return err
}

// Beside begins an operation that is to share a round trip with the caller's next call,
// which is on the given key. The returned function ends the operation as Do would.
func (s *Store) Beside(next store.Key, op *store.Op) (end func(*store.Result) error) {
	c := newCall(op, false)
	submitted := s.submit(c, &next)
	return func(result *store.Result) error {
		if !submitted {
			return ErrDown
		}
		return s.observe(op, c.await(result)) // if no other call came, the next tick sends it
	}
}

var spareCalls = sync.Pool{New: func() any { return &Call{done: make(chan error, 1)} }}

func newCall(op *store.Op, probe bool) *Call {
	c := spareCalls.Get().(*Call)
	*c = Call{Op: *op, Probe: probe, Result: store.Result{Readings: c.Result.Readings}, done: c.done}
	return c
}

func (s *Store) call(op *store.Op, result *store.Result, probe bool) error {
	c := newCall(op, probe)
	if !s.submit(c, nil) {
		spareCalls.Put(c)
		return ErrDown
	}
	return c.await(result)
}

func (c *Call) await(result *store.Result) error {
	if err := <-c.done; err != nil {
		return err // a pipeline may still have c, so it is not reused
	}
	if c.Op.Kind != store.Reset {
		result.Set(&c.Result)
	}
	spareCalls.Put(c)
	return nil
}

// submit queues a call, unless its shard is down or it would probe a closed store. If a call
// on the key next is about to take the same pipeline, the later call dispatches both.
func (s *Store) submit(c *Call, next *store.Key) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.Probe && s.closed() {
		return false
	}
	session := s.openSession()
	shard := session.backend.Route(c.Op.Key)
	if !c.Probe && s.health.isDownFor(shard, &c.Op) {
		return false
	}
	p := session.pipeline(shard)
	p.add(c)
	if next == nil || session.backend.Route(*next) != shard {
		p.dispatch()
	}
	return true
}

// Close stops the probes, and frees the backend once the calls under way are
// done. It does not wait for that.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.closing)
	if s.session != nil {
		s.session.hasWork.Signal()
	}
}

func (s *Store) closed() bool {
	select {
	case <-s.closing:
		return true
	default:
		return false
	}
}

// Wait returns when a closed store has freed its backend.
func (s *Store) Wait() { s.sessions.Wait() }
