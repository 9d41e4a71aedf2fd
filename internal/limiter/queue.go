package limiter

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// queue keeps each key's requests in the order of their arrival on this node. A
// request has a place while the store decides it, and keeps that if it has to wait.
type queue struct {
	mu      sync.Mutex
	lines   map[store.Key]*line
	waiters int
}

// load is some requests and their cost, or the room for that many.
type load struct{ requests, cost int64 }

// boundless is the room when nobody has a reason to wait.
var boundless = load{math.MaxInt64, math.MaxInt64}

func (l *load) add(sign, cost int64) { l.requests, l.cost = l.requests+sign, l.cost+sign*cost }

type line struct {
	front, back *place
	hadTurn     bool

	// undecided are the requests that are finding out whether to wait.
	waiting, undecided load

	// turnedAway is the store's last reason not to let a newcomer wait.
	turnedAway atomic.Pointer[refusal]
}

// place is one request's place in its key's line.
type place struct {
	queue          *queue
	key            store.Key
	line           *line
	previous, next *place
	cost           int64
	limits         *store.Limits

	// part is the line's waiting or undecided, once the request is counted in one.
	part *load

	// turn keeps one signal, so none is lost while the request is with the store.
	turn chan waking
}

// waking is why a waiter is to ask the store.
type waking struct {
	// cost is that of the waiters who have been woken ahead of it. For the line's
	// first turn, it is that of all the others in the line.
	cost      int64
	firstTurn bool
}

// join takes the last place in a key's line, and reports whether anyone waits there.
func (q *queue) join(key store.Key, cost int64, limits *store.Limits) (p *place, behindWaiters bool) {
	p = &place{queue: q, key: key, cost: cost, limits: limits, turn: make(chan waking, 1)}
	q.mu.Lock()
	defer q.mu.Unlock()
	p.line = q.lines[key]
	if p.line == nil {
		if q.lines == nil {
			q.lines = map[store.Key]*line{}
		}
		p.line = &line{front: p}
		q.lines[key] = p.line
	} else {
		p.previous, p.line.back.next = p.line.back, p
	}
	p.line.back = p
	return p, p.line.waiting.requests > 0
}

// reserve has those who come later leave room for the request. It returns the room that
// others have reserved before it. An undecided one counts for no more than this one costs,
// since a dearer request may be about to be turned away where this one would not.
func (p *place) reserve() (ahead load) {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	waiting, undecided := p.line.waiting, p.line.undecided
	p.part = &p.line.undecided
	p.part.add(1, p.cost)
	return load{waiting.requests + undecided.requests, waiting.cost + min(undecided.cost, undecided.requests*p.cost)}
}

// stay makes a request that has reserved a waiter, unless its key or its zone has the most already.
func (p *place) stay(most crowd) bool {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	if p.line.waiting.requests >= int64(most.ofKey) || p.queue.waiters >= most.ofZone {
		return false
	}
	p.part.add(-1, p.cost)
	p.part = &p.line.waiting
	p.part.add(1, p.cost)
	p.queue.waiters++
	return true
}

func (p *place) setLimits(limits *store.Limits) {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	p.limits = limits
}

func (p *place) waits() bool { return p.part == &p.line.waiting }

func (p *place) isFront() bool {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	return p.previous == nil
}

// await returns when it is time to ask the store again, or ctx has ended. The front
// of a line asks at again, and any waiter asks a last time at its deadline.
func (p *place) await(ctx context.Context, again, deadline time.Time) (w waking) {
	if again.After(deadline) || !p.isFront() {
		again = deadline
	}
	select {
	case w = <-p.turn:
	case <-ctx.Done():
	case <-time.After(time.Until(again)):
		p.queue.mu.Lock()
		defer p.queue.mu.Unlock()
		if !p.line.hadTurn {
			p.line.hadTurn, w = true, waking{cost: p.line.waiting.cost - p.cost, firstTurn: true}
		}
	}
	return w
}

func (p *place) wake(w waking) {
	select {
	case p.turn <- w:
	default:
	}
}

// leave gives up the place, and wakes a new front. It also wakes as many waiters as
// fit into room. One by one, a line would not clear on a store that is far away.
func (p *place) leave(room load) {
	q, l := p.queue, p.line
	q.mu.Lock()
	defer q.mu.Unlock()
	if p.waits() {
		q.waiters--
	}
	if p.part != nil {
		p.part.add(-1, p.cost)
	}
	if p.next != nil {
		p.next.previous = p.previous
	} else {
		l.back = p.previous
	}
	switch {
	case p.previous != nil:
		p.previous.next = p.next
	case p.next != nil:
		l.front = p.next
		l.front.wake(waking{})
	default:
		delete(q.lines, p.key)
		return
	}
	var ahead load
	for other, waiters := l.front, l.waiting.requests; waiters > 0 && ahead.requests < room.requests && ahead.cost+max(other.cost, 1) <= room.cost; other = other.next {
		if other.waits() {
			if room != boundless && !other.limits.SameRates(p.limits) {
				return // the room says nothing of its rates, and those behind it wait for it
			}
			other.wake(waking{cost: ahead.cost})
			waiters--
		}
		ahead = load{ahead.requests + 1, ahead.cost + other.cost}
	}
}

// wakeFirst tells the front of a key's line that something has changed.
func (q *queue) wakeFirst(key store.Key) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if l := q.lines[key]; l != nil {
		l.turnedAway.Store(nil)
		l.front.wake(waking{})
	}
}

// size returns how many requests wait, and how many keys have a line.
func (q *queue) size() (waiters, lines int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waiters, len(q.lines)
}
