// Package backend is where a zone's requests are counted: in this node's memory, or in a
// shared store, with a cache of its refusals in front, on_error behind, and a journal of what it has missed.
package backend

import (
	"net/netip"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Backend is Local or Remote. Its Do and Correct never fall back.
type Backend interface {
	inflight.Store
	store.Scanner

	// Take decides a call whose Op is a take, and charges it if it fits.
	Take(c *Call) decision.Decision

	// Peek decides a cost and charges nothing. A flood of peeks on one key barely reaches a
	// shared store, so the answer can be a second old if the key is refused or banned.
	Peek(key store.Key, limits *store.Limits, cost int64, banned bool) (decision.Decision, error)

	// Reset forgets a key's usage and automatic bans, past ones too.
	Reset(key store.Key, limits *store.Limits) error

	// Unban ends a key's automatic ban, and takes back that step of its history. It reports whether there was one.
	Unban(key store.Key, limits *store.Limits) (bool, error)

	// KeepAddress records the address of a key that has used much.
	KeepAddress(key store.Key, limits *store.Limits, address netip.Prefix)
	// Address returns what KeepAddress or a ban has recorded, or the zero Prefix.
	Address(key store.Key, limits *store.Limits) netip.Prefix

	// ClaimForgiveness reports whether a key's failures may be cleared now, and if so notes that they are.
	ClaimForgiveness(key store.Key, limits *store.Limits) bool

	// InDoubt reports whether usage that looks settled may yet be given back.
	InDoubt(key store.Key) bool
}

// Inspect decides a cost by what the backend holds at this moment, and charges nothing.
func Inspect(b Backend, key store.Key, limits *store.Limits, cost int64) (decision.Decision, error) {
	c := NewCall(store.Op{Kind: store.Take, Key: key, Limits: limits, Cost: cost})
	defer c.Free()
	if limits.HasSlots {
		c.Op.Tracking = new(store.Tracking)
	}
	if err := c.Run(b); err != nil {
		return decision.Decision{}, err
	}
	if c.Result.OK {
		return c.Decision(decision.Allowed), nil
	}
	return c.Decision(decision.Refused), nil
}

// Call is one operation, and its result.
type Call struct {
	Op     store.Op
	Result store.Result

	// RanOn is the backend that gave the Result, and has any charge. It is nil for a take
	// that was answered with no count: from the cache, or by on_error allow or deny.
	RanOn Backend

	// Paid is the same request's earlier charge. It counts as settled, since a request cannot wait for itself.
	Paid int64

	// Uncached keeps a take away from the cache of refusals.
	Uncached bool

	// WriteBack is set for a take that the store has failed.
	WriteBack WriteBack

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

// Correct is Run for a correction, which b makes later if it fails now.
func (c *Call) Correct(b Backend) error {
	c.RanOn = b
	return b.Correct(&c.Op, &c.Result)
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
func (c *Call) Pending() inflight.Pending {
	inDoubt := c.Op.Tracking != nil && c.Op.Tracking.Read && c.RanOn.InDoubt(c.Op.Key)
	return inflight.PendingIn(&c.Result, c.Paid, inDoubt)
}

// Attribute gives a decision that was made from the Result its Source.
func (c *Call) Attribute(d decision.Decision) decision.Decision {
	d.Source = c.RanOn.Source()
	return d
}
