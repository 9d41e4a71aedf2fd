package queue

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

func perSecond(limit int64) *store.Limits {
	return &store.Limits{MaxEntries: 100, Windows: []algorithms.Window{{Limit: limit, Size: 1000}}}
}

func stays(qs *Queues, key byte, cost int64, most Limits) (*Waiter, bool) {
	w, _ := qs.Join(store.Key{key}, cost, perSecond(9))
	w.Reserve()
	return w, w.Stay(most)
}

func TestLeavingWakesTheWaitersThatFit(t *testing.T) {
	qs := New(new(keymap.Budget))
	var waiters []*Waiter
	for _, cost := range []int64{1, 2, 1, 3, 1} {
		w, _ := stays(qs, 1, cost, Policy{MaxWait: 1}.Limits())
		waiters = append(waiters, w)
	}
	waiters[0].Leave(decision.New(decision.Allowed, perSecond(9), func(int) algorithms.Status { return algorithms.Status{Remaining: 5} }))
	var woken []int
	for _, w := range waiters[1:] {
		woken = append(woken, len(w.wakeUps))
	}
	last, _ := qs.Join(store.Key{1}, 1, nil)
	if owed := last.Reserve(); fmt.Sprint(woken, owed) != "[1 1 0 0] {4 7}" {
		t.Errorf("got %v woken and %d owed", woken, owed)
	}
}

func TestQueuesAreBoundedAndCountedUntilTheyEmpty(t *testing.T) {
	budget := new(keymap.Budget)
	qs := New(budget)
	var waiters []*Waiter
	var stayed []bool
	for _, key := range []byte{1, 1, 1, 2, 2} {
		w, ok := stays(qs, key, 1, Limits{OfKey: 2, OfZone: 3})
		waiters, stayed = append(waiters, w), append(stayed, ok)
	}
	if got := fmt.Sprint(stayed, qs.Waiting(), qs.Keys()); got != "[true true false true false] 3 2" || budget.Used() == 0 {
		t.Errorf("got %s, in %d bytes", got, budget.Used())
	}
	for _, w := range append(waiters, waiters[0], nil) {
		w.Leave(decision.Decision{})
	}
	if qs.Waiting() != 0 || qs.Keys() != 0 || budget.Used() != 0 || qs.WakeFirst(store.Key{1}) {
		t.Errorf("%d wait for %d keys, in %d bytes", qs.Waiting(), qs.Keys(), budget.Used())
	}
}

// joinsByOrder have a request wait, and report whether it has got a place.
var joinsByOrder = map[string]func(*Queues, store.Key, Limits) bool{
	"arrival": func(qs *Queues, key store.Key, most Limits) bool {
		w, _ := qs.Join(key, 1, perSecond(9))
		w.Reserve()
		return w.Stay(most)
	},
	"fair": func(qs *Queues, key store.Key, most Limits) bool {
		w := qs.JoinFlow(key, 1, perSecond(9), Flow{ClassWeight: 1, Weight: 1}, most)
		w.shard.Lock()
		defer w.shard.Unlock()
		return !w.turnedAway
	},
}

func TestRequestsThatArriveTogetherInAFullZoneEachKeepThePlaceTheyFree(t *testing.T) {
	const places, arriving = 2000, 1000
	most := Limits{OfKey: places, OfZone: places}
	for order, joins := range joinsByOrder {
		qs, hog := New(new(keymap.Budget)), store.Key{9}
		for range places {
			joins(qs, hog, most)
		}
		var refused atomic.Int64
		var keys sync.WaitGroup
		for key := range byte(4) {
			keys.Go(func() {
				for range arriving / 4 {
					if !joins(qs, store.Key{key}, most) {
						refused.Add(1)
					}
				}
			})
		}
		keys.Wait()
		if refused.Load() > 0 || qs.Waiting() != places || qs.WaitingFor(hog) != places-arriving {
			t.Errorf("%s: %d were refused and %d wait, %d of them for the longest queue's key", order, refused.Load(), qs.Waiting(), qs.WaitingFor(hog))
		}
	}
}

func TestARushOnOneKeyOfAFullZoneTakesJustItsShare(t *testing.T) {
	most := Limits{OfKey: 60, OfZone: 120}
	for order, joins := range joinsByOrder {
		for range 100 {
			qs, rushed := New(new(keymap.Budget)), store.Key{9}
			for i := range byte(most.OfZone) {
				joins(qs, store.Key{i % 2}, most)
			}
			var rush sync.WaitGroup
			start := make(chan struct{})
			for range 2 * most.OfKey {
				rush.Go(func() {
					<-start
					joins(qs, rushed, most)
				})
			}
			close(start)
			rush.Wait()
			if qs.Waiting() != 120 || qs.WaitingFor(rushed) != 40 {
				t.Fatalf("%s: %d wait, %d of them for the rushed key; want 120 and 40", order, qs.Waiting(), qs.WaitingFor(rushed))
			}
		}
	}
}

func TestARequestThatWillNotWaitTurnsNobodyAway(t *testing.T) {
	qs, most := New(new(keymap.Budget)), Limits{OfKey: 10, OfZone: 10}
	for _, key := range []byte{1, 1, 1, 2, 2, 2, 2, 2, 2, 2} {
		joinsByOrder["fair"](qs, store.Key{key}, most)
	}
	w := qs.JoinFlow(store.Key{1}, 1, perSecond(9), Flow{ClassWeight: 1, Weight: 1, MaxAhead: 1}, most)
	if w != nil || qs.Waiting() != 10 {
		t.Errorf("it has joined: %t, and %d wait", w != nil, qs.Waiting())
	}
}

func TestAnETAAddsAWindowForEachWholeLimitAhead(t *testing.T) {
	limits := perSecond(3)
	var log ledger.Ledger
	var result store.Result
	for _, at := range []int64{10_100, 10_200, 10_300} {
		log.Apply(&store.Op{Limits: limits, Cost: 1, Amount: 1}, at, &result)
	}
	var waits []int64
	for total := range int64(7) {
		peek := &store.Op{Limits: Lowered(limits, total+1), Cost: 1}
		log.Apply(peek, 11_000, &result)
		waits = append(waits, ETA(limits, total+1, peek, &result).Wait())
	}
	if got := fmt.Sprint(waits); got != "[100 200 300 1100 1200 1300 2100]" {
		t.Errorf("got %s", got)
	}
}
