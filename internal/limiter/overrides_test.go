package limiter

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var noAddress netip.Prefix

// office is nodes with operators' overrides, on a real store and a clock that the test sets.
type office struct {
	*testing.T
	clock *atomic.Int64
	zone  string
	relay *testserver.Relay
	link  func() *shared.Store
}

func inOffices(t *testing.T, stories map[string]func(o *office)) {
	tell := func(t *testing.T, address string, link func(address string, clock func() int64) *shared.Store) {
		for title, story := range stories {
			t.Run(title, func(t *testing.T) {
				o := &office{T: t, clock: newClock(), zone: title, relay: testserver.StartRelay(t, address)}
				o.link = func() *shared.Store { return link(o.relay.Address, o.clock.Load) }
				story(o)
			})
		}
	}
	namespace := testserver.Namespace()
	t.Run("redis", func(t *testing.T) {
		tell(t, testserver.SharedRedis(t).KeepingKeys(), func(address string, clock func() int64) *shared.Store {
			return redis.New(redis.Options{Addresses: []string{address}, Prefix: namespace, Timeout: time.Minute, Clock: clock})
		})
	})
	t.Run("postgres", func(t *testing.T) {
		tell(t, fleettest.Postgres(t).Address, func(address string, clock func() int64) *shared.Store {
			pool, _ := postgres.ParseURL(testserver.PostgresURL("postgres", address))
			return postgres.New(postgres.Options{Pool: pool, Table: []string{namespace}, Timeout: time.Minute, Clock: clock})
		})
	})
}

func (o *office) join(policy Policy) *node {
	n := nodeOn(o.T, policy, o.clock.Load, o.link())
	n.limits.Zone = o.zone
	n.Overrides = override.NewShared(n.store, shared.KeyspaceOf(n.limits), o.clock.Load, n.state.Wake)
	return n
}

func (o *office) must(err error) {
	o.Helper()
	if err != nil {
		o.Fatal(err)
	}
}

func (o *office) hasUsed(n *node, want int64) {
	o.Helper()
	limits := *n.limits
	limits.Slots, limits.HasSlots = 9, true
	if d, err := n.Inspect(store.Key{1}, &limits); err != nil || d.Status(0).Used != want || d.Status(1).Used != 0 || d.Banned() {
		o.Errorf("the key stands at %+v, %v; want %d used, no slot and no automatic ban", d, err, want)
	}
}

