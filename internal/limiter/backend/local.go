package backend

import (
	"net/netip"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// Local counts in this node's memory, and never fails.
type Local struct {
	memory.Store
	source decision.Source
}

// Take implements Backend.
func (l *Local) Take(c *Call) decision.Decision {
	_ = c.Run(l)
	return c.Judge()
}

// Peek implements Backend.
func (l *Local) Peek(key store.Key, limits *store.Limits, cost int64, _ bool) (decision.Decision, error) {
	return Inspect(l, key, limits, cost)
}

// Reset implements Backend.
func (l *Local) Reset(key store.Key, limits *store.Limits) error {
	return l.Do(&store.Op{Kind: store.Reset, Key: key, Limits: limits}, new(store.Result))
}

// Address implements Backend.
func (l *Local) Address(key store.Key, _ *store.Limits) netip.Prefix {
	return l.Table.BanRecord(key).Address
}

// LastOutage implements Backend.
func (*Local) LastOutage(store.Key) (lasted, ago time.Duration) { return 0, 0 }

// Source implements Backend.
func (l *Local) Source() decision.Source { return l.source }
