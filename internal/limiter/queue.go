package limiter

import (
	"context"
	"sync"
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

type line struct {
	front, back *place
	waiters     int
	wanted      int64 // the waiters' costs together
}

// place is one request's place in its key's line.
type place struct {
	queue          *queue
	key            store.Key
	line           *line
	previous, next *place
	cost           int64
	waits          bool

	// turn keeps one signal, so none is lost while the request is with the store.
	turn chan struct{}
}

// join takes the last place in a key's line. It returns the room that those who
// already wait there are owed.
func (q *queue) join(key store.Key, cost int64) (p *place, owed int64) {
	p = &place{queue: q, key: key, cost: cost, turn: make(chan struct{}, 1)}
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
	return p, p.line.wanted
}

// stay makes the request a waiter, unless its key has most of them already.
func (p *place) stay(most int) bool {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	if p.line.waiters == most {
		return false
	}
	p.waits = true
	p.count(1)
	return true
}

func (p *place) count(sign int) {
	p.queue.waiters += sign
	p.line.waiters += sign
	p.line.wanted += int64(sign) * p.cost
}

func (p *place) isFront() bool {
	p.queue.mu.Lock()
	defer p.queue.mu.Unlock()
	return p.previous == nil
}

// await returns when it is worth asking the store again, or false when ctx ends
// first. Only the front of a line asks unprompted, after the pause.
func (p *place) await(ctx context.Context, pause time.Duration) bool {
	var unprompted <-chan time.Time
	if p.isFront() {
		unprompted = time.After(pause)
	}
	select {
	case <-p.turn:
	case <-unprompted:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// awaitFront returns when all who came earlier have left.
func (p *place) awaitFront() {
	for !p.isFront() {
		<-p.turn
	}
}

func (p *place) wake() {
	select {
	case p.turn <- struct{}{}:
	default:
	}
}

// leave gives up the place, and wakes a new front. It also wakes as many waiters as
// fit into room. One by one, a line would not clear on a store that is far away.
func (p *place) leave(room int64) {
	q, l := p.queue, p.line
	q.mu.Lock()
	defer q.mu.Unlock()
	if p.waits {
		p.count(-1)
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
		l.front.wake()
	default:
		delete(q.lines, p.key)
		return
	}
	for other, waiters := l.front, l.waiters; waiters > 0 && other.cost <= room; other = other.next {
		room -= other.cost
		if other.waits {
			other.wake()
			waiters--
		}
	}
}

// wakeFirst tells the front of a key's line that something has changed.
func (q *queue) wakeFirst(key store.Key) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if l := q.lines[key]; l != nil {
		l.front.wake()
	}
}
