package inflight

import (
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// Life is how long a record lasts in a shared store without a heartbeat. So the
	// charges of a node that dies come to count as settled, and its slots are free again.
	Life = 15 * time.Second

	// Heartbeat is how often a record is written anew, and RetryAfter how soon if that fails.
	Heartbeat  = 5 * time.Second
	RetryAfter = 250 * time.Millisecond

	// Heartbeats fall due together, so that a key's records are rewritten once for many.
	heartbeatStep = Heartbeat / 10

	// localLife, in milliseconds, never runs out, since records in memory end with their node.
	localLife = 100 * algorithms.MaxSize
)

func lifeIn(s Store) int64 {
	if isShared(s) {
		return Life.Milliseconds()
	}
	return localLife
}

// write sets, renews or removes the record. All methods in this file need the lock.
func (r *Record) write() {
	if r.value.Empty() && !r.stored {
		r.stopTimer()
		return
	}
	var result store.Result
	op := store.Op{Kind: store.Take, Key: r.key, Limits: r.limits, Cost: 1, Tracking: &store.Tracking{InFlight: r.value, Life: lifeIn(r.store)}}
	if r.value.Empty() {
		r.scheduleAfter(&result, r.store.Correct(&op, &result))
	} else {
		r.scheduleAfter(&result, r.store.Do(&op, &result))
	}
}

func (r *Record) writeAfter(wait time.Duration) {
	r.timer = time.AfterFunc(wait, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.write()
	})
}

// scheduleAfter plans the next write, by what became of the last. A removal needs
// none, since the store corrects itself.
func (r *Record) scheduleAfter(result *store.Result, err error) {
	r.stopTimer()
	r.stored = !r.value.Empty() && (r.stored || !shared.NeverRan(err))
	switch {
	case r.value.Empty():
	case err != nil || result.Untracked:
		r.writeAfter(RetryAfter)
	case isShared(r.store):
		r.writeAfter(Heartbeat - time.Duration(time.Now().UnixNano())%heartbeatStep)
	}
}

func (r *Record) stopTimer() {
	if r.timer != nil {
		r.timer.Stop()
	}
}
