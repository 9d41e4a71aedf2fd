package backend

import (
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Call is one operation, and its result.
type Call struct {
	Op     store.Op
	Result store.Result

	// RanOn is the backend that gave the Result, and has any charge. It is nil for a take
	// that was answered with no count: from the cache, or by on_error allow or deny.
	RanOn Backend

	// Paid is the same request's earlier charge, which holds it back no more than a settled one.
	Paid int64

	// Uncached keeps a take away from the cache of refusals.
	Uncached bool

	asked stamp
}

// A result's readings cannot live on the stack, so calls are reused.
var spareCalls = sync.Pool{New: func() any { return new(Call) }}

// NewCall returns a call to be freed after use.
func NewCall(op store.Op) *Call {
	c := spareCalls.Get().(*Call)
	*c = Call{Op: op, Result: store.Result{Readings: c.Result.Readings[:0]}}
	return c
}

// Free ends the use of the call and its Result.
func (c *Call) Free() { spareCalls.Put(c) }

// Run runs the operation on b, with no cache and no fallback.
func (c *Call) Run(b Backend) error {
	err := b.Do(&c.Op, &c.Result)
	if err == nil {
		c.RanOn = b
	}
	return err
}

// Decision returns the Result's numbers as they are.
func (c *Call) Decision(outcome decision.Outcome) decision.Decision {
	return c.Attribute(decision.Of(outcome, &c.Op, &c.Result))
}

// Judge decides the call's cost by its Result.
func (c *Call) Judge() decision.Decision {
	if c.Result.OK {
		return c.Decision(decision.Allowed)
	}
	pending := c.Pending()
	return c.Attribute(pending.Judge(&c.Op, &c.Result))
}

// Pending returns the part of the Result's usage that others may yet get back.
func (c *Call) Pending() inflight.Pending { return inflight.PendingIn(&c.Result, c.Paid) }

// Attribute gives a decision that was made from the Result its Source.
func (c *Call) Attribute(d decision.Decision) decision.Decision {
	d.Source = c.RanOn.Source()
	return d
}
