package limiter

import (
	"errors"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// call is one operation on a store, and its result.
type call struct {
	op     store.Op
	result store.Result
	shared bool // it goes to the shared store, and not to this node's memory
}

// A result's readings cannot live on the stack, so calls are reused.
var spareCalls = sync.Pool{New: func() any { return new(call) }}

func newCall(op store.Op, shared bool) *call {
	c := spareCalls.Get().(*call)
	*c = call{op: op, shared: shared, result: store.Result{Readings: c.result.Readings[:0]}}
	return c
}

func (c *call) free() { spareCalls.Put(c) }

// newTake returns the call that decides r, and charges amount if it fits.
func (l *Limiter) newTake(kind store.Kind, r Request, amount int64) *call {
	c := newCall(store.Op{Kind: kind, Key: r.Key, Limits: r.Limits, Cost: r.need(), Amount: amount}, l.Shared != nil)
	c.op.Terms.Life = r.datedAhead
	marksCharges := l.Settles() && !l.NoReserve || r.Refundable && l.Ban > 0 && l.Count != CountAttempts && !l.Settles()
	if !marksCharges && !r.Limits.HasSlots {
		return c
	}
	mark := store.InFlight{Slot: r.Limits.HasSlots && !r.NoSlot}
	if marksCharges && (l.Settles() || !r.Last) {
		mark.Amount = amount
	}
	if !mark.Empty() {
		mark.ID = newMarkID()
	}
	c.op.Tracking = newMarking(mark, c.shared, marksCharges)
	c.op.Tracking.Claim = mark.Slot
	return c
}

// decision returns the result's numbers as they are.
func (c *call) decision(outcome decision.Outcome) decision.Decision {
	return c.decisionWith(outcome, c.status)
}

func (c *call) decisionWith(outcome decision.Outcome, statusOf func(i int) algorithms.Status) decision.Decision {
	d := decision.New(outcome, c.op.Limits, statusOf).WithBan(c.result.BannedUntil, c.result.Clock)
	if c.shared {
		d.Source = decision.FromStore
	}
	return d
}

func (c *call) status(i int) algorithms.Status {
	if i == len(c.op.Limits.Windows) {
		return c.slotStatus()
	}
	return c.result.Status(&c.op, i)
}

func (l *Limiter) do(c *call) error {
	if !c.shared {
		return l.local.Do(&c.op, &c.result)
	}
	began := time.Now()
	err := l.remote.Do(&c.op, &c.result)
	if !errors.Is(err, shared.ErrDown) {
		l.observer.StoreAnswered(time.Since(began), err)
	}
	return err
}

// change runs an operation that may make a remembered refusal of its key untrue.
func (l *Limiter) change(c *call) error {
	err := l.do(c)
	if c.shared {
		l.state.refusals.changed(&c.op, err == nil)
	}
	return err
}
