package limiter

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// waitingRoom follows named requests to a fleet.
type waitingRoom struct {
	*fleet

	mu       sync.Mutex
	events   []string
	admitted map[string]ticket
}

func (f *fleet) waitingRoom() *waitingRoom {
	return &waitingRoom{fleet: f, admitted: map[string]ticket{}}
}

// inWaitingRoom runs a test on a zone in memory that counts by status.
func inWaitingRoom(t *testing.T, limit, size int64, test func(w *waitingRoom)) {
	inFleetOf(t, nil, Policy{Count: CountStatus, Bans: []int64{hour}}, algorithms.Log, per(limit, size), func(f *fleet) { test(f.waitingRoom()) })
}

// arrive starts a request on the first node, and returns when it has been answered or waits.
func (w *waitingRoom) arrive(name string, cost int64) (hangUp func()) {
	return w.arriveAt(w.a, name, Request{Cost: cost})
}

func (w *waitingRoom) arriveAt(m *member, name string, r Request) (hangUp func()) {
	ctx, hangUp := context.WithCancel(w.Context())
	r.Key = w.Key
	go func() {
		t := m.ask(ctx, r)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.admitted[name] = t
		outcome := map[decision.Outcome]string{decision.Allowed: "passes", decision.Busy: "is held back", decision.Refused: "is refused", decision.Unchecked: "is unchecked", decision.Unavailable: "is unavailable"}[t.Outcome]
		w.events = append(w.events, fmt.Sprint(name, " ", outcome, " at ", time.Since(w.Began)))
	}()
	synctest.Wait()
	return hangUp
}

// arriveAll starts a request of cost 1 for each letter.
func (w *waitingRoom) arriveAll(names string) {
	for _, name := range names {
		w.arrive(string(name), 1)
	}
}

// ticket returns a request's answer, once all that can happen now has.
func (w *waitingRoom) ticket(name string) ticket {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.admitted[name]
}

// expect checks all that has happened since it was last called, in any order.
func (w *waitingRoom) expect(want ...string) {
	w.Helper()
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	slices.Sort(w.events)
	if !slices.Equal(w.events, want) {
		w.Errorf("got %q; want %q", w.events, want)
	}
	w.events = nil
}

func TestAQueueIsServedInOrder(t *testing.T) {
	inWaitingRoom(t, 3, hour, func(w *waitingRoom) {
		w.arrive("a", 1)
		w.arrive("b", 1)
		w.arrive("large", 2)
		w.arrive("small", 1) // it would fit, but came later
		w.arrive("endless", 4)
		w.expect("a passes at 0s", "b passes at 0s", "endless is refused at 0s")

		time.Sleep(time.Second)
		w.ticket("a").Settle(0)
		w.expect("large passes at 1s")
		w.arrive("last", 1)
		w.ticket("b").Settle(0)
		w.expect("small passes at 1s")
		w.ticket("large").Settle(0)
		w.expect("last passes at 1s")
	})
}

func TestAWaiterThatLeavesMakesWay(t *testing.T) {
	inWaitingRoom(t, 2, hour, func(w *waitingRoom) {
		w.arrive("a", 1)
		hangUp := w.arrive("large", 2)
		w.arrive("small", 1)
		w.expect("a passes at 0s")
		hangUp()
		w.expect("large is held back at 0s", "small passes at 0s")
	})
}

func TestEachWaiterHasTenSeconds(t *testing.T) {
	inWaitingRoom(t, 1, hour, func(w *waitingRoom) {
		w.arrive("a", 1)
		w.arrive("b", 1)
		time.Sleep(3 * time.Second)
		w.arrive("c", 1)
		time.Sleep(time.Minute)
		w.expect("a passes at 0s", "b is held back at 10s", "c is held back at 13s")
		expect(w.T, w.ticket("c"), decision.Busy, 1000)
	})
}

func TestAWaiterPassesWhenAPendingChargeLeavesTheWindow(t *testing.T) {
	inWaitingRoom(t, 1, 2500, func(w *waitingRoom) {
		w.arrive("a", 1)
		w.arrive("b", 1)
		w.arrive("c", 1)
		time.Sleep(time.Minute)
		w.expect("a passes at 0s", "b passes at 2.5s", "c passes at 5s")
	})
}

func TestABanEndsEveryWait(t *testing.T) {
	inWaitingRoom(t, 1, 60_000, func(w *waitingRoom) {
		for _, name := range []string{"a", "b", "c"} {
			w.arrive(name, 1)
		}
		w.ticket("a").SettleMatch(1)
		w.expect("a passes at 0s", "b is refused at 0s", "c is refused at 0s")
		expect(w.T, w.ticket("c"), decision.Refused, hour)
	})
}

func TestWaitersAreBoundedAndAllServed(t *testing.T) {
	inWaitingRoom(t, 2, 60_000, func(w *waitingRoom) {
		first, second := w.send(w.a, 1), w.send(w.a, 1)
		var waiting sync.WaitGroup
		for range (queue.Policy{}).Limits().OfKey {
			waiting.Go(func() {
				t := w.send(w.a, 1)
				expect(w.T, t, decision.Allowed, 0)
				t.Settle(0)
			})
		}
		synctest.Wait()
		expect(w.T, w.send(w.a, 1), decision.Busy, decision.BusyWait)

		first.Settle(0)
		waiting.Wait()
		second.Close()
		if waited := time.Since(w.Began); waited != 0 {
			w.Errorf("it took %s", waited)
		}
	})
}

func TestAWaiterThatGivesUpIsNotRemembered(t *testing.T) {
	server, clock := testserver.StartRedis(t), newClock()
	a, b := newNode(t, Policy{Count: CountStatus}, clock, server, time.Minute), newNode(t, Policy{}, clock, server, time.Minute)
	defer a.take(1).Close()
	defer a.take(1).Close()
	gone, hangUp := context.WithCancel(t.Context())
	hangUp()
	expect(t, a.ask(gone, Request{Key: store.Key{1}, Cost: 1}), decision.Busy, decision.BusyWait)
	if err := b.Reset(store.Key{1}, b.limits); err != nil {
		t.Fatal(err)
	}
	again := a.take(1)
	expect(t, again, decision.Allowed, 0)
	again.Close()
}
