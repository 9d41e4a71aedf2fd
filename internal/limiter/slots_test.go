package limiter

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func slots(n int64, windows ...algorithms.Window) []algorithms.Window {
	return append(windows, algorithms.Window{Limit: n, Size: store.Concurrent})
}

// runs starts a request that must pass, and that is ended with the test at the latest.
func (f *fleet) runs(m *member) ticket {
	f.Helper()
	t := f.send(m, 1)
	if !t.Passes() {
		f.Fatalf("at %s, got %+v", time.Since(f.Began), t.Decision)
	}
	f.Cleanup(t.End)
	return t
}

func (f *fleet) findsNoSlot(m *member) {
	f.Helper()
	if t := f.send(m, 1); !t.LacksSlot() || t.Wait() != decision.BusyWait || t.Reservation != nil {
		f.Errorf("at %s, got %+v", time.Since(f.Began), t.Decision)
	}
}

func TestSlots(t *testing.T) {
	t.Parallel()
	tellOfQueues(t, allStores, map[string]queueStory{
		"a refusal charges nothing, starts no ban and is not remembered": {Policy{Bans: []int64{hour}, Count: CountAttempts}, slots(2, per(3, hour)...), func(w *waitingRoom) {
			first := w.runs(w.a)
			w.runs(w.a)
			w.findsNoSlot(w.a)
			w.HasUsed(2)
			first.End()
			w.runs(w.a)
			w.HasUsed(3)
		}},
		"a window that refuses tells its own wait": {Policy{}, slots(1, per(1, 300)...), func(w *waitingRoom) {
			w.runs(w.a)
			expect(w.T, w.send(w.a, 1), decision.Refused, 300)
			time.Sleep(300 * time.Millisecond)
			w.findsNoSlot(w.a)
		}},
		"they count requests, whatever those cost": {Policy{LateCosts: true}, slots(2), func(w *waitingRoom) {
			free, dear := w.send(w.a, 0), w.send(w.a, algorithms.MaxUsage)
			dear.Settle(5)
			w.findsNoSlot(w.a)
			free.End()
			dear.End()
			w.HasSlots(0)
		}},
		"none at all": {Policy{MaxWait: 1000, Bans: []int64{hour}}, slots(0), func(w *waitingRoom) {
			expect(w.T, w.send(w.a, 1), decision.Refused, algorithms.Never)
		}},
		"a slot outlasts its charge, a reset, and minutes": {Policy{Count: CountStatus}, slots(1, per(5, hour)...), func(w *waitingRoom) {
			stream := w.runs(w.a)
			stream.Settle(0)
			w.HasUsed(0)
			if err := w.a.Reset(w.Key, w.Limits); err != nil {
				w.Error(err)
			}
			for range 30 {
				time.Sleep(7 * time.Second)
				w.findsNoSlot(w.a)
			}
			stream.End()
			w.HasSlots(0)
		}},
		"with reserve off too": {Policy{Count: CountStatus, NoReserve: true}, slots(1, per(5, hour)...), func(w *waitingRoom) {
			failure := w.runs(w.a)
			failure.SettleMatch(1)
			w.findsNoSlot(w.a)
			failure.End()
			w.HasSlots(0)
			w.HasUsed(1)
		}},
		"waiters get them in order, or give up": {Policy{MaxWait: 5000}, slots(2), func(w *waitingRoom) {
			w.arriveAll("abcde")
			time.Sleep(time.Second)
			w.ticket("b").End()
			time.Sleep(time.Second)
			synctest.Wait()
			w.ticket("c").End()
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "b passes at 0s", "c passes at 1s", "d passes at 2s", "e is held back at 5s")
			w.ticket("a").End()
			w.ticket("d").End()
			w.HasSlots(0)
		}},
		"waiters for a slot fill no window": {Policy{MaxWait: 2000}, slots(1, per(2, hour)...), func(w *waitingRoom) {
			w.arriveAll("ab")
			time.Sleep(time.Second)
			w.arrive("c", 1)
			time.Sleep(1500 * time.Millisecond)
			w.ticket("a").End()
			w.expect("a passes at 0s", "b is held back at 2s", "c passes at 2.5s")
			w.ticket("c").End()
		}},
		"with a slot free, a window's turns are foreseen": {Policy{MaxWait: 1500}, slots(2, per(1, 1000)...), func(w *waitingRoom) {
			w.arriveAll("abc")
			time.Sleep(time.Second)
			w.expect("a passes at 0s", "b passes at 1s", "c is refused at 0s")
			w.ticket("a").End()
			w.ticket("b").End()
		}},
		"a waiter needs both a slot and room": {Policy{MaxWait: 2500}, slots(1, per(1, 1000)...), func(w *waitingRoom) {
			w.arriveAll("abc")
			time.Sleep(1200 * time.Millisecond)
			w.ticket("a").End()
			w.expect("a passes at 0s", "b passes at 1.2s")
			w.ticket("b").End()
			time.Sleep(time.Second)
			w.expect("c passes at 2.2s")
			w.ticket("c").End()
		}},
	})
}

