package limiter

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// node is a zone with a limit of 2 a minute, on a clock that nodes share.
type node struct {
	*Limiter
	limits      *store.Limits
	calls, busy atomic.Int64
}

func (n *node) StoreAnswered(_ time.Duration, err error) {
	if n.calls.Add(1); errors.Is(err, shared.ErrBusy) {
		n.busy.Add(1)
	}
}

func (*node) FellBack() {}

func (n *node) storeUp() bool { return n.Shared.Up(shared.KeyspaceOf(n.limits)) }

const maxQueue = 1000

func newClock() *atomic.Int64 {
	clock := new(atomic.Int64)
	clock.Store(1_744_934_400_000)
	return clock
}

func newNode(t *testing.T, config Config, clock *atomic.Int64, server *testserver.Redis, timeout time.Duration) *node {
	n := &node{limits: &store.Limits{Zone: "z", MaxEntries: 100, Windows: []algorithms.Window{{Limit: 2, Size: 60_000}}}}
	config.MaxBytes, config.Observer = 1<<20, n
	if server != nil {
		o := redis.Options{Addresses: []string{server.Address}, Prefix: "srl", Clock: clock.Load, Prelude: testserver.KeepKeys}
		config.Shared = shared.New(shared.Options{Timeout: timeout, MaxQueue: maxQueue}, o.Open)
		t.Cleanup(config.Shared.Close)
	}
	state := NewState(clock.Load)
	t.Cleanup(state.Close)
	n.Limiter = New(config, state)
	return n
}

func (n *node) take(key byte) *Ticket {
	t := new(Ticket)
	n.Take(context.Background(), Request{Key: store.Key{key}, Limits: n.limits, Cost: 1}, t)
	return t
}

