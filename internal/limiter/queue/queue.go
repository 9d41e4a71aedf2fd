// Package queue is who waits on this node, who is next, and for how long. It asks no store:
// a waiter that is woken asks again itself.
package queue

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// Queues keeps each key's requests in the order of their arrival, or in the fair order. In the order
// of arrival, a request joins before the store decides it, and stays if it has to wait. Queues outlives a config.
type Queues struct {
	byKey         keymap.Map[*queue]
	keys, waiting atomic.Int64
	inClass       [Classes]atomic.Int64

	// joining has requests become waiters one at a time. In a rush they would otherwise go by stale
	// lengths, and turn waiters away for nothing. It is locked before any shard.
	joining sync.Mutex
}

// New returns queues that count their bytes in budget.
func New(budget *keymap.Budget) *Queues { return &Queues{byKey: keymap.Map[*queue]{Budget: budget}} }

// Waiting returns how many requests wait.
func (qs *Queues) Waiting() int { return int(qs.waiting.Load()) }

// Keys returns how many keys have a queue.
func (qs *Queues) Keys() int { return int(qs.keys.Load()) }

// Load is some requests and their cost, or the room for that many.
type Load struct{ Requests, Cost int64 }

// boundless is the room when nobody has a reason to wait.
var boundless = Load{math.MaxInt64, math.MaxInt64}

func (l *Load) add(sign, cost int64) { l.Requests, l.Cost = l.Requests+sign, l.Cost+sign*cost }

// queue is one key's requests. Its shard's lock guards it, and its waiters' links.
type queue struct {
	// A queue has both orders only for a while after a reload.
	front, back *Waiter
	fair        *fairOrder

	// waiting have stayed, and arriving are finding out whether to.
	waiting, arriving Load

	// started is whether any waiter has been woken by its timer.
	started bool
}

// Waiter is one request in its key's queue.
type Waiter struct {
	queues               *Queues
	shard                *keymap.Shard[*queue]
	key                  store.Key
	queue                *queue // nil once it has left
	previous, next       *Waiter
	cost                 int64
	limits               *store.Limits
	fair                 *fairPlace // nil in the order of arrival
	hasAsked, turnedAway bool

	// countedIn is the queue's waiting or arriving, once the request has reserved.
	countedIn *Load

	// wakeUps keeps one signal, so none is lost while the request is with the store.
	wakeUps chan wakeUp
}

// wakeUp tells a waiter to ask the store.
type wakeUp struct {
	// behind is the cost of the waiters that were woken ahead of this one. For the queue's
	// first wake-up, it is the cost of all the other waiters.
	behind int64
	first  bool

	// givesUp has it leave instead.
	givesUp bool
}

// Join puts a request last in its key's queue, and reports whether anyone waits there.
func (qs *Queues) Join(key store.Key, cost int64, limits *store.Limits) (w *Waiter, behindOthers bool) {
	w = qs.lockedWaiter(key, cost, limits)
	defer w.shard.Unlock()
	if w.previous = w.queue.back; w.previous == nil {
		w.queue.front = w
	} else {
		w.previous.next = w
	}
	w.queue.back = w
	return w, w.queue.waiting.Requests > 0
}

// lockedWaiter returns a waiter that is in neither order yet. The caller must unlock its shard.
func (qs *Queues) lockedWaiter(key store.Key, cost int64, limits *store.Limits) *Waiter {
	w := &Waiter{queues: qs, key: key, cost: cost, limits: limits, wakeUps: make(chan wakeUp, 1)}
	w.shard = qs.byKey.Lock(key)
	if w.queue = w.shard.Get(key); w.queue == nil {
		w.queue = new(queue)
		w.shard.Put(key, w.queue, int64(unsafe.Sizeof(*w.queue)))
		qs.keys.Add(1)
	}
	return w
}

// Reserve has later requests leave room for this one, and returns the room that others have
// reserved before it. A request that is still arriving counts for no more than w's cost,
// since a dearer request may be about to be refused where w would not.
func (w *Waiter) Reserve() (ahead Load) {
	w.shard.Lock()
	defer w.shard.Unlock()
	waiting, arriving := w.queue.waiting, w.queue.arriving
	w.countedIn = &w.queue.arriving
	w.countedIn.add(1, w.cost)
	return Load{waiting.Requests + arriving.Requests, waiting.Cost + min(arriving.Cost, arriving.Requests*w.cost)}
}

// Stay makes a waiter of a request that has called Reserve. It reports false if the key's queue
// is full, or if the zone is full and no key with more waiters gives up a place.
func (w *Waiter) Stay(most Limits) bool {
	w.queues.joining.Lock()
	defer w.queues.joining.Unlock()
	if w.queues.WaitingFor(w.key) >= most.OfKey || !w.queues.makeRoom(w.key, most) {
		return false
	}
	w.shard.Lock()
	defer w.shard.Unlock()
	w.queues.waiting.Add(1)
	w.countedIn.add(-1, w.cost)
	w.countedIn = &w.queue.waiting
	w.countedIn.add(1, w.cost)
	return true
}

