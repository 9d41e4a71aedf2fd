package inflight

import (
	"errors"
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

	// localLife is for good, in milliseconds, since memory dies with its node.
	localLife = 100 * algorithms.MaxSize

	// A slot's removal is tried for about a minute while the store cannot be reached. Its
	// record would expire unaided, but a store that has hung may write it only when it wakes.
	// Few of the tries may reach the store, or a key that always fails would flood it.
	maxRemovals, maxSentRemovals = 240, 3

	// An outage of longOutage can let records expire. Nodes then have rewriteWithin to write them again.
	longOutage, rewriteWithin = 7 * time.Second, time.Second
)

// InDoubt reports whether running requests may lack their records, after an outage
// that lasted so long and ended so long ago.
func InDoubt(lasted, ago time.Duration) bool { return lasted >= longOutage && ago < rewriteWithin }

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
	r.scheduleAfter(&result, r.store.Do(&op, &result))
}

func (r *Record) writeAfter(wait time.Duration) {
	r.timer = time.AfterFunc(wait, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.write()
	})
}

// scheduleAfter plans the next write, by what became of the last.
func (r *Record) scheduleAfter(result *store.Result, err error) {
	r.stopTimer()
	done := err == nil && !result.Untracked
	switch {
	case !r.value.Empty():
		r.stored = r.stored || !shared.NeverRan(err)
		if !done {
			r.writeAfter(RetryAfter)
		} else if isShared(r.store) {
			r.writeAfter(Heartbeat - time.Duration(time.Now().UnixNano())%heartbeatStep)
		}
	case done || errors.Is(err, shared.ErrBusy) && !shared.NeverRan(err):
		r.stored = false // a removal that a backlog has made late still runs
	case r.hadSlot:
		r.removals++
		if err != nil && !shared.NeverRan(err) {
			r.sentRemovals++
		}
		if r.removals < maxRemovals && r.sentRemovals < maxSentRemovals {
			r.writeAfter(RetryAfter)
		}
	}
}

func (r *Record) stopTimer() {
	if r.timer != nil {
		r.timer.Stop()
	}
}
