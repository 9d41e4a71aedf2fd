package limiter

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

type queueStory struct {
	policy Policy
	rates  []algorithms.Window
	tell   func(w *waitingRoom)
}

// tellOfQueues tells each story with the log, in the named stores. "alone" is a zone in memory.
func tellOfQueues(t *testing.T, stores []string, stories map[string]queueStory) {
	for _, name := range stores {
		t.Run(name, func(t *testing.T) {
			s := startUnlessAlone(t, name)
			for title, story := range stories {
				t.Run(title, func(t *testing.T) {
					inFleetOf(t, s, story.policy, algorithms.Log, story.rates, func(f *fleet) { story.tell(f.waitingRoom()) })
				})
			}
		})
	}
}

func startUnlessAlone(t *testing.T, name string) *fleettest.Store {
	if name == "alone" {
		return nil
	}
	return fleettest.Start(t, name)
}

var allStores = []string{"alone", "redis", "postgres"}

func TestWaitingForRoom(t *testing.T) {
	t.Parallel()
	tellOfQueues(t, allStores, map[string]queueStory{
		"ten at once": {Policy{MaxWait: 2500}, per(2, 1000), func(w *waitingRoom) {
			w.arriveAll("abcdefghij")
			w.expect("a passes at 0s", "b passes at 0s", "g is refused at 0s", "h is refused at 0s", "i is refused at 0s", "j is refused at 0s")
			expect(w.T, w.ticket("j"), decision.Refused, 3000)
			w.HasUsed(2)
			time.Sleep(time.Minute)
			w.expect("c passes at 1s", "d passes at 1s", "e passes at 2s", "f passes at 2s")
			if waited := fmt.Sprint(w.ticket("a").Waited, w.ticket("f").Waited, w.ticket("g").Waited); waited != "0 2000 0" {
				w.Errorf("they waited for %s ms", waited)
			}
		}},
		"ten at once, with a guard interval": {Policy{MaxWait: 2500}, per(2, 1000), func(w *waitingRoom) {
			w.keepsGuard()
			w.arriveAll("abcdefghij")
			w.expect("a passes at 0s", "b passes at 0s", "g is refused at 0s", "h is refused at 0s", "i is refused at 0s", "j is refused at 0s")
			time.Sleep(time.Minute)
			w.expect("c passes at 1.017s", "d passes at 1.017s", "e passes at 2.032s", "f passes at 2.032s")
		}},
		"the guard interval refuses no request": {Policy{MaxWait: 3000, Bans: []int64{hour}}, per(100, 1000), func(w *waitingRoom) {
			w.keepsGuard()
			var requests sync.WaitGroup
			for range 400 {
				requests.Go(func() { w.passes(w.a, 1, 1) })
				synctest.Wait()
			}
			requests.Wait()
		}},
		"nor one whose wait is just max_wait": {Policy{MaxWait: 1000, Bans: []int64{hour}}, per(1, 1000), func(w *waitingRoom) {
			w.keepsGuard()
			w.passes(w.a, 5, 5)
		}},
		"a waiter hangs up": {Policy{MaxWait: 2500}, append(per(1, 1000), per(9, hour)...), func(w *waitingRoom) {
			w.arrive("a", 1)
			hangUp := w.arrive("b", 1)
			w.arriveAll("cd")
			hangUp()
			synctest.Wait()
			w.arrive("e", 1)
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "b is held back at 0s", "c passes at 1s", "d is refused at 0s", "e passes at 2s")
			w.HasUsed(3)
		}},
		"turns follow the log's entries": {Policy{MaxWait: 5000}, per(30, 60_000), func(w *waitingRoom) {
			for range 30 {
				w.passes(w.a, 1, 1)
				time.Sleep(2 * time.Second)
			}
			w.arriveAll("abcd")
			expect(w.T, w.ticket("d"), decision.Refused, 6000)
			time.Sleep(time.Minute)
			w.expect("a passes at 1m0s", "b passes at 1m2s", "c passes at 1m4s", "d is refused at 1m0s")
		}},
		"the longer window can refuse at once": {Policy{MaxWait: 10_000}, append(per(1, 1000), per(3, hour)...), func(w *waitingRoom) {
			w.arriveAll("abcd")
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "b passes at 1s", "c passes at 2s", "d is refused at 0s")
		}},
		"a small cost does not overtake a large one": {Policy{MaxWait: 2500}, per(3, 1000), func(w *waitingRoom) {
			w.arrive("a", 2)
			w.arrive("large", 3)
			w.arrive("small", 1)
			w.arrive("endless", 4)
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "endless is refused at 0s", "large passes at 1s", "small passes at 2s")
			expect(w.T, w.ticket("endless"), decision.Refused, algorithms.Never)
		}},
		"a plan with room for all ahead passes": {Policy{MaxWait: 2500}, per(1, 1000), func(w *waitingRoom) {
			w.arriveAll("ab")
			w.arriveAt(w.a, "pro", Request{Cost: 1, Limits: w.Limits.WithRates(per(10, 1000))})
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "b passes at 1s", "pro passes at 0s")
		}},
		"neither waiting nor a long queue starts a ban": {Policy{MaxWait: 1500, Bans: []int64{hour}}, per(1, 1000), func(w *waitingRoom) {
			w.arriveAll("abc")
			time.Sleep(2 * time.Second)
			w.arrive("d", 1)
			w.expect("a passes at 0s", "b passes at 1s", "c is refused at 0s", "d passes at 2s")
		}},
		"a request that is too early by itself does, and then none waits": {Policy{MaxWait: 5000, Bans: []int64{2000}}, per(1, 6000), func(w *waitingRoom) {
			w.arriveAll("ab")
			time.Sleep(4 * time.Second)
			w.arrive("c", 1)
			w.expect("a passes at 0s", "b is refused at 0s", "c is refused at 4s")
		}},
		"only a request that is too early by itself is an attempt": {Policy{MaxWait: 1500, Count: CountAttempts}, append(per(1, 1000), per(2, hour)...), func(w *waitingRoom) {
			w.arriveAll("abc")
			time.Sleep(time.Minute)
			w.HasUsed(2)
			w.arrive("d", 1)
			w.HasUsed(3)
			w.expect("a passes at 0s", "b passes at 1s", "c is refused at 0s", "d is refused at 1m0s")
		}},
		"an observed request never waits, and starts no ban where it would have": {Policy{MaxWait: 1500, Bans: []int64{hour}}, per(1, 1000), func(w *waitingRoom) {
			w.arrive("a", 1)
			w.arriveAt(w.a, "b", Request{Cost: 1, Observing: true})
			w.expect("a passes at 0s", "b is refused at 0s")
			expect(w.T, w.ticket("b"), decision.Refused, 1000)
		}},
		"a refund or a reset ends the wait": {Policy{MaxWait: 60_000}, per(1, 30_000), func(w *waitingRoom) {
			w.arriveAt(w.a, "a", Request{Cost: 1, Refundable: true})
			w.arriveAll("bc")
			time.Sleep(time.Second)
			w.ticket("a").Cancel()
			time.Sleep(time.Second)
			if err := w.a.Reset(w.Key, w.Limits); err != nil {
				w.Error(err)
			}
			w.expect("a passes at 0s", "b passes at 1s", "c passes at 2s")
		}},
		"max_wait bounds the wait for pending charges too": {Policy{MaxWait: 20_000, Count: CountStatus}, per(1, hour), func(w *waitingRoom) {
			w.arriveAll("abc")
			time.Sleep(15 * time.Second)
			w.ticket("a").Settle(0)
			time.Sleep(time.Minute)
			w.ticket("b").SettleMatch(1)
			w.arrive("d", 1)
			w.expect("a passes at 0s", "b passes at 15s", "c is held back at 20s", "d is refused at 1m15s")
		}},
		"a late cost can bring a turn forward, or put it out of reach": {Policy{MaxWait: 5000, LateCosts: true}, per(10, hour), func(w *waitingRoom) {
			w.arrive("a", 10)
			w.arrive("b", 5)
			w.arrive("c", 5)
			time.Sleep(time.Second)
			w.ticket("a").Settle(2)
			synctest.Wait()
			w.ticket("b").Settle(8)
			w.expect("a passes at 0s", "b passes at 1s", "c is refused at 1s")
		}},
		"with reserve off, waiters pass together": {Policy{MaxWait: 1500, Count: CountStatus, NoReserve: true}, per(1, 1000), func(w *waitingRoom) {
			w.arrive("a", 1)
			w.ticket("a").SettleMatch(1)
			w.arriveAll("bcd")
			time.Sleep(time.Minute)
			w.expect("a passes at 0s", "b passes at 1s", "c passes at 1s", "d passes at 1s")
		}},
	})
}

