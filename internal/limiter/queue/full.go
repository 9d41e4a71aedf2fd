package queue

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"

// This file is who gives way when a zone has all the waiters that it may.

// The longest queue in a sample of this many keys gives way, so that a flood costs little to turn away.
const evictionSample = 64

// makeRoom reports whether the zone has a place for one more of a key's requests. If the zone is
// full, a queue longer than the key's would become gives up its newest waiter.
// The caller must hold qs.joining.
func (qs *Queues) makeRoom(key store.Key, most Limits) bool {
	if qs.waiting.Load() < most.OfZone {
		return true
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
	if w := shard.Get(longest).newest(); w != nil {
		w.turnAway()
	}
	return qs.waiting.Load() < most.OfZone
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
