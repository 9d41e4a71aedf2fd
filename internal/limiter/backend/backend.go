// Package backend is where a zone's requests are counted: in this node's memory, or in a
// shared store, with a cache of its refusals in front and on_error behind.
package backend

import (
	"net/netip"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Backend is Local or Remote. Its Do runs corrections and readings, and never falls back.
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

	// Address returns the address that a key's ban has kept, or the zero Prefix.
	Address(key store.Key, limits *store.Limits) netip.Prefix

	// LastOutage returns how long the key's server was last down, and how long ago that ended.
	LastOutage(key store.Key) (lasted, ago time.Duration)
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
