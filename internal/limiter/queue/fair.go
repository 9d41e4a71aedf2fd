package queue

import (
	"cmp"
	"container/list"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is a queue's second order: the next to go is the oldest waiter of the flow that has
// had least service. A waiter is chosen only when there may be room, and is put back if there is none.

// Classes is how many classes of flows there may be.
const Classes = 5

// Flow is whom a request counts for in the fair order.
type Flow struct {
	// Classes share the service by their weights, and the flows of a class share its part by theirs.
	Class, ClassWeight int
	ID                 store.Key
	Weight             int

	// MaxAhead, unless it is 0, is how many of its class the request will wait behind.
	MaxAhead int

	// Guess is the request's expected service. If Guess is 0, its service is the milliseconds for which it runs.
	Guess int64
}

// A request's milliseconds are guessed at firstGuess until any has ended, and never at more than
// longestGuess. Flows that arrive meanwhile would stay behind by as much as a guess was too high.
const firstGuess, longestGuess = 100, 1000

// fairOrder is guarded by its queue's lock.
type fairOrder struct {
	classes  *flowSet
	arrivals uint64
	usual    float64 // a moving average of one request's service
	running  int     // have been admitted, and are yet to be Served

	// asking have been chosen, and are with the store. changed is whether room may have been made meanwhile.
	asking  Load
	changed bool

	// blocked is what last found no room. It holds until something changes, or the timer fires.
	blocked       bool
	blockedCost   int64
	blockedLimits *store.Limits
	timer         *time.Timer
}

// fairPlace is a waiter's place in the fair order.
type fairPlace struct {
	Flow
	order   *fairOrder
	flow    *flow
	element *list.Element // nil while it is asking
	charged float64
	began   time.Time // once it is admitted
}

// HasWaiters reports whether any of a key's requests wait.
func (qs *Queues) HasWaiters(key store.Key) bool {
	return qs.waiting.Load() > 0 && qs.WaitingFor(key) > 0
}

// WaitingIn returns how many requests of a class wait.
func (qs *Queues) WaitingIn(class int) int { return int(qs.inClass[class].Load()) }

// JoinFlow has a request wait in the fair order. It returns nil if the request would wait behind too
// many. If the queue is full, the longest flow's newest waiter is turned away, which may be this one.
func (qs *Queues) JoinFlow(key store.Key, cost int64, limits *store.Limits, f Flow, most Limits) *Waiter {
	qs.joining.Lock()
	defer qs.joining.Unlock()
	if f.MaxAhead > 0 && qs.waitingOfClass(key, f.Class) > f.MaxAhead {
		return nil
	}
	zoneIsFull := !qs.makeRoom(key, most)
	w := qs.lockedWaiter(key, cost, limits)
	defer w.shard.Unlock()
	q := w.queue
	if q.fair == nil {
		q.fair = &fairOrder{classes: newFlowSet(), usual: cmp.Or(float64(f.Guess), firstGuess)}
	}

	o := q.fair
	o.arrivals++
	class := o.classes.arrive(classID(f.Class), f.ClassWeight, o.arrivals)
	if class.members == nil {
		class.members = newFlowSet()
	}
	own := class.members.arrive(f.ID, f.Weight, o.arrivals)
	w.fair, own.class = &fairPlace{Flow: f, order: o, flow: own, element: own.waiters.PushBack(w)}, class
	own.count(1, 0)
	w.countedIn = &q.waiting
	w.countedIn.add(1, cost)
	qs.waiting.Add(1)
	qs.inClass[f.Class].Add(1)

	if zoneIsFull || q.waiting.Requests > most.OfKey {
		o.newestOfLongest().turnAway()
	}
	o.advance()
	return w
}

func classID(class int) store.Key { return store.Key{byte(class)} }

// waitingOfClass returns how many of a key's requests in a class are yet to be chosen.
func (qs *Queues) waitingOfClass(key store.Key, class int) int {
	shard := qs.byKey.Lock(key)
	defer shard.Unlock()
	if q := shard.Get(key); q != nil && q.fair != nil {
		if c := q.fair.classes.byID[classID(class)]; c != nil {
			return c.waiting
		}
	}
	return 0
}

// next returns the waiter to choose, or nil if every waiter is asking.
func (o *fairOrder) next() *Waiter {
	if o.classes.backlogged.Len() == 0 {
		return nil
	}
	return o.classes.backlogged.first().members.backlogged.first().waiters.Front().Value.(*Waiter)
}

// newestOfLongest returns the newest waiter of the longest flow in the longest class. Call it only if next is not nil.
func (o *fairOrder) newestOfLongest() *Waiter {
	return o.classes.longest.first().members.longest.first().waiters.Back().Value.(*Waiter)
}

// advance has the next waiter ask, unless another does, or it is known to find no room.
func (o *fairOrder) advance() {
	if w := o.next(); w != nil && o.asking.Requests == 0 && (!o.blocked || w.cost < o.blockedCost || !w.limits.SameRates(o.blockedLimits)) {
		o.choose(w)
	}
}

// reconsider is for when room may have been made.
func (o *fairOrder) reconsider() {
	o.blocked, o.changed = false, o.asking.Requests > 0
	o.advance()
}

// choose sets the next waiter's service aside, and wakes it.
func (o *fairOrder) choose(w *Waiter) {
	p := w.fair
	for f := p.flow; f != nil; f = f.class {
		f.in.clock = max(f.in.clock, f.served) // nobody who waits has had less
	}
	p.flow.waiters.Remove(p.element)
	p.element, p.charged = nil, cmp.Or(float64(p.Guess), min(cmp.Or(p.flow.guess, o.usual), longestGuess))
	p.flow.count(-1, 1)
	p.flow.charge(p.charged)
	w.wake(wakeUp{behind: o.asking.Cost})
	o.asking.add(1, w.cost)
}

// putBack is for a waiter that has found no room. The next is chosen at the given time, or when something changes.
func (o *fairOrder) putBack(w *Waiter, again time.Time) {
	p := w.fair
	o.asking.add(-1, w.cost)
	p.flow.charge(-p.charged)
	p.element = p.flow.waiters.PushFront(w)
	p.flow.count(1, -1)

	o.blocked, o.blockedCost, o.blockedLimits = !o.changed, w.cost, w.limits
	o.changed = o.changed && o.asking.Requests > 0
	if shard := w.shard; o.timer == nil {
		o.timer = time.AfterFunc(time.Until(again), func() {
			shard.Lock()
			defer shard.Unlock()
			o.reconsider()
		})
	} else {
		o.timer.Reset(time.Until(again))
	}
	o.advance()
}

// remove takes a waiter out for good. One that is admitted stays under way until it is Served.
func (o *fairOrder) remove(w *Waiter, admitted bool) {
	p := w.fair
	w.queues.inClass[p.Class].Add(-1)
	if p.element != nil {
		p.flow.waiters.Remove(p.element)
		p.flow.count(-1, 0)
		return
	}
	if o.asking.add(-1, w.cost); admitted {
		p.began, o.blocked, o.running = time.Now(), false, o.running+1
		p.flow.moveClocks(p.charged, o.usual)
		return
	}
	p.flow.charge(-p.charged)
	p.flow.count(0, -1)
}

// chooseThoseThatFit is wakeThoseThatFit for this order.
func (o *fairOrder) chooseThoseThatFit(room Load, limits *store.Limits) {
	for w := o.next(); w != nil && o.asking.Requests < room.Requests && o.asking.Cost+max(w.cost, 1) <= room.Cost; w = o.next() {
		if room != boundless && !w.limits.SameRates(limits) {
			break
		}
		o.choose(w)
	}
	o.advance()
}

// Served corrects the service of a request that has left its queue, now that it has ended at a
// cost. It does nothing a second time, or unless the request was admitted in the fair order.
func (w *Waiter) Served(cost int64) {
	if w == nil || w.fair == nil || w.fair.began.IsZero() {
		return
	}
	w.shard.Lock()
	defer w.shard.Unlock()
	p, service := w.fair, float64(cost)
	if p.Guess == 0 {
		service = max(time.Since(p.began).Seconds()*1000, 0.001)
		p.flow.guess = (cmp.Or(p.flow.guess, service) + service) / 2
	}
	o := p.order
	p.began, o.usual, o.running = time.Time{}, (o.usual+min(max(service, 1), 2*o.usual))/2, o.running-1
	p.flow.charge(service - p.charged)
	p.flow.moveClocks(service-p.charged, o.usual)
	p.flow.count(0, -1)
	o.advance()
	w.dropIfUnused(w.shard.Get(w.key))
}

// Behind returns the decision of a request that others have kept from the store.
func Behind(limits *store.Limits) decision.Decision {
	return decision.New(decision.Busy, limits, func(i int) (s algorithms.Status) {
		if i == len(limits.Windows) || !limits.HasSlots && i == 0 {
			s.Reset, s.Wait = decision.BusyWait, decision.BusyWait
		}
		return s
	})
}