func TestWaitingWithASharedStore(t *testing.T) {
	outage := func(onError backend.OnError, want ...string) queueStory {
		return queueStory{Policy{MaxWait: 5000, OnError: onError}, per(1, 1000), func(w *waitingRoom) {
			w.arriveAll("abc")
			w.a.Over(fleettest.Down)
			time.Sleep(time.Minute)
			w.expect(append([]string{"a passes at 0s"}, want...)...)
			if got := w.a.fallbacks.Load(); got != 2 {
				w.Errorf("%d decisions are counted as made without the store", got)
			}
		}}
	}
	tellOfQueues(t, []string{"memory"}, map[string]queueStory{
		"an outage under local": outage(backend.OnErrorLocal, "b passes at 1s", "c passes at 2s"),
		"an outage under allow": outage(backend.OnErrorAllow, "b is unchecked at 1s", "c is unchecked at 1s"),
		"an outage under deny":  outage(backend.OnErrorDeny, "b is unavailable at 1s", "c is unavailable at 1s"),
		"a turn that another node takes away is refused once that is known": {Policy{MaxWait: 1500}, per(1, 1000), func(w *waitingRoom) {
			w.a.Over(fleettest.Network{Back: time.Millisecond})
			w.passes(w.b, 1, 1)
			w.arrive("a", 1)
			w.arriveAt(w.b, "b", Request{Cost: 1})
			time.Sleep(time.Minute)
			w.expect("a is refused at 1.002s", "b passes at 1s")
		}},
		"a turn that was just in time may come a little late": {Policy{MaxWait: 2000}, per(1, 1000), func(w *waitingRoom) {
			w.a.Over(fleettest.Network{There: time.Millisecond, Back: time.Millisecond})
			w.arriveAll("abc")
			time.Sleep(time.Minute)
			for _, name := range []string{"a", "b", "c"} {
				if t := w.ticket(name); t.Outcome != decision.Allowed {
					w.Errorf("%s got %+v", name, t.Decision)
				}
			}
		}},
		"a dear request that is being turned away takes no cheap one with it": {Policy{MaxWait: 1500}, per(10, 1000), func(w *waitingRoom) {
			w.passes(w.a, 10, 10)
			w.arrive("a", 1)
			w.a.Over(fleettest.Network{Back: 2 * time.Millisecond})
			w.arrive("endless", 1_000_000)
			w.arrive("dear", 10)
			w.arrive("b", 1)
			time.Sleep(time.Minute)
			w.expect("a passes at 1.002s", "b passes at 1.004s", "dear is refused at 2ms", "endless is refused at 2ms")
		}},
		"another plan's room wakes nobody": {Policy{MaxWait: 60_000}, per(1, 1000), func(w *waitingRoom) {
			w.arriveAll("abcdefghij")
			calls := w.a.Calls.Load()
			w.arriveAt(w.a, "pro", Request{Cost: 1, Limits: w.Limits.WithRates(per(100, 1000))})
			w.HasCalled(w.a.Link, calls+2)
			time.Sleep(time.Minute)
		}},
		"a flood behind a full queue barely reaches the store": {Policy{MaxWait: 1500}, per(1, 1000), func(w *waitingRoom) {
			w.arriveAll("ab")
			for range 400 {
				w.passes(w.a, 0, 10)
				time.Sleep(time.Millisecond)
			}
			w.HasCalled(w.a.Link, 2+4)
			time.Sleep(time.Second)
		}},
	})
}

