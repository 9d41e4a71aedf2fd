package limiter

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A zone that counts by status charges first and refunds later, so parallel
// requests can fill the limit with charges that will all be given back. A
// request refused for that reason alone waits for them, within these bounds.
const (
	patience   = 10 * time.Second
	maxWaiters = 256

	// crowdedWait is the wait, in milliseconds, told to a request beyond them.
	crowdedWait = 1000
)

// gates tracks this node's open charges, for the keys that have any.
type gates struct {
	mu    sync.Mutex
	byKey map[store.Key]*gate
}

type gate struct {
	key     store.Key
	users   int   // requests that are deciding, waiting, or holding a charge
	held    int64 // the sum of open charges
	waiters int

	begun  uint64    // numbers the takes
	taking []uint64  // those in flight, any of which may be a charge already
	landed sync.Cond // signals that one of them is not in flight any more

	settled chan struct{} // closed and replaced whenever a charge is closed
	turn    chan struct{} // held by the first waiter, so a refund wakes only one
}

func (l *Limiter) takeInTurn(ctx context.Context, t *Ticket, observing bool) {
	gs := &l.state.gates
	g := gs.enter(t.op.Key)
	defer gs.leave(g)

	settled, mayPass := l.try(g, t)
	switch {
	case !mayPass:
		return
	case observing:
		// It would have waited. It is charged once its status is known.
		t.Verdict = Allowed
		return
	case !gs.join(g):
		t.crowd()
		return
	}
	defer gs.quit(g)

	ctx, cancel := context.WithTimeout(ctx, l.patience)
	defer cancel()
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
	case <-ctx.Done():
		t.crowd()
		return
	}
	for mayPass {
		select {
		case <-settled:
		case <-time.After(time.Duration(t.Wait()) * time.Millisecond):
		case <-ctx.Done():
			t.crowd()
			return
		}
		settled, mayPass = l.try(g, t)
	}
}

// try decides t, and reports whether it was refused but may pass once other
// charges settle. The channel is closed as soon as one has, since the try began.
func (l *Limiter) try(g *gate, t *Ticket) (settled <-chan struct{}, mayPass bool) {
	gs := &l.state.gates
	gs.mu.Lock()
	g.begun++
	number := g.begun
	settled, g.taking = g.settled, append(g.taking, number)
	gs.mu.Unlock()

	l.decide(t)

	gs.mu.Lock()
	defer gs.mu.Unlock()
	g.taking = slices.DeleteFunc(g.taking, func(n uint64) bool { return n == number })
	g.landed.Broadcast()
	if t.Verdict == Allowed && t.charged > 0 {
		t.gate = g
		g.users++
		g.held += t.charged
	}
	if t.Verdict != Refused || t.Banned() || !t.wouldFitWithout(math.MaxInt64) {
		return settled, false
	}
	g.awaitTakesLocked()
	return settled, settled != g.settled || t.wouldFitWithout(g.held)
}

// awaitTakesLocked makes held cover every charge that a reading just made can
// include: takes that the store ran before it may not have reported back yet.
func (g *gate) awaitTakesLocked() {
	for last := g.begun; len(g.taking) > 0 && g.taking[0] <= last; {
		g.landed.Wait()
	}
}

// settledAtLimit reads the key of a closed ticket, and reports whether it is at
// its limit and not banned. Open charges do not count, as they may yet be given
// back; the last of several to settle sees none.
func (l *Limiter) settledAtLimit(t *Ticket) bool {
	gs := &l.state.gates
	g := gs.enter(t.op.Key)
	defer gs.leave(g)
	t.op.Cost = 1
	for {
		gs.mu.Lock()
		settled := g.settled
		gs.mu.Unlock()
		if !t.correct(0) || t.Banned() || t.wouldFitWithout(0) {
			return false
		}

		gs.mu.Lock()
		g.awaitTakesLocked()
		held, stale := g.held, settled != g.settled
		gs.mu.Unlock()
		if atLimit := !t.wouldFitWithout(held); !atLimit || !stale {
			return atLimit
		}
	}
}

// crowd tells the client to come back soon: its true wait is unknown.
func (t *Ticket) crowd() {
	t.Crowded = true
	for i := range t.Statuses {
		if s := &t.Statuses[i]; s.Wait > 0 {
			s.Reset, s.Wait = crowdedWait, crowdedWait
		}
	}
}

func (gs *gates) enter(key store.Key) *gate {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	g := gs.byKey[key]
	if g == nil {
		g = &gate{key: key, settled: make(chan struct{}), turn: make(chan struct{}, 1)}
		g.landed.L = &gs.mu
		if gs.byKey == nil {
			gs.byKey = map[store.Key]*gate{}
		}
		gs.byKey[key] = g
	}
	g.users++
	return g
}

func (gs *gates) leave(g *gate) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if g.users--; g.users == 0 {
		delete(gs.byKey, g.key)
	}
}

func (gs *gates) join(g *gate) bool {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if g.waiters == maxWaiters {
		return false
	}
	g.waiters++
	return true
}

func (gs *gates) quit(g *gate) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	g.waiters--
}

// release closes a charge, after any refund of it has landed.
func (gs *gates) release(g *gate, charged int64) {
	gs.mu.Lock()
	g.held -= charged
	close(g.settled)
	g.settled = make(chan struct{})
	gs.mu.Unlock()
	gs.leave(g)
}