func TestSlotsAcrossNodes(t *testing.T) {
	t.Parallel()
	tellOfQueues(t, []string{"redis", "postgres"}, map[string]queueStory{
		"they hold for the fleet": {Policy{}, slots(2), func(w *waitingRoom) {
			first := w.runs(w.a)
			w.runs(w.b)
			w.findsNoSlot(w.c)
			first.End()
			w.runs(w.c)
			w.findsNoSlot(w.a)
		}},
		"those of a node that is cut off return": {Policy{}, slots(1), func(w *waitingRoom) {
			w.runs(w.a)
			w.a.Over(fleettest.Down)
			time.Sleep(inflight.Life - time.Millisecond)
			w.findsNoSlot(w.b)
			time.Sleep(time.Millisecond)
			w.runs(w.b)
		}},
		"a later zone's refusal returns both charge and slot in one call": {Policy{}, slots(1, per(5, hour)...), func(w *waitingRoom) {
			w.a.refundable = true
			refused := w.runs(w.a)
			refused.Cancel()
			refused.End()
			w.HasCalled(w.a.Link, 2)
			w.HasUsed(0)
			w.HasSlots(0)
		}},
		"a waiter finds a slot that another node frees": {Policy{MaxWait: 5000}, slots(1), func(w *waitingRoom) {
			other := w.runs(w.b)
			w.arrive("a", 1)
			time.Sleep(time.Second)
			other.End()
			time.Sleep(time.Second)
			w.expect("a passes at 1.11s")
			w.ticket("a").End()
		}},
		"waiters for the node's own slots leave the store alone": {Policy{MaxWait: 60_000}, slots(1), func(w *waitingRoom) {
			w.arriveAll("ab")
			time.Sleep(4 * time.Second)
			w.HasCalled(w.a.Link, 2)
			w.ticket("a").End()
			w.expect("a passes at 0s", "b passes at 4s")
			w.ticket("b").End()
		}},
		"the fallback knows the node's running requests, and the store learns of the fallback's": {Policy{OnError: backend.OnErrorLocal}, slots(2), func(w *waitingRoom) {
			before := w.runs(w.a)
			w.a.Over(fleettest.Down)
			during := w.runs(w.a)
			w.findsNoSlot(w.a)
			time.Sleep(time.Minute)
			w.HasSlots(0)
			w.a.Over(fleettest.Network{})
			time.Sleep(inflight.RetryAfter)
			w.HasSlots(2)
			before.End()
			during.End()
			w.HasSlots(0)
		}},
		"and of those that passed unchecked": {Policy{OnError: backend.OnErrorAllow, LateCosts: true}, slots(1, per(5, hour)...), func(w *waitingRoom) {
			w.a.Over(fleettest.Down)
			first, second := w.runs(w.a), w.runs(w.a)
			w.a.Over(fleettest.Network{})
			first.Settle(3)
			time.Sleep(inflight.RetryAfter)
			w.HasSlots(2)
			first.End()
			second.End()
			w.HasSlots(0)
			time.Sleep(inflight.RetryAfter)
			w.HasUsed(3 + 1)
		}},
		"a slot whose request ends in an outage is freed right after it": {Policy{}, slots(1), func(w *waitingRoom) {
			ending := w.runs(w.a)
			w.a.Over(fleettest.Down)
			ending.End()
			time.Sleep(time.Second)
			w.HasSlots(1)
			w.a.Over(fleettest.Network{})
			time.Sleep(inflight.RetryAfter)
			w.HasSlots(0)
		}},
		"a key that always fails is soon left alone": {Policy{}, slots(1), func(w *waitingRoom) {
			ending := w.runs(w.a)
			w.a.Over(fleettest.Network{Unsent: fleettest.ErrLost})
			ending.End()
			time.Sleep(time.Hour)
			w.HasCalled(w.a.Link, 2+16)
		}},
		"a slot whose answer was lost is freed": {Policy{}, slots(1), func(w *waitingRoom) {
			w.a.OverEach(func(op *store.Op) (p fleettest.Network) {
				if op.ClaimsSlot() {
					p.Lost = fleettest.ErrLost
				}
				return p
			})
			expect(w.T, w.send(w.a, 1), decision.Unavailable, 0)
			time.Sleep(inflight.RetryAfter)
			w.HasSlots(0)
		}},
	})
}
