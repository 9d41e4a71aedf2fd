package limiter

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// pair is two nodes on one store. In memory they are two configs of one node.
type pair struct {
	*testing.T
	a, b   *node
	clock  *atomic.Int64
	shared bool
}

type story struct {
	Policy
	rates []algorithms.Window
	tell  func(p pair)
}

// inEveryStore tells each story with both algorithms.
func inEveryStore(t *testing.T, stories map[string]story) {
	for name, open := range map[string]func(t *testing.T, namespace string, clock func() int64) *shared.Store{
		"memory": func(*testing.T, string, func() int64) *shared.Store { return nil },
		"redis": func(t *testing.T, namespace string, clock func() int64) *shared.Store {
			return redis.New(redis.Options{Addresses: []string{testserver.SharedRedis(t).KeepingKeys()}, Prefix: namespace, Timeout: time.Minute, Clock: clock})
		},
		"postgres": func(t *testing.T, namespace string, clock func() int64) *shared.Store {
			pool, _ := postgres.ParseURL(fleettest.Postgres(t).URL)
			return postgres.New(postgres.Options{Pool: pool, Table: []string{namespace}, Timeout: time.Minute, Clock: clock})
		},
	} {
		t.Run(name, func(t *testing.T) {
			namespace, zones := testserver.Namespace(), 0
			for title, s := range stories {
				for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
					t.Run(title+"/"+algorithm.String(), func(t *testing.T) {
						p := pair{T: t, clock: newClock(), shared: name != "memory"}
						p.a, p.b = nodeOn(t, s.Policy, p.clock.Load, open(t, namespace, p.clock.Load)), nodeOn(t, s.Policy, p.clock.Load, open(t, namespace, p.clock.Load))
						if !p.shared {
							p.b.Limiter = New(p.a.Policy, p.a.state, nil, nil, Hooks{})
						}
						zones++
						p.a.limits = &store.Limits{Zone: fmt.Sprint("z", zones), Algorithm: algorithm, MaxEntries: 100_000, Windows: s.rates}
						p.b.limits = p.a.limits
						s.tell(p)
					})
				}
			}
		})
	}
}

func (p pair) spend(n *node, cost int64) ticket {
	return n.ask(p.Context(), Request{Key: store.Key{1}, Cost: cost})
}

// begin returns n admitted requests, which are closed at the end if they are open still.
func (p pair) begin(n *node, requests int, cost int64) (open []ticket) {
	p.Helper()
	for range requests {
		t := p.spend(n, cost)
		if t.Outcome != decision.Allowed {
			p.Fatalf("got %+v", t.Decision)
		}
		open = append(open, t)
		p.Cleanup(t.Close)
	}
	return open
}

func (p pair) standing(used, banLeft int64) {
	p.Helper()
	d, err := p.b.Inspect(store.Key{1}, p.b.limits)
	if err != nil || d.Status(0).Used != used || d.BanLeft != banLeft {
		p.Errorf("got %+v, %v; want %d used and a ban of %d", d, err, used, banLeft)
	}
}

func settleAll(tickets []ticket, cost int64) {
	for _, t := range tickets {
		t.Settle(cost)
	}
}

