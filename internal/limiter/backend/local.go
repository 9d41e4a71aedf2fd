package backend

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// Local counts in this node's memory, and never fails.
type Local struct {
	memory.Store
	Forgiven *Forgiven
	Heavy    *HeavyKeys

	behind *Remote // whose fallback it is, if any
}

// Take implements Backend.
func (l *Local) Take(c *Call) decision.Decision {
	_ = c.Run(l)
	return c.Judge()
}

// Correct implements Backend.
func (l *Local) Correct(op *store.Op, result *store.Result) error {
	if _ = l.Do(op, result); l.behind != nil {
		l.behind.correctedLocally(op, result)
	}
	return nil
}

// Peek implements Backend.
func (l *Local) Peek(key store.Key, limits *store.Limits, cost int64, _ bool) (decision.Decision, error) {
	return Inspect(l, key, limits, cost)
}

// Reset implements Backend.
func (l *Local) Reset(key store.Key, limits *store.Limits) error {
	l.Forgiven.until.Delete(key)
	return l.Do(&store.Op{Kind: store.Reset, Key: key, Limits: limits}, new(store.Result))
}

// InDoubt implements Backend.
func (*Local) InDoubt(store.Key) bool { return false }

// Source implements Backend.
func (l *Local) Source() decision.Source {
	if l.behind != nil {
		return decision.FromFallback
	}
	return decision.FromMemory
}
