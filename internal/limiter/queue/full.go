package queue

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"

// This file is who gives way when a zone has all the waiters that it may.

// The longest queue in a sample of this many keys gives way, so that a flood costs little to turn away.
const evictionSample = 64

// takePlace counts one more of a key's requests as waiting, and reports whether it could. If the
// zone is full, a queue longer than the key's would become gives up its newest waiter.
func (qs *Queues) takePlace(key store.Key, most Limits) bool {
	for waiting := qs.waiting.Load(); waiting < most.OfZone; waiting = qs.waiting.Load() {
		if qs.waiting.CompareAndSwap(waiting, waiting+1) {
			return true
		}
	}
	longest, length := key, qs.WaitingFor(key)+1
	qs.byKey.Sample(evictionSample, func(other store.Key, q *queue) {
		if q.waiting.Requests > length {
			longest, length = other, q.waiting.Requests
		}
	})
	if longest == key {
		return false
	}
	shard := qs.byKey.Lock(longest)
	defer shard.Unlock()
	w := shard.Get(longest).newest()
	if w == nil {
		return false
	}
	qs.waiting.Add(1) // first, or another request could take the place that is freed
	w.turnAway()
	return true
}

// WaitingFor returns how many of a key's requests wait.
func (qs *Queues) WaitingFor(key store.Key) int64 {
	shard := qs.byKey.Lock(key)
	defer shard.Unlock()
	if q := shard.Get(key); q != nil {
		return q.waiting.Requests
	}
	return 0
}

// newest returns the waiter that is to give way, if a queue, which may be nil, has one.
func (q *queue) newest() *Waiter {
	if q == nil {
		return nil
	}
	if q.fair != nil && q.fair.next() != nil {
		return q.fair.newestOfLongest()
	}
	w := q.back
	for w != nil && !w.waits() {
		w = w.previous
	}
	return w
}

// turnAway frees a waiter's place at once, and has it leave.
func (w *Waiter) turnAway() {
	w.uncount(false)
	w.turnedAway = true
	w.wake(wakeUp{})
}
