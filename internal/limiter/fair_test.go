package limiter

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func flowOf(id, weight int) *Flow {
	return &Flow{Flow: queue.Flow{ClassWeight: 1, ID: store.Key{byte(id), byte(id >> 8), byte(id >> 16)}, Weight: weight}}
}

func visitorOf(class, id int) *Flow {
	f := flowOf(id, 1)
	f.Class, f.ClassWeight = class, 1<<class
	return f
}

// tenant keeps some requests under way until its load ends.
type tenant struct {
	flow        *Flow
	connections int
	takes       time.Duration
	pause       time.Duration
	cost        int64 // at which each is settled

	served, refused, longestWait atomic.Int64
}

// load runs the tenants, each on its node, and returns the most that ran at once.
func (f *fleet) load(lasting time.Duration, on map[*tenant]*member) (most int64) {
	var mu sync.Mutex
	var running int64
	count := func(change int64) {
		mu.Lock()
		defer mu.Unlock()
		running += change
		most = max(most, running)
	}
	ctx, cancel := context.WithTimeout(f.Context(), lasting)
	defer cancel()
	var connections sync.WaitGroup
	for t, m := range on {
		for range t.connections {
			connections.Go(func() {
				for time.Sleep(t.pause); ctx.Err() == nil; time.Sleep(t.pause) {
					answer := m.ask(ctx, Request{Key: f.Key, Cost: 1, Flow: t.flow})
					if !answer.Passes() {
						if ctx.Err() == nil {
							t.refused.Add(1)
						}
						time.Sleep(time.Millisecond)
						continue
					}
					t.longestWait.Store(max(t.longestWait.Load(), int64(answer.Waited)))
					t.served.Add(1)
					count(1)
					time.Sleep(t.takes)
					if count(-1); t.cost > 0 {
						answer.EndAt(t.cost, false)
					}
					answer.End()
				}
			})
		}
	}
	connections.Wait()
	return most
}

// Backlogged flows stay within two of the longest requests for each slot of their due, whatever they ask.
func TestBackloggedFlowsGetTheirDueAndNothingIdles(t *testing.T) {
	t.Parallel()
	const lasting = 20 * time.Second
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 26))
		slotCount := 1 + random.Int64N(4)
		inFleetOf(t, nil, Policy{MaxWait: 60_000}, algorithms.Log, slots(slotCount), func(f *fleet) {
			tenants, weights, longest := map[*tenant]*member{}, 0, time.Duration(0)
			for id := range 2 + random.IntN(5) {
				one := &tenant{flow: flowOf(id, 1+random.IntN(4)), connections: 5 + random.IntN(20), takes: millis(20 + random.Int64N(200))}
				tenants[one], weights, longest = f.a, weights+one.flow.Weight, max(longest, one.takes)
			}
			if most := f.load(lasting, tenants); most != slotCount {
				t.Errorf("seed %d: %d ran at once", seed, most)
			}
			var busy time.Duration
			for one := range tenants {
				got, due := time.Duration(one.served.Load())*one.takes, lasting*time.Duration(slotCount*int64(one.flow.Weight))/time.Duration(weights)
				if busy += got; (got - due).Abs() > 2*longest*time.Duration(slotCount) {
					t.Errorf("seed %d: a flow got %s of its %s", seed, got, due)
				}
			}
			if busy < lasting*time.Duration(slotCount) {
				t.Errorf("seed %d: the slots were held for only %s", seed, busy)
			}
		})
	}
}