func TestPendingChargesAreKnownOnEveryNode(t *testing.T) {
	lateCosts, byStatus := Policy{LateCosts: true, Bans: []int64{5000}}, Policy{Count: CountStatus, Bans: []int64{hour}}
	inEveryStore(t, map[string]story{
		"reservations bring no ban, and their refusal is not remembered": {lateCosts, per(3000, 24*hour), func(p pair) {
			slow := p.begin(p.a, 3, 1000)
			expect(p.T, p.spend(p.b, 1000), decision.Busy, 1000)
			settleAll(slow, 1)
			p.begin(p.b, 1, 1000)
			p.standing(1003, 0)
		}},
		"a failure among slow successes brings none": {byStatus, per(5, 60_000), func(p pair) {
			slow := p.begin(p.a, 4, 1)
			p.spend(p.b, 1).SettleMatch(1)
			settleAll(slow, 0)
			p.standing(1, 0)
		}},
		"a request waits for them, and passes": {byStatus, per(5, 60_000), func(p pair) {
			slow := p.begin(p.a, 5, 1)
			waiter := make(chan ticket)
			go func() { waiter <- p.spend(p.b, 1) }()
			await(p.T, "the waiter", func() bool { return p.b.Waiting() == 1 })
			slow[2].Settle(0)
			admitted := <-waiter
			expect(p.T, admitted, decision.Allowed, 0)
			admitted.Close()
		}},
		"of thirty parallel guesses three pass, and the last failure bans": {byStatus, per(3, 300_000), func(p pair) {
			tickets := make(chan ticket, 30)
			for i := range 30 {
				go func() { tickets <- p.spend([]*node{p.a, p.b}[i%2], 1) }()
			}
			guesses := []ticket{<-tickets, <-tickets, <-tickets}
			await(p.T, "the others to wait", func() bool { return p.a.Waiting() == 27 || p.shared && p.a.Waiting()+p.b.Waiting() == 27 })
			for i, guess := range guesses {
				if d := known(guess.SettleMatch(1)); d.BanBegan != (i == 2) {
					p.Errorf("failure %d: %+v", i+1, d)
				}
			}
			for range 27 {
				if t := <-tickets; t.Outcome != decision.Refused {
					p.Errorf("got %+v", t.Decision)
				}
			}
			p.standing(3, hour)
		}},
		"a charge that has left a short window hides no other": {byStatus, per(2, 1000), func(p pair) {
			p.begin(p.a, 1, 1)
			p.clock.Add(2000)
			p.spend(p.b, 1).SettleMatch(1)
			p.spend(p.b, 1).SettleMatch(1)
			p.standing(2, hour)
		}},
		"every one of eight windows knows them": {lateCosts, slices.Concat(per(9, 1000), per(9, 2000), per(9, 3000), per(9, 4000),
			per(9, 5000), per(9, 6000), per(9, 60_000), per(9, hour)), func(p pair) {
			slow := p.begin(p.a, 1, 9)
			expect(p.T, p.spend(p.b, 1), decision.Busy, 1000)
			settleAll(slow, 9)
			if d := p.spend(p.b, 1); !d.BanBegan {
				p.Errorf("once it has settled: %+v", d.Decision)
			}
		}},
		"a charge is closed once": {lateCosts, per(100, hour), func(p pair) {
			t := p.begin(p.a, 1, 10)[0]
			expect(p.T, p.spend(p.b, 100), decision.Busy, 1000)
			t.Settle(7)
			if answered(t.Settle(0)) {
				p.Error("a settled reservation asked the store")
			}
			p.standing(7, 0)
			if d := p.spend(p.b, 100); !d.BanBegan {
				p.Errorf("once it is closed: %+v", d.Decision)
			}
		}},
	})
}

// stall has the next answers of the store kept from the node, as a slow network or a
// busy scheduler would, until the function that it returns is called.
func (n *node) stall(t *testing.T, answers int, ask func()) (resume func()) {
	stalled := make(chan struct{})
	n.stalled.Store(&stalled)
	calls := n.calls.Load()
	var asking sync.WaitGroup
	for range answers {
		asking.Go(ask)
	}
	await(t, "the store's answers", func() bool { return n.calls.Load() == calls+int64(answers) })
	n.stalled.Store(nil)
	return func() { close(stalled); asking.Wait() }
}