func TestTheMostThatWait(t *testing.T) {
	t.Parallel()
	tellOfQueues(t, []string{"memory"}, map[string]queueStory{"": {Policy{MaxWait: queue.LongestWait}, per(100, 10_000), func(w *waitingRoom) {
		var outcomes [decision.Keyless]atomic.Int64
		for key := range byte(11) {
			w.a.ask(w.Context(), Request{Key: store.Key{key}, Cost: 100})
			for range 1001 {
				go func() { outcomes[w.a.ask(w.Context(), Request{Key: store.Key{key}, Cost: 1}).Outcome].Add(1) }()
			}
			synctest.Wait()
			if waiting := w.a.Waiting(); waiting != 1000*min(10, int(key)+1) {
				w.Errorf("%d wait for %d keys", waiting, key+1)
			}
		}

		calls := w.a.Calls.Load()
		time.Sleep(9 * time.Second)
		if asked := w.a.Calls.Load() - calls; asked > 0 {
			w.Errorf("they asked %d times before there was room", asked)
		}
		calls = w.a.Calls.Load()
		time.Sleep(91 * time.Second)
		synctest.Wait()
		passed, refused, asked := outcomes[decision.Allowed].Load(), outcomes[decision.Refused].Load()+outcomes[decision.Busy].Load(), w.a.Calls.Load()-calls
		if passed != 10_000 || refused != 1011 || asked > 2*passed {
			w.Errorf("%d passed and %d were refused, with %d calls", passed, refused, asked)
		}
	}}})
}