func TestFairShares(t *testing.T) {
	t.Parallel()
	hasShares := func(w *waitingRoom, shares map[*tenant]float64) {
		w.Helper()
		on, total := map[*tenant]*member{}, 0.0
		service := func(one *tenant) float64 { return float64(one.served.Load() * max(one.cost, 1)) }
		for one := range shares {
			on[one] = w.a
		}
		w.load(6*time.Second, on)
		for one := range shares {
			total += service(one)
		}
		for one, due := range shares {
			if got := service(one) / total; math.Abs(got-due) > 0.05 {
				w.Errorf("a flow got %.2f of its %.2f", got, due)
			}
		}
	}
	byCost := func(f *Flow) *Flow { f.ByCost = true; return f }
	tellOfQueues(t, allStores, map[string]queueStory{
		"the flow that has had least goes next": {Policy{MaxWait: 60_000}, per(1, 1000), func(w *waitingRoom) {
			for _, name := range []string{"a1", "a2", "a3", "a4", "b1", "b2", "c1"} {
				w.arriveAt(w.a, name, Request{Cost: 1, Flow: flowOf(int(name[0]), 1)})
			}
			w.arriveAt(w.a, "endless", Request{Cost: 2, Flow: flowOf(0, 1)})
			time.Sleep(time.Minute)
			w.expect("a1 passes at 0s", "a2 passes at 1s", "a3 passes at 4s", "a4 passes at 6s", "b1 passes at 2s", "b2 passes at 5s", "c1 passes at 3s", "endless is refused at 0s")
		}},
		"quiet tenants beside a noisy one": {Policy{MaxWait: 2000}, slots(4), func(w *waitingRoom) {
			noisy := &tenant{flow: flowOf(0, 1), connections: 100, takes: 50 * time.Millisecond}
			quiet := &tenant{flow: flowOf(1, 1), connections: 1, takes: 50 * time.Millisecond, pause: 330 * time.Millisecond}
			w.load(3*time.Second, map[*tenant]*member{noisy: w.a, quiet: w.a})
			if quiet.refused.Load() > 0 || quiet.longestWait.Load() > 50 || noisy.served.Load()+quiet.served.Load() < 240 {
				w.Errorf("got %+v and %+v", noisy, quiet)
			}
		}},
		"a long request's end leaves nobody behind": {Policy{MaxWait: 2000}, slots(4), func(w *waitingRoom) {
			noisy := &tenant{flow: flowOf(0, 1), connections: 20, takes: 200 * time.Millisecond}
			long := &tenant{flow: flowOf(1, 1), connections: 1, takes: 8 * time.Second, pause: time.Second}
			quiet := &tenant{flow: flowOf(2, 1), connections: 1, takes: 200 * time.Millisecond, pause: 9500 * time.Millisecond}
			if w.load(12*time.Second, map[*tenant]*member{noisy: w.a, long: w.a, quiet: w.a}); quiet.served.Load() != 1 || quiet.longestWait.Load() > 400 {
				w.Errorf("got %+v", quiet)
			}
		}},
		"requests": {Policy{MaxWait: 5000}, per(10, 200), func(w *waitingRoom) {
			hasShares(w, map[*tenant]float64{{flow: flowOf(1, 1), connections: 60}: 0.25, {flow: flowOf(2, 3), connections: 20}: 0.75})
		}},
		"tokens": {Policy{MaxWait: 5000, LateCosts: true}, slots(2, per(1e9, hour)...), func(w *waitingRoom) {
			hasShares(w, map[*tenant]float64{
				{flow: byCost(flowOf(1, 1)), connections: 20, takes: 50 * time.Millisecond, cost: 900}: 0.5,
				{flow: byCost(flowOf(2, 1)), connections: 5, takes: 50 * time.Millisecond, cost: 100}:  0.5,
			})
		}},
		"classes": {Policy{MaxWait: 5000}, per(10, 200), func(w *waitingRoom) {
			hasShares(w, map[*tenant]float64{
				{flow: visitorOf(0, 1), connections: 30}: 0.1, {flow: visitorOf(0, 2), connections: 20}: 0.1, {flow: visitorOf(2, 3), connections: 20}: 0.8,
			})
		}},
		"an outage and a reload keep the order": {Policy{MaxWait: 60_000, OnError: backend.OnErrorLocal}, slots(1), func(w *waitingRoom) {
			running := w.runs(w.a)
			w.arrive("from before fair", 1)
			for _, name := range []string{"a1", "a2", "b1"} {
				w.arriveAt(w.a, name, Request{Cost: 1, Flow: flowOf(int(name[0]), 1)})
			}
			w.a.Over(fleettest.Down)
			running.End()
			for range 4 {
				time.Sleep(time.Second)
				for _, name := range []string{"from before fair", "a1", "b1", "a2"} {
					if admitted := w.ticket(name); admitted.HasSlot() {
						admitted.End()
						break
					}
				}
			}
			if a2, b1 := w.ticket("a2"), w.ticket("b1"); !a2.Passes() || !w.ticket("from before fair").Passes() || b1.Waited >= a2.Waited {
				w.Errorf("got %q", w.events)
			}
		}},
	})
}

