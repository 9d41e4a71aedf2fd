package limiter

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// node is a zone with a limit of 2 a minute, on a clock that nodes share.
type node struct {
	*Limiter
	store                  *shared.Store // nil in memory, and on synctest's clock
	cleanup                func(func())  // nil likewise
	limits                 *store.Limits
	refundable             bool
	calls, busy, fallbacks atomic.Int64
	lateBans               atomic.Int64
	stalled                atomic.Pointer[chan struct{}] // answers wait for it
}

func (n *node) observe(_ time.Duration, err error) {
	stalled := n.stalled.Load()
	n.calls.Add(1)
	if errors.Is(err, shared.ErrBusy) {
		n.busy.Add(1)
	}
	if stalled != nil {
		<-*stalled
	}
}

func (n *node) storeUp() bool { return n.store.Up(shared.KeyspaceOf(n.limits)) }

const maxQueue, hour = 1000, fleettest.Hour

var per = fleettest.Per

func newClock() *atomic.Int64 {
	clock := new(atomic.Int64)
	clock.Store(1_744_934_400_000)
	return clock
}

func newNode(t *testing.T, policy Policy, clock *atomic.Int64, server *testserver.Redis, timeout time.Duration) *node {
	if server == nil {
		return nodeOn(t, policy, clock.Load, nil)
	}
	o := redis.Options{Addresses: []string{server.KeepingKeys()}, Prefix: "srl", Clock: clock.Load}
	return nodeOn(t, policy, clock.Load, shared.New(shared.Options{Timeout: timeout, MaxQueue: maxQueue}, o.Open))
}

// nodeOn takes over a shared store, if there is one.
func nodeOn(t *testing.T, policy Policy, clock func() int64, s *shared.Store) *node {
	if s == nil {
		return nodeOver(policy, clock, nil)
	}
	t.Cleanup(s.Close)
	n := nodeOver(policy, clock, s)
	t.Cleanup(n.Close)
	n.store, n.cleanup = s, t.Cleanup
	return n
}

func nodeOver(policy Policy, clock func() int64, s backend.SharedStore) *node {
	n := &node{limits: &store.Limits{Zone: "z", MaxEntries: 100, Windows: per(2, 60_000)}}
	policy.MaxBytes = cmp.Or(policy.MaxBytes, 1<<20)
	n.Limiter = New(policy, NewState(clock), nil, s, Hooks{Hooks: backend.Hooks{Answered: n.observe, Banned: func(store.Key, netip.Prefix, decision.Decision) { n.lateBans.Add(1) }}})
	return n
}

// ticket is all that a take gives.
type ticket struct {
	decision.Decision
	*Reservation
}

func (n *node) ask(ctx context.Context, r Request) ticket {
	r.Limits = cmp.Or(r.Limits, n.limits)
	d, reserved := n.Take(ctx, &r)
	if d.Source == decision.FromFallback {
		n.fallbacks.Add(1)
	}
	if reserved != nil && n.cleanup != nil {
		// Or its heartbeats would outlive the test, and reach the next user of the server's port.
		n.cleanup(reserved.End)
	}
	return ticket{d, reserved}
}

// known returns what a correction says of its key, which is the zero Decision if it says nothing.
func known(d decision.Decision, _ bool) decision.Decision { return d }

func answered(_ decision.Decision, ok bool) bool { return ok }

func (n *node) take(key byte) ticket {
	return n.ask(context.Background(), Request{Key: store.Key{key}, Cost: 1, Refundable: n.refundable})
}

