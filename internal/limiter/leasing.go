package limiter

import (
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is how a request is decided in a zone with leases.

const (
	// leasedTries bounds how often one request is decided anew because of this node's leases.
	leasedTries = 3

	// closeWithin bounds how long a store that hangs can hold up a reload or a stop.
	closeWithin = 5 * time.Second
)

// takeLeased admits a request from its key's lease, or else has the store decide it. A
// lease never refuses, and no refusal stands that this node's own lease may have caused.
func (l *Limiter) takeLeased(r Request) (decision.Decision, *Hold) {
	sh := l.shardOf(r.Key)
	for try := 1; ; try++ {
		d, h := sh.serve(&r)
		if d.Outcome != decision.Undecided {
			return d, h
		}

		changes := l.state.refusals.changesTo(r.Key)
		d, h = l.decide(store.Take, r, r.Cost)
		r.checksOverrides = false
		if d.Outcome != decision.Refused || d.Source != decision.FromStore || try == leasedTries {
			return d, h
		}
		// A lease that is gone by now may have been given back after the store decided.
		if !sh.makeRoom(r) && l.state.refusals.changesTo(r.Key) == changes {
			return d, h
		}
	}
}

// Close gives back the limiter's leases. Requests that are still running may go on,
// and are decided by the store.
func (l *Limiter) Close() {
	var keys []store.Key
	for i := range l.leases {
		keys = append(keys, l.leases[i].close()...)
	}
	done := make(chan struct{})
	go func() {
		var workers sync.WaitGroup
		for first := range min(len(keys), mostTrips) {
			workers.Go(func() {
				for i := first; i < len(keys); i += mostTrips {
					l.shardOf(keys[i]).surrender(keys[i])
				}
			})
		}
		workers.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeWithin):
	}
}