// On one node a log's turns are exact. The model gives each request the first time at
// which all before it, and then it, fit.
func TestTurnsAgainstAModel(t *testing.T) {
	t.Parallel()
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 1))
		limit, size := 1+random.Int64N(6), 100+random.Int64N(2000)
		policy := Policy{MaxWait: 1 + random.Int64N(3*size)}
		inFleetOf(t, nil, policy, algorithms.Log, per(limit, size), func(f *fleet) {
			var turns []int64
			var requests sync.WaitGroup
			for range 150 {
				time.Sleep(millis(random.Int64N(size/limit) * random.Int64N(3)))
				synctest.Wait()
				now := time.Since(f.Began).Milliseconds()
				turn := now
				if n := int64(len(turns)); n >= limit {
					turn = max(now, turns[n-limit]+size)
				}
				want, at := decision.Refused, now
				if turn-now <= policy.MaxWait {
					turns, want, at = append(turns, turn), decision.Allowed, turn
				}
				requests.Go(func() {
					got := f.send(f.a, 1)
					if answered := time.Since(f.Began); got.Outcome != want || answered != millis(at) || want == decision.Refused && got.Wait() != turn-now {
						t.Errorf("seed %d: the request of %d ms has its turn at %d, and got %+v at %s", seed, now, turn, got.Decision, answered)
					}
				})
				synctest.Wait()
			}
			requests.Wait()
		})
	}
}

func TestEagerClientsOnThreeNodesGetTheLimitAndNoMore(t *testing.T) {
	t.Parallel()
	s := fleettest.Start(t, "memory")
	for _, algorithm := range bothAlgorithms {
		for _, lease := range []bool{false, true} {
			inFleetOf(t, s, Policy{MaxWait: 3000, Lease: lease}, algorithm, per(100, 1000), func(f *fleet) {
				f.keepsGuard()
				var mu sync.Mutex
				var admitted []time.Duration
				var clients sync.WaitGroup
				for i := range 1200 {
					m := f.members()[i%3]
					m.Over(fleettest.Network{There: 2 * time.Millisecond})
					clients.Go(func() {
						for time.Since(f.Began) < 10*time.Second {
							t := f.send(m, 1)
							if t.Waited > 3090+230+2 {
								f.Errorf("a request waited for %d ms", t.Waited)
							}
							if t.Outcome != decision.Allowed {
								time.Sleep(500 * time.Millisecond)
								continue
							}
							mu.Lock()
							admitted = append(admitted, time.Since(f.Began))
							mu.Unlock()
						}
					})
				}
				clients.Wait()
				if took := admitted[1000] - admitted[200]; took > 8*time.Second*100/98 {
					f.Errorf("%s, lease %t: 800 took %s", algorithm, lease, took)
				}
				for i := 100; i < len(admitted) && algorithm == algorithms.Log; i++ {
					if admitted[i]-admitted[i-100] < time.Second {
						f.Fatalf("lease %t: 101 passed from %s to %s", lease, admitted[i-100], admitted[i])
					}
				}
			})
		}
	}
}

func TestACountersTurnsComeAtAnEvenPace(t *testing.T) {
	inFleetOf(t, nil, Policy{MaxWait: 1350}, algorithms.Counter, per(10, 1000), func(f *fleet) {
		w := f.waitingRoom()
		f.passes(f.a, 10, 10)
		w.arriveAll("abcd")
		time.Sleep(time.Minute)
		w.expect("a passes at 1.1s", "b passes at 1.2s", "c passes at 1.3s", "d is refused at 0s")
		expect(t, w.ticket("d"), decision.Refused, 1400)
	})
}