func TestATakeInFlightStartsNoBan(t *testing.T) {
	server := testserver.StartRedis(t)

	t.Run("where a failure settles meanwhile", func(t *testing.T) {
		n := newNode(t, Policy{Count: CountStatus, Bans: []int64{hour}}, newClock(), server, time.Minute)
		failure := n.take(1)
		defer n.stall(t, 1, func() { n.take(1).Settle(0) })()
		if d := known(failure.SettleMatch(1)); d.Banned() || d.Status(0).Used != 2 {
			t.Errorf("after one failure of two: %+v", d)
		}
	})

	t.Run("where a later zone may refuse it", func(t *testing.T) {
		n := newNode(t, Policy{Bans: []int64{hour}}, newClock(), server, time.Minute)
		n.refundable = true
		resume := n.stall(t, 2, func() { n.take(2) })
		third := make(chan ticket, 1)
		go func() { third <- n.take(2) }()
		await(t, "the third to be refused", func() bool { return n.calls.Load() > 2 })
		resume()
		expect(t, <-third, decision.Busy, 1000)
	})

	t.Run("nor does a refund that overtakes a refusal", func(t *testing.T) {
		n := newNode(t, Policy{Bans: []int64{hour}}, newClock(), server, time.Minute)
		n.refundable = true
		first, second := n.take(3), n.take(3)
		resume := n.stall(t, 1, func() { expect(t, n.take(3), decision.Busy, 1000) })
		first.Settle(0)
		second.Close()
		resume()
		if d := n.take(3); d.Status(0).Used != 2 || d.Banned() {
			t.Errorf("after the refund: %+v", d.Decision)
		}
	})
}

func TestAPendingChargeThatHasLeftItsWindowHidesNoOther(t *testing.T) {
	clock := newClock()
	n := newNode(t, Policy{Bans: []int64{hour}}, clock, nil, 0)
	n.refundable = true
	defer n.take(1).Close()
	clock.Add(60_000)
	n.take(1).Close()
	n.take(1).Close()
	expect(t, n.take(1), decision.Refused, hour)
}

func TestTheFallbackKnowsPendingChargesToo(t *testing.T) {
	server := testserver.StartRedis(t)
	n := newNode(t, Policy{Count: CountStatus, Bans: []int64{hour}}, newClock(), server, time.Minute)
	before := n.take(1)
	server.Kill()
	slow := n.take(1)
	if d := known(n.take(1).SettleMatch(1)); d.Banned() || answered(before.Settle(0)) {
		t.Errorf("after one failure of two: %+v", d)
	}
	waiter := make(chan ticket)
	go func() { waiter <- n.take(1) }()
	await(t, "the waiter", func() bool { return n.Waiting() == 1 })
	slow.Settle(0)
	if d := known((<-waiter).SettleMatch(1)); !d.BanBegan {
		t.Errorf("after two failures: %+v", d)
	}
}

func TestWaitersGetOnErrorWhenTheStoreFails(t *testing.T) {
	for onError, want := range map[backend.OnError]decision.Outcome{backend.OnErrorAllow: decision.Unchecked, backend.OnErrorDeny: decision.Unavailable} {
		server := testserver.StartRedis(t)
		n := newNode(t, Policy{Count: CountStatus, OnError: onError}, newClock(), server, time.Minute)
		first, second := n.take(1), n.take(1)
		var waiters sync.WaitGroup
		for range 20 {
			waiters.Go(func() { expect(t, n.take(1), want, 0) })
		}
		await(t, "the waiters", func() bool { return n.Waiting() == 20 })
		server.Kill()
		waiters.Wait()
		settleAll([]ticket{first, second}, 0)
	}
}

func TestStoreCallsOfARequest(t *testing.T) {
	server := testserver.StartRedis(t)
	for key, c := range []struct {
		Policy
		end  func(h *Reservation)
		want int64
	}{
		{Policy{}, (*Reservation).Close, 1},
		{Policy{Bans: []int64{hour}}, (*Reservation).Close, 2},
		{Policy{LateCosts: true}, (*Reservation).Close, 2},
		{Policy{Count: CountStatus, Bans: []int64{hour}}, func(h *Reservation) { h.Settle(0) }, 2},
		{Policy{Count: CountStatus, Bans: []int64{hour}}, func(h *Reservation) { h.SettleMatch(1) }, 2},
		{Policy{Count: CountStatus, Bans: []int64{hour}, NoReserve: true}, func(h *Reservation) { h.Settle(0) }, 1},
		{Policy{Count: CountStatus, Bans: []int64{hour}, NoReserve: true}, func(h *Reservation) { h.SettleMatch(1) }, 2},
	} {
		n := newNode(t, c.Policy, newClock(), server, time.Minute)
		n.refundable = true
		c.end(n.take(byte(key)).Reservation)
		if got := n.calls.Load(); got != c.want {
			t.Errorf("%+v made %d calls; want %d", c.Policy, got, c.want)
		}
	}
}