func TestOverridesAcrossNodes(t *testing.T) {
	t.Parallel()
	inOffices(t, map[string]func(o *office){
		"a ban holds within a second, costs nothing, and is lifted as soon": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{})
			expect(o.T, b.take(1), decision.Allowed, 0)
			o.must(a.Overrides.Ban(hour, "", override.Target{Key: store.Key{1}}))
			expect(o.T, a.take(1), decision.Refused, hour)
			o.clock.Add(1000)
			expect(o.T, b.take(1), decision.Refused, hour-1000)
			expect(o.T, o.join(Policy{}).take(1), decision.Refused, hour-1000)
			expect(o.T, o.join(Policy{}).ask(o.Context(), Request{Key: store.Key{1}, Unlimited: true}), decision.Refused, hour-1000)
			o.hasUsed(a, 1)

			_, err := a.Overrides.Lift(override.Target{Key: store.Key{1}})
			o.must(err)
			o.clock.Add(1000)
			expect(o.T, b.take(1), decision.Allowed, 0)
		},
		"a short ban tells of a window's longer wait, and a flood of it stays on the node": func(o *office) {
			n := o.join(Policy{})
			n.take(1)
			n.take(1)
			o.must(n.Overrides.Ban(5000, "", override.Target{Key: store.Key{1}}))
			for range 100 {
				o.clock.Add(5)
				n.take(1)
			}
			expect(o.T, n.take(1), decision.Refused, 59_500)
			if calls := n.calls.Load(); calls != 3 {
				o.Errorf("the node made %d calls", calls)
			}
		},
		"a granted key's check travels with its decision too": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{})
			o.must(b.Overrides.Grant(store.Key{1}, noAddress, per(9, 60_000), hour, ""))
			o.must(a.Overrides.Grant(store.Key{1}, noAddress, per(1, 60_000), hour, ""))
			expect(o.T, b.take(1), decision.Allowed, 0)
			expect(o.T, b.take(1), decision.Refused, 60_000)
			o.hasUsed(a, 1)
		},
		"a first take that is undone leaves nothing, however the zone counts": func(o *office) {
			a := o.join(Policy{})
			o.must(a.Overrides.Ban(hour, "", override.Target{Key: store.Key{1}}))
			for _, policy := range []Policy{{Count: CountAttempts}, {Count: CountStatus}, {Count: CountStatus, NoReserve: true}, {LateCosts: true}, {MaxWait: 1000}, {Bans: []int64{hour}}} {
				n := o.join(policy)
				n.limits.Slots, n.limits.HasSlots = 1, true
				var burst sync.WaitGroup
				for range 8 {
					burst.Go(func() { expect(o.T, n.take(1), decision.Refused, hour) })
				}
				burst.Wait()
				o.hasUsed(a, 0)
			}
		},
		"a grant that a node has not seen spares its key a ban and an attempt": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{Bans: []int64{hour}, Count: CountAttempts})
			b.take(1)
			b.take(1)
			o.must(a.Overrides.Grant(store.Key{1}, noAddress, per(3, 60_000), 5000, ""))
			o.clock.Add(1000)
			expect(o.T, b.take(1), decision.Allowed, 0)
			o.hasUsed(a, 3)
		},
		"a grant ends a remembered refusal, and then itself": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{})
			b.take(1)
			b.take(1)
			o.must(a.Overrides.Grant(store.Key{1}, noAddress, nil, 5000, ""))
			o.clock.Add(500)
			expect(o.T, b.take(1), decision.Refused, 59_500)
			o.clock.Add(500)
			expect(o.T, b.take(1), decision.Unlimited, 0)
			o.clock.Add(4000)
			expect(o.T, b.take(1), decision.Refused, 55_000)
		},
		"a lease does not outlast a ban": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{Lease: true})
			defer b.Close()
			b.limits.Windows = per(100_000, hour)
			b.take(2)
			o.clock.Add(600)
			await(o.T, "a lease", func() bool { return b.take(1).Source == decision.FromLease })
			o.must(a.Overrides.Ban(hour, "", override.Target{Key: store.Key{1}}))
			o.clock.Add(400)
			expect(o.T, b.take(1), decision.Refused, hour-400)
		},
		"a busy node checks in the background, and a waiter hears of it": func(o *office) {
			a, b := o.join(Policy{}), o.join(Policy{MaxWait: 120_000})
			b.take(1)
			b.take(1)
			waiter := make(chan ticket)
			go func() { waiter <- b.take(1) }()
			await(o.T, "the waiter", func() bool { return b.Waiting() == 1 })
			o.must(a.Overrides.Grant(store.Key{1}, noAddress, per(3, 60_000), hour, ""))
			o.clock.Add(950)
			b.take(2)
			expect(o.T, <-waiter, decision.Allowed, 0)
		},
		"a check costs no round trip, and none is made for a second": func(o *office) {
			n := o.join(Policy{})
			o.must(n.Overrides.Ban(hour, "", override.Target{Key: store.Key{0}}))
			key := byte(0)
			// A beat of the store's clock can come between the two, and PostgreSQL's upkeep beside them.
			fewestTrips := func(pause int64) int64 {
				fewest := int64(100)
				for range 20 {
					o.clock.Add(pause)
					before := o.relay.Requests()
					key++
					n.take(key)
					fewest = min(fewest, o.relay.Requests()-before)
				}
				return fewest
			}
			if checking, trusting := fewestTrips(5000), fewestTrips(1); checking != trusting {
				o.Errorf("a decision takes %d round trips after a pause, and otherwise %d", checking, trusting)
			}
		},
	})
}

