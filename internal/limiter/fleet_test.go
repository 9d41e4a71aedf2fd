package limiter

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var bothAlgorithms = []algorithms.Algorithm{algorithms.Log, algorithms.Counter}

// timelessStore lends a real store to nodes on synctest's clock. It runs their calls
// outside the bubble, whose time stands still meanwhile.
type timelessStore struct {
	store.Store
	clock atomic.Int64
	ahead time.Duration // of the bubble's clock

	mu    sync.Mutex
	calls chan func() error
	errs  chan error
}

func startTimeless(t *testing.T, name string) *timelessStore {
	s := &timelessStore{calls: make(chan func() error), errs: make(chan error)}
	switch name {
	case "memory":
		s.Store = &memory.Store{Table: memory.NewTable(s.clock.Load), MaxBytes: 1 << 30}
		return s
	case "redis":
		s.Store = redis.New(redis.Options{
			Addresses: []string{testserver.StartRedis(t).Address}, Prefix: "srl", Timeout: time.Minute, Clock: s.clock.Load, Prelude: testserver.KeepKeys,
		})
	case "postgres":
		pool, _ := postgres.ParseURL(testserver.StartPostgres(t).URL)
		s.Store = postgres.New(postgres.Options{Pool: pool, Table: []string{"fleet"}, Timeout: time.Minute, Clock: s.clock.Load, Grace: 24 * time.Hour})
	}
	t.Cleanup(s.Store.(*shared.Store).Close)
	t.Cleanup(func() { close(s.calls) })
	go func() {
		for call := range s.calls {
			s.errs <- call()
		}
	}()
	return s
}

func (s *timelessStore) Do(op *store.Op, result *store.Result) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clock.Store(time.Now().Add(s.ahead).UnixMilli())
	if _, inMemory := s.Store.(*memory.Store); inMemory {
		return s.Store.Do(op, result)
	}
	s.calls <- func() error { return s.Store.Do(op, result) }
	return <-s.errs
}

// passage is what the network does to one call.
type passage struct {
	there, back time.Duration

	// A call with unsent fails at once. One with lost runs, and then fails.
	unsent, lost error
}

var errLost = errors.New("the reply was lost")

// member is a node whose way to the store a test controls.
type member struct {
	*node
	store   store.Store
	network atomic.Pointer[func(op *store.Op) passage]
	leases  atomic.Int64 // how many it has asked for
}

func (m *member) Do(op *store.Op, result *store.Result) error {
	if op.Kind == store.Lease {
		m.leases.Add(1)
	}
	p := (*m.network.Load())(op)
	if p.unsent != nil {
		return p.unsent
	}
	time.Sleep(p.there)
	var answer store.Result
	err := m.store.Do(op, &answer)
	time.Sleep(p.back)
	if err = errors.Join(err, p.lost); err == nil {
		result.Set(&answer)
	}
	return err
}

func (m *member) over(p passage) { m.network.Store(new(func(*store.Op) passage { return p })) }

// fleet is three nodes that share one key, on synctest's clock.
type fleet struct {
	*testing.T
	store   *timelessStore
	policy  Policy
	limits  *store.Limits
	key     store.Key
	a, b, c *member
	began   time.Time
}

var fleets atomic.Uint32

// inFleet runs a test on nodes that take leases.
func inFleet(t *testing.T, s *timelessStore, algorithm algorithms.Algorithm, rates []algorithms.Window, test func(f *fleet)) {
	inFleetOf(t, s, Policy{Lease: true}, algorithm, rates, test)
}

// inFleetOf has on_error deny by default. With no store, each node counts in its own memory.
func inFleetOf(t *testing.T, s *timelessStore, policy Policy, algorithm algorithms.Algorithm, rates []algorithms.Window, test func(f *fleet)) {
	policy.OnError = cmp.Or(policy.OnError, OnErrorDeny)
	synctest.Test(t, func(t *testing.T) {
		n := fleets.Add(1)
		f := &fleet{T: t, store: s, policy: policy, key: store.Key{1, byte(n), byte(n >> 8)}, began: time.Now()}
		f.limits = store.Limits{Zone: fmt.Sprint("z", n), Algorithm: algorithm, MaxEntries: 10_000, NoBans: policy.Ban == 0}.WithRates(rates)
		f.a, f.b, f.c = f.join(0), f.join(-7*time.Second-13*time.Millisecond), f.join(time.Hour+time.Millisecond)
		test(f)
		for _, m := range f.members() {
			m.Close()
		}
		time.Sleep(time.Minute)
		for _, m := range f.members() {
			if waiters, lines := m.state.queue.size(); waiters+lines != 0 {
				t.Error("a line outlived its requests")
			}
			if bytes := m.state.leaseBytes.Load() + m.state.sightingBytes.Load(); bytes != 0 {
				t.Errorf("a closed node keeps %d bytes for leases", bytes)
			}
		}
	})
}

// keepsMargins gives the nodes the margins that waiters really have. Without them, turns are round numbers.
func (f *fleet) keepsMargins() {
	for _, m := range f.members() {
		m.widest = widestMargins
	}
}

// join starts a node whose clock is off by skew.
func (f *fleet) join(skew time.Duration) *member {
	clock := func() int64 { return time.Now().Add(skew).UnixMilli() }
	var unused *shared.Store
	if f.store != nil {
		unused = shared.New(shared.Options{}, nil)
	}
	m := &member{node: nodeOn(f.T, f.policy, clock, unused), store: f.store}
	m.limits, m.remote, m.widest = f.limits, m, margins{}
	m.over(passage{})
	return m
}

func (f *fleet) members() []*member { return []*member{f.a, f.b, f.c} }

func (f *fleet) sleepUntil(millis int64) {
	time.Sleep(time.Until(f.began.Add(time.Duration(millis) * time.Millisecond)))
}

func (f *fleet) send(m *member, cost int64) ticket {
	return m.ask(f.Context(), Request{Key: f.key, Cost: cost, Refundable: m.refundable})
}

// passes sends requests one after another, and checks how many are admitted.
func (f *fleet) passes(m *member, want, sent int) (last ticket) {
	f.Helper()
	got := 0
	for range sent {
		last = f.send(m, 1)
		if last.Outcome == decision.Allowed {
			got++
		}
	}
	if got != want {
		f.Errorf("at %s, %d of %d passed; want %d", time.Since(f.began), got, sent, want)
	}
	return last
}

// used returns what the store counts in the longest window, once all that can happen now has.
func (f *fleet) used() int64 {
	synctest.Wait()
	return f.read().Status(len(f.limits.Windows) - 1).Used
}

// read asks the store itself, whatever the nodes' ways to it.
func (f *fleet) read() decision.Decision {
	c := newCall(store.Op{Key: f.key, Limits: f.limits, Cost: 1, Tracking: new(store.Tracking)}, false)
	var from store.Store = f.store
	if f.store == nil {
		from = &f.a.local
	}
	if err := from.Do(&c.op, &c.result); err != nil {
		f.Fatal(err)
	}
	return c.decision(decision.Allowed)
}

func (f *fleet) hasUsed(want int64) {
	f.Helper()
	if got := f.used(); got != want {
		f.Errorf("at %s, the store says %d used; want %d", time.Since(f.began), got, want)
	}
}

// arrivals yields until the given time has passed, after random pauses of the given mean.
func arrivals(random *rand.Rand, pause, lasting time.Duration) func(yield func() bool) {
	return func(yield func() bool) {
		for end := time.Now().Add(lasting); time.Now().Before(end) && yield(); {
			time.Sleep(time.Duration(random.ExpFloat64() * float64(pause)))
		}
	}
}