// SetLimits is for a waiter whose rates an operator has changed.
func (w *Waiter) SetLimits(limits *store.Limits) {
	w.shard.Lock()
	defer w.shard.Unlock()
	w.limits = limits
}

func (w *Waiter) waits() bool { return w.countedIn == &w.queue.waiting }

// await returns when it is time to ask the store again, or to give up. The first waiter asks
// at the time again. In the order of arrival, any waiter asks a last time at its deadline.
func (w *Waiter) await(ctx context.Context, again, deadline time.Time) (woken wakeUp) {
	w.shard.Lock()
	if w.fair != nil && w.hasAsked {
		w.fair.order.putBack(w, again)
	}
	if again.After(deadline) || w.previous != nil || w.fair != nil {
		again = deadline
	}
	w.shard.Unlock()

	timedOut := false
	select {
	case woken = <-w.wakeUps:
	case <-ctx.Done():
	case <-time.After(time.Until(again)):
		timedOut = true
	}
	w.shard.Lock()
	defer w.shard.Unlock()
	if timedOut && !w.queue.started {
		w.queue.started, woken = true, wakeUp{behind: w.queue.waiting.Cost - w.cost, first: true}
	}
	woken.givesUp, w.hasAsked = w.turnedAway || timedOut && w.fair != nil, true
	return woken
}

func (w *Waiter) wake(why wakeUp) {
	select {
	case w.wakeUps <- why:
	default:
	}
}

// Leave takes the request out of the queue, once d is its answer, and wakes whoever is next.
// It does nothing for a nil Waiter, or a second time.
func (w *Waiter) Leave(d decision.Decision) {
	if w == nil || w.queue == nil {
		return
	}
	w.shard.Lock()
	defer w.shard.Unlock()
	q := w.queue
	if w.uncount(d.Passes()); w.fair == nil {
		w.unlink()
	}
	// If the key is banned or the store has failed, nobody has a reason to wait.
	room := boundless
	if !d.Banned() && d.Rates() > 0 {
		room = Load{d.Slots().Remaining, d.Remaining()}
	}
	q.wakeThoseThatFit(room, w.limits)
	if q.fair != nil {
		q.fair.chooseThoseThatFit(room, w.limits)
	}
	w.queue = nil
	w.dropIfUnused(q)
}

// dropIfUnused keeps a queue whose requests still run, since their service is yet to be corrected.
func (w *Waiter) dropIfUnused(q *queue) {
	if q.front != nil || q.waiting.Requests > 0 || q.fair != nil && q.fair.running > 0 || w.shard.Get(w.key) != q {
		return
	}
	w.shard.Delete(w.key)
	w.queues.keys.Add(-1)
	if q.fair != nil && q.fair.timer != nil {
		q.fair.timer.Stop()
	}
}

// uncount gives up the request's place, unless it has been turned away and so has none.
func (w *Waiter) uncount(admitted bool) {
	if w.countedIn == nil {
		return
	}
	if w.waits() {
		w.queues.waiting.Add(-1)
	}
	w.countedIn.add(-1, w.cost)
	if w.countedIn = nil; w.fair != nil {
		w.fair.order.remove(w, admitted)
	}
}

func (w *Waiter) unlink() {
	q := w.queue
	if w.next != nil {
		w.next.previous = w.previous
	} else {
		q.back = w.previous
	}
	if w.previous != nil {
		w.previous.next = w.next
	} else if q.front = w.next; q.front != nil {
		q.front.wake(wakeUp{})
	}
}

// wakeThoseThatFit wakes many at once, or a queue would not clear on a store that is far away.
// The room is under the given limits.
func (q *queue) wakeThoseThatFit(room Load, limits *store.Limits) {
	var ahead Load
	for w, left := q.front, q.waiting.Requests; w != nil && left > 0 && ahead.Requests < room.Requests && ahead.Cost+max(w.cost, 1) <= room.Cost; w = w.next {
		if w.waits() {
			if room != boundless && !w.limits.SameRates(limits) {
				return // the room says nothing of this waiter's rates, and the rest are behind it
			}
			w.wake(wakeUp{behind: ahead.Cost})
			left--
		}
		ahead.add(1, w.cost)
	}
}

// WakeFirst tells the next waiter of a key's queue that something has changed. It reports whether there is a queue.
func (qs *Queues) WakeFirst(key store.Key) bool {
	if qs.keys.Load() == 0 {
		return false
	}
	shard := qs.byKey.Lock(key)
	defer shard.Unlock()
	q := shard.Get(key)
	if q != nil && q.front != nil {
		q.front.wake(wakeUp{})
	}
	if q != nil && q.fair != nil {
		q.fair.reconsider()
	}
	return q != nil
}