func TestASwarmThatFillsTheQueueTurnsOnlyItsOwnAway(t *testing.T) {
	t.Parallel()
	inFleetOf(t, nil, Policy{MaxWait: 5000}, algorithms.Log, slots(4), func(f *fleet) {
		var swarm sync.WaitGroup
		swarm.Go(func() {
			for id := range 4000 {
				time.Sleep(time.Millisecond)
				swarm.Go(func() {
					if answer := f.a.ask(f.Context(), Request{Key: f.Key, Cost: 1, Flow: visitorOf(0, id)}); answer.Passes() {
						time.Sleep(50 * time.Millisecond)
						answer.End()
					}
				})
			}
		})
		time.Sleep(2 * time.Second)
		synctest.Wait() // for the request that arrives at this moment
		if waiting := f.a.Waiting(); waiting < queue.MaxPerKey-4 || waiting > queue.MaxPerKey {
			t.Errorf("%d wait", waiting)
		}
		impatient := visitorOf(0, 0)
		impatient.Impatient = true
		if answer := f.a.ask(f.Context(), Request{Key: f.Key, Cost: 1, Flow: impatient}); answer.Passes() || answer.Waited > 0 {
			t.Errorf("a stranger's page load got %+v", answer.Decision)
		}
		page := &tenant{flow: visitorOf(1, 0), connections: 30, takes: 50 * time.Millisecond}
		if f.load(time.Second, map[*tenant]*member{page: f.a}); page.refused.Load() > 0 || page.served.Load() < 30 {
			t.Errorf("a page's images got %+v", page)
		}
		swarm.Wait()
	})
}

func TestANodeWithWaitersGetsItsPartOfTheSlots(t *testing.T) {
	t.Parallel()
	stories := map[string]queueStory{}
	for _, slotCount := range []int64{1, 4} {
		for name, flow := range map[string]*Flow{"in turn": nil, "fairly": flowOf(0, 1)} {
			stories[fmt.Sprint(slotCount, " ", name)] = queueStory{Policy{MaxWait: 5000}, slots(slotCount), func(w *waitingRoom) {
				noisy := &tenant{flow: flow, connections: 20, takes: 47 * time.Millisecond}
				quiet := &tenant{flow: flow, connections: 1, takes: 47 * time.Millisecond, pause: 700 * time.Millisecond}
				most := w.load(3*time.Second, map[*tenant]*member{noisy: w.a, quiet: w.b})
				if most > slotCount || quiet.served.Load() < 2 || quiet.longestWait.Load() > 200 || noisy.served.Load() < 45*slotCount {
					w.Errorf("%d ran at once, with %+v and %+v", most, noisy, quiet)
				}
			}}
		}
	}
	tellOfQueues(t, []string{"redis", "postgres"}, stories)
}

func TestKeysThatFillAZonesQueuesGiveWayToAnother(t *testing.T) {
	t.Parallel()
	inFleetOf(t, nil, Policy{MaxWait: 60_000}, algorithms.Log, slots(2), func(f *fleet) {
		ctx, hangUp := context.WithCancel(f.Context())
		var hogs sync.WaitGroup
		for key := range 10 * (2 + queue.MaxPerKey) {
			hogs.Go(func() {
				answer := f.a.ask(ctx, Request{Key: store.Key{9, byte(key % 10)}, Cost: 1})
				<-ctx.Done()
				answer.End()
			})
		}
		time.Sleep(time.Second)
		w := f.waitingRoom()
		w.arriveAll("abcdef")
		for _, pair := range []string{"ab", "cd", "ef"} {
			w.expect(fmt.Sprint(pair[:1], " passes at ", time.Since(w.Began)), fmt.Sprint(pair[1:], " passes at ", time.Since(w.Began)))
			time.Sleep(time.Second)
			first, second := w.ticket(pair[:1]), w.ticket(pair[1:])
			first.End()
			second.End()
		}
		if waiting := f.a.Waiting(); waiting != 10_000-4 {
			t.Errorf("%d wait, though four gave way", waiting)
		}
		hangUp()
		hogs.Wait()
	})
}
