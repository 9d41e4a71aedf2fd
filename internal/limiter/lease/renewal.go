package lease

import (
	"math/rand/v2"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is a lease's dealings with the store. All need the shard's lock.

const (
	// No lease is taken that would live for fewer round trips.
	minRoundTrips = 2

	// The next lease is fetched when a quarter is left. That lasts for half a life, which
	// is at least a round trip.
	reserveShare = 4

	// A key is near its limit when less remains than the rate allows in this many lease lives.
	nearLives = 4

	// Due times are rounded down to this many steps in a life, so that renewals share batches.
	stepsPerLife = 20

	// Timed renewals wait while this many calls are under way. Thousands can fall due at
	// once, as when a bucket turns, and one that timed out would end its lease.
	maxCalls = 512
)

// call is a lease's operation on the store, which runs in the background.
type call struct {
	brings int64 // the most quota that the call can bring; negative if it gives back
	done   chan struct{}
	err    error // set before done is closed
}

// send runs op, and then complete with the lock held again.
func (l *lease) send(op store.Op, complete func(answer *store.Result, err error, now int64)) {
	pending := &call{brings: op.Amount, done: make(chan struct{})}
	l.call = pending
	l.pool.calls.Add(1)
	go func() {
		c := backend.NewCall(op)
		defer c.Free()
		if op.Kind == store.Lease {
			pending.err = c.Run(l.pool.remote)
		} else {
			pending.err = c.Correct(l.pool.remote)
		}
		l.pool.calls.Add(-1)

		l.shard.Lock()
		defer l.shard.Unlock()
		l.call = nil
		complete(&c.Result, pending.err, l.pool.clock())
		close(pending.done)
	}()
}

// awaitCall lets go of the lock until the call under way is done.
func (l *lease) awaitCall() error {
	pending := l.call
	l.shard.Unlock()
	defer l.shard.Lock()
	<-pending.done
	return pending.err
}

// nextLease returns the operation that asks for a lease with room for need, if one is worth asking for.
func (l *lease) nextLease(need, now int64) (op store.Op, worthwhile bool) {
	life := lifeOf(l.limits)
	least, most := l.estimate.wants(life, now)
	if most == 0 || l.ending || l.limits.LeaseLife(life, l.storeClock(now)+l.took) < minRoundTrips*l.took {
		return op, false
	}
	// What is spent during the call must fit into the smallest lease that may come.
	least = max(least, need)
	if now < l.ends {
		least = max(least, min(l.held, most/reserveShare))
	}
	op = store.Op{Kind: store.Lease, Key: l.key, Limits: l.limits, Cost: least, Amount: max(least, most), Terms: store.Terms{Life: life, Carried: l.held}}
	if l.block != nil {
		op.Receipt = l.block.receipt
	}
	return op, l.room(life, now)/store.LeaseShare >= least
}

// room returns what the store has left to lease from, as far as this node knows. Near
// the limit that is nothing: quota that returns a life late would be missed there.
func (l *lease) room(life, now int64) int64 {
	room := int64(algorithms.MaxLimit)
	for i, w := range l.limits.Windows {
		remaining := l.status(i, l.beside, now).Remaining
		if remaining < nearLives*life*w.Limit/w.Size {
			return 0
		}
		room = min(room, remaining)
	}
	return room
}

// renew asks for the next lease if that is worthwhile, and reports whether it does.
func (l *lease) renew(need, asked int64) bool {
	op, worthwhile := l.nextLease(need, asked)
	if !worthwhile {
		return false
	}
	// What is spent from here on moves to the new block, if one is granted.
	l.block, l.aside = &Block{l, op.Receipt}, max(0, l.held-op.Cost)
	l.estimate.moveOn(op.Terms.Life, asked)
	l.asked, l.besideNext = l.pool.renewals.Add(1), 0

	l.send(op, func(answer *store.Result, err error, now int64) {
		l.aside = 0
		if err != nil {
			l.failed(&op, err, now)
			return
		}
		l.answer.Set(answer)
		l.took, l.learned = max(1, now-asked), now
		l.answered, l.beside = l.asked, l.besideNext
		if answer.OK {
			l.block.receipt, l.held, l.low = answer.Receipt(), l.held+answer.Granted-op.Terms.Carried, answer.Granted/reserveShare
			l.schedule(asked, op.Terms.Life)
		}
		if l.ending || !answer.OK && (l.held == 0 || now >= l.due) {
			l.giveBack()
		} else {
			l.wakeAfter(l.due - now)
		}
	})
	return true
}

// schedule sets the times of a lease that was just granted. It is timed from when it was
// asked for, which was no later than the store's decision, however slow the answer.
func (l *lease) schedule(asked, fullLife int64) {
	life := l.limits.LeaseLife(fullLife, l.answer.Now)
	l.ends = asked + life
	if life < fullLife {
		l.due = l.learned + life // no renewal can outlast it until the bucket has surely turned
		return
	}
	step := max(1, life/stepsPerLife)
	l.due = l.ends - min(minRoundTrips*l.took+step/2, life/2)
	l.due -= l.due % step
}

func (l *lease) wakeAfter(left int64) {
	wait := time.Duration(left) * time.Millisecond
	if l.timer == nil {
		l.timer = time.AfterFunc(wait, l.wake)
	} else {
		l.timer.Reset(wait)
	}
}

// wake is the timer's function, and takes the lock itself.
func (l *lease) wake() {
	l.shard.Lock()
	defer l.shard.Unlock()
	switch now := l.pool.clock(); {
	case l.call != nil || l.block == nil:
	case now < l.due:
		l.wakeAfter(l.due - now)
	case l.pool.calls.Load() >= maxCalls:
		l.wakeAfter(1 + rand.Int64N(longestLife/stepsPerLife))
	default:
		l.renewOrGiveBack(now)
	}
}

func (l *lease) renewOrGiveBack(now int64) {
	if !l.renew(1, now) {
		l.giveBack()
	}
}

// giveBack returns what is left, and forgets the lease.
func (l *lease) giveBack() {
	if l.held == 0 {
		l.forget()
		return
	}
	last := l.block
	l.block, l.aside = nil, l.held
	op := store.Op{Kind: store.Settle, Key: l.key, Limits: l.limits, Cost: 1, Amount: -l.held, Receipt: last.receipt}
	l.send(op, func(*store.Result, error, int64) { l.forget() })
}

// failed deals with a renewal that has no answer. If it may have run, what it carried is in
// one of two places, and only the journal can find out which. Otherwise the lease is spent to its end.
func (l *lease) failed(renewal *store.Op, err error, now int64) {
	switch {
	case l.pool.remote.ReturnLease(renewal, l.held, err):
		l.forget()
	case l.ending || l.held == 0 || now >= l.ends:
		l.giveBack()
	default:
		l.ending = true
		l.wakeAfter(l.ends - now)
	}
}

// surrender gives the lease back, and waits until that is done or has failed.
func (l *lease) surrender() (err error) {
	l.ending = true
	if l.call == nil && l.block != nil {
		l.giveBack()
	}
	for l.call != nil {
		err = l.awaitCall()
	}
	return err
}

func (l *lease) forget() {
	l.block, l.held, l.aside = nil, 0, 0
	if l.timer != nil {
		l.timer.Stop()
	}
	l.shard.Delete(l.key)
}