func TestOverridesOutlastTheStore(t *testing.T) {
	for _, onError := range []backend.OnError{backend.OnErrorLocal, backend.OnErrorAllow, backend.OnErrorDeny} {
		server, clock := testserver.StartRedis(t), newClock()
		n := newNode(t, Policy{OnError: onError}, clock, server, time.Minute)
		n.Overrides = override.NewShared(n.store, shared.KeyspaceOf(n.limits), clock.Load, n.state.Wake)
		o := office{T: t}
		o.must(n.Overrides.Ban(hour, "", override.Target{Key: store.Key{1}}))
		o.must(n.Overrides.Grant(store.Key{2}, noAddress, per(1, 60_000), hour, ""))
		o.must(n.Overrides.Grant(store.Key{3}, noAddress, nil, hour, ""))
		server.Kill()
		clock.Add(5000)

		expect(t, n.take(1), decision.Refused, hour-5000)
		expect(t, n.take(3), decision.Unlimited, 0)
		if n.fallbacks.Load() != 0 {
			t.Error("an override counted as a fallback")
		}
		n.take(2)
		expect(t, n.take(2), map[backend.OnError]decision.Outcome{backend.OnErrorLocal: decision.Refused, backend.OnErrorAllow: decision.Unchecked, backend.OnErrorDeny: decision.Unavailable}[onError], 60_000)
		if n.Overrides.Ban(hour, "", override.Target{Key: store.Key{4}}) == nil || n.Overrides.Of(store.Key{4}).Any() {
			t.Error("a change was made without the store")
		}
		expect(t, n.take(1), decision.Refused, hour-5000)
	}
}

func (w *waitingRoom) override(change func(b *override.Table) error) {
	if err := change(w.a.Overrides); err != nil {
		w.Fatal(err)
	}
	w.a.Reconsider(w.Key)
}

func TestWaitersMeetOverrides(t *testing.T) {
	story := func(tell func(w *waitingRoom)) queueStory {
		return queueStory{Policy{MaxWait: 25_000}, per(1, 10_000), func(w *waitingRoom) {
			w.a.Overrides = override.New(w.a.state.clock)
			w.arriveAll("abc")
			w.expect("a passes at 0s")
			time.Sleep(8 * time.Second)
			tell(w)
		}}
	}
	tellOfQueues(t, allStores, map[string]queueStory{
		"a ban turns them away": story(func(w *waitingRoom) {
			w.override(func(b *override.Table) error { return b.Ban(hour, "", override.Target{Key: w.Key}) })
			w.expect("b is refused at 8s", "c is refused at 8s")
			w.HasUsed(1)
		}),
		"a grant lets them in": story(func(w *waitingRoom) {
			w.override(func(b *override.Table) error { return b.Grant(w.Key, noAddress, per(3, 10_000), hour, "") })
			w.expect("b passes at 8s", "c passes at 8s")
			if waited := w.ticket("c").Waited; waited != 8000 {
				w.Errorf("it has waited for %d ms", waited)
			}
		}),
		"a grant that changes nothing for them keeps their order": story(func(w *waitingRoom) {
			w.arrive("d", 1)
			w.override(func(b *override.Table) error { return b.Grant(w.Key, noAddress, per(5000, hour), hour, "") })
			time.Sleep(time.Minute)
			w.expect("b passes at 10s", "c passes at 20s", "d passes at 30s")
		}),
		"a tighter grant gives them no more time to wait": story(func(w *waitingRoom) {
			time.Sleep(3 * time.Second)
			w.expect("b passes at 10s")
			w.override(func(b *override.Table) error { return b.Grant(w.Key, noAddress, per(0, 20_000), hour, "") })
			w.expect("c is refused at 11s")
		}),
	})
}

func TestAGrantKeepsToWhatTheZoneCanCount(t *testing.T) {
	granted := override.Rates{{Limit: 7, Size: 1000}, {Limit: 5, Size: calendar.Day}, {Limit: 1, Size: store.Concurrent}}
	n := nodeOn(t, Policy{Lease: true}, newClock().Load, nil)
	n.Overrides, n.limits.Algorithm = override.New(n.state.clock), algorithms.Counter
	(&office{T: t}).must(n.Overrides.Grant(store.Key{1}, noAddress, granted, hour, ""))
	if got := n.ask(context.Background(), Request{Key: store.Key{1}, Cost: 1}).Limits; !got.SameRates(n.limits.WithRates(append(granted[:1:1], n.limits.Windows...))) {
		t.Errorf("it was held to %+v", got)
	}
}