func expect(t *testing.T, ticket *Ticket, verdict Verdict, wait int64) {
	t.Helper()
	if ticket.Verdict != verdict || verdict == Refused && ticket.Wait() != wait {
		t.Errorf("got verdict %d with %+v; want %d with a wait of %d", ticket.Verdict, ticket.Statuses, verdict, wait)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	testserver.Eventually(t, what, func() error {
		if !done() {
			return context.DeadlineExceeded
		}
		return nil
	})
}

func TestARefusalIsRememberedForASecondAtMost(t *testing.T) {
	server, clock := testserver.StartRedis(t), newClock()
	a, b := newNode(t, Config{}, clock, server, time.Minute), newNode(t, Config{}, clock, server, time.Minute)
	a.take(1)
	a.take(1)
	expect(t, a.take(1), Refused, 60_000)
	if err := b.Reset(store.Key{1}, b.limits); err != nil {
		t.Fatal(err)
	}
	clock.Add(999)
	expect(t, a.take(1), Refused, 59_001)
	if calls := a.calls.Load(); calls != 3 {
		t.Errorf("%d calls; want 3", calls)
	}
	clock.Add(1)
	expect(t, a.take(1), Allowed, 0)

	// Nor is it remembered past the moment at which the key may retry.
	a.take(1)
	clock.Add(59_700)
	expect(t, a.take(1), Refused, 300)
	clock.Add(300)
	expect(t, a.take(1), Allowed, 0)
}

func TestARefundGoesToTheStoreThatTookTheCharge(t *testing.T) {
	server := testserver.StartRedis(t)
	n := newNode(t, Config{OnError: OnErrorLocal}, newClock(), server, time.Minute)
	n.take(1)
	server.Do("config", "set", "maxmemory", 1)
	inFallback := n.take(1)
	server.Do("config", "set", "maxmemory", 0)
	await(t, "the store", n.storeUp)

	inFallback.Settle(0)
	usage, err := n.Inspect(store.Key{1}, n.limits)
	if inFallback.Statuses[0].Used != 0 || err != nil || usage.Statuses[0].Used != 1 {
		t.Errorf("the fallback has %+v, and the store %+v, %v", inFallback.Statuses, usage, err)
	}
}

func TestAFullQueueNeverLiftsTheLimit(t *testing.T) {
	for onError, want := range map[OnError][3]Verdict{
		OnErrorLocal: {Allowed, Allowed, Refused},
		OnErrorAllow: {Allowed, Allowed, Refused},
		OnErrorDeny:  {Unavailable, Unavailable, Unavailable},
	} {
		server := testserver.StartRedis(t)
		n := newNode(t, Config{OnError: onError}, newClock(), server, time.Minute)
		n.take(0)
		// One call is held in flight, so that the queue behind it can only grow.
		server.Do("client", "pause", 60_000, "write")
		var flood sync.WaitGroup
		flood.Go(func() { n.take(1) })
		server.Await("blocked_clients:1", "info", "clients")
		for range maxQueue + 1 {
			flood.Go(func() { n.take(1) })
		}
		await(t, "the queue to fill", func() bool { return n.busy.Load() > 0 })
		for i, verdict := range want {
			if got := n.take(2).Verdict; got != verdict {
				t.Errorf("%s: request %d got verdict %d; want %d", onError, i, got, verdict)
			}
		}
		server.Do("client", "unpause")
		flood.Wait()
		if !n.storeUp() || n.take(3).Verdict != Allowed {
			t.Errorf("%s: the flood took the store down", onError)
		}
	}
}

func (n *node) waiters() int {
	gs := &n.state.gates
	gs.mu.Lock()
	defer gs.mu.Unlock()
	return gs.byKey[store.Key{1}].waiters
}

func TestWaitersAreBoundedAndAllServed(t *testing.T) {
	n := newNode(t, Config{Count: CountStatus}, newClock(), nil, 0)
	n.patience = time.Minute
	first, second := n.take(1), n.take(1)
	var waiting sync.WaitGroup
	for range maxWaiters {
		waiting.Go(func() {
			ticket := n.take(1)
			expect(t, ticket, Allowed, 0)
			ticket.Settle(0)
		})
	}
	await(t, "the waiters", func() bool { return n.waiters() == maxWaiters })
	expect(t, n.take(1), Refused, crowdedWait)

	first.Settle(0)
	waiting.Wait()
	second.Close()
	if len(n.state.gates.byKey) != 0 {
		t.Error("a gate outlived its charges")
	}
}

func TestAWaiterThatGivesUpIsNotRemembered(t *testing.T) {
	server, clock := testserver.StartRedis(t), newClock()
	a, b := newNode(t, Config{Count: CountStatus}, clock, server, time.Minute), newNode(t, Config{}, clock, server, time.Minute)
	a.patience = time.Millisecond
	a.take(1)
	a.take(1)
	expect(t, a.take(1), Refused, crowdedWait)
	if err := b.Reset(store.Key{1}, b.limits); err != nil {
		t.Fatal(err)
	}
	expect(t, a.take(1), Allowed, 0)
}

// A good request whose take travels with a failure's last look at the key must
// not be mistaken for another failure.
func TestATakeInFlightStartsNoBan(t *testing.T) {
	n := newNode(t, Config{Count: CountStatus, Ban: 3_600_000}, newClock(), testserver.StartRedis(t), time.Minute)
	for key := range byte(250) {
		failure := n.take(key)
		var good sync.WaitGroup
		good.Go(func() { n.take(key).Settle(0) })
		runtime.Gosched()
		failure.SettleMatch(1)
		if good.Wait(); failure.Banned() {
			t.Fatalf("key %d was banned after one failure of two", key)
		}
	}
}

func TestAnObservedRequestNeverWaits(t *testing.T) {
	n := newNode(t, Config{Count: CountStatus}, newClock(), nil, 0)
	n.take(1)
	n.take(1)
	var ticket Ticket
	n.Take(t.Context(), Request{Key: store.Key{1}, Limits: n.limits, Cost: 1, Observing: true}, &ticket)
	expect(t, &ticket, Allowed, 0)
	if ticket.SettleMatch(1); ticket.Statuses[0].Used != 3 {
		t.Errorf("after a counted status: %+v", ticket.Statuses)
	}
}

func TestAPlainDecisionAllocatesNothing(t *testing.T) {
	clock := newClock()
	n := newNode(t, Config{Count: CountPassed}, clock, nil, 0)
	ticket := new(Ticket)
	if allocations := testing.AllocsPerRun(100, func() {
		clock.Add(20_000)
		n.Take(context.Background(), Request{Limits: n.limits, Cost: 1}, ticket)
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