func expect(t *testing.T, got ticket, outcome decision.Outcome, wait int64) {
	t.Helper()
	if got.Outcome != outcome || (outcome == decision.Refused || outcome == decision.Busy) && got.Wait() != wait {
		t.Errorf("got %+v; want outcome %d with a wait of %d", got.Decision, outcome, wait)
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
	a, b := newNode(t, Policy{}, clock, server, time.Minute), newNode(t, Policy{}, clock, server, time.Minute)
	a.take(1)
	a.take(1)
	expect(t, a.take(1), decision.Refused, 60_000)
	if err := b.Reset(store.Key{1}, b.limits); err != nil {
		t.Fatal(err)
	}
	clock.Add(999)
	expect(t, a.take(1), decision.Refused, 59_001)
	if calls := a.calls.Load(); calls != 3 {
		t.Errorf("%d calls; want 3", calls)
	}
	clock.Add(1)
	expect(t, a.take(1), decision.Allowed, 0)

	// Nor is it remembered past the moment at which the key may retry.
	a.take(1)
	clock.Add(59_700)
	expect(t, a.take(1), decision.Refused, 300)
	clock.Add(300)
	expect(t, a.take(1), decision.Allowed, 0)
}

func TestARefusalIsRepeatedForEqualLimitsButNotAfterAReload(t *testing.T) {
	n := newNode(t, Policy{}, newClock(), testserver.StartRedis(t), time.Minute)
	for range 3 {
		n.take(1)
	}
	n.limits = new(*n.limits)
	expect(t, n.take(1), decision.Refused, 60_000)
	repeated := n.calls.Load()
	n.Limiter = New(n.Policy, n.state, nil, n.store, Hooks{Hooks: backend.Hooks{Answered: n.observe}})
	expect(t, n.take(1), decision.Refused, 60_000)
	if reloaded := n.calls.Load(); repeated != 3 || reloaded != 4 {
		t.Errorf("%d calls, and %d after the reload; want 3 and 4", repeated, reloaded)
	}
}

func TestARefundGoesToTheStoreThatTookTheCharge(t *testing.T) {
	server := testserver.StartRedis(t)
	n := newNode(t, Policy{OnError: backend.OnErrorLocal}, newClock(), server, time.Minute)
	n.refundable = true
	n.take(1)
	server.Do("config", "set", "maxmemory", 1)
	inFallback := n.take(1)
	server.Do("config", "set", "maxmemory", 0)
	await(t, "the store", n.storeUp)

	refunded := known(inFallback.Settle(0))
	usage, err := n.Inspect(store.Key{1}, n.limits)
	if refunded.Outcome != decision.Allowed || refunded.Status(0).Used != 0 || err != nil || usage.Status(0).Used != 1 {
		t.Errorf("the fallback has %+v, and the store %+v, %v", refunded, usage, err)
	}
}

func TestAFullQueueNeverLiftsTheLimit(t *testing.T) {
	for onError, want := range map[backend.OnError][3]decision.Outcome{
		backend.OnErrorLocal: {decision.Allowed, decision.Allowed, decision.Refused},
		backend.OnErrorAllow: {decision.Allowed, decision.Allowed, decision.Refused},
		backend.OnErrorDeny:  {decision.Unavailable, decision.Unavailable, decision.Unavailable},
	} {
		server := testserver.StartRedis(t)
		n := newNode(t, Policy{OnError: onError}, newClock(), server, time.Minute)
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
			if got := n.take(2).Outcome; got != verdict {
				t.Errorf("%s: request %d got verdict %d; want %d", onError, i, got, verdict)
			}
		}
		server.Do("client", "unpause")
		flood.Wait()
		if !n.storeUp() || n.take(3).Outcome != decision.Allowed {
			t.Errorf("%s: the flood took the store down", onError)
		}
	}
}

func TestAnObservedRequestNeverWaits(t *testing.T) {
	n := newNode(t, Policy{Count: CountStatus}, newClock(), nil, 0)
	n.take(1)
	n.take(1)
	observed := n.ask(t.Context(), Request{Key: store.Key{1}, Cost: 1, Observing: true})
	expect(t, observed, decision.Allowed, 0)
	if d := known(observed.SettleMatch(1)); d.Status(0).Used != 3 {
		t.Errorf("after a counted status: %+v", d)
	}
}

func TestAPlainDecisionAllocatesNothing(t *testing.T) {
	clock := newClock()
	n := newNode(t, Policy{Count: CountPassed}, clock, nil, 0)
	// The race detector has a sync.Pool drop items at random, so the average needs many runs.
	if allocations := testing.AllocsPerRun(5000, func() {
		clock.Add(20_000)
		n.Take(context.Background(), &Request{Limits: n.limits, Cost: 1})
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
