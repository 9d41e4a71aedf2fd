package limiter

import (
	"context"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is what operators, and clients who ask for their usage, have a limiter do. It
// fails if the zone's shared store does, since this node's fallback is not the whole truth.

// Inspect reads a key's usage and slots under the given limits, and charges nothing.
func (l *Limiter) Inspect(key store.Key, limits *store.Limits) (decision.Decision, error) {
	return l.peek(key, limits, 1)
}

func (l *Limiter) peek(key store.Key, limits *store.Limits, cost int64) (decision.Decision, error) {
	c := newCall(store.Op{Kind: store.Take, Key: key, Limits: limits, Cost: cost}, l.Shared != nil)
	defer c.free()
	if limits.HasSlots {
		c.op.Tracking = new(store.Tracking)
	}
	if err := l.do(c); err != nil {
		return decision.Decision{}, err
	}
	if c.result.OK {
		return c.decision(decision.Allowed), nil
	}
	return c.decision(decision.Refused), nil
}

// Standing is Inspect under the key's ban and grant. It has no Rates if the request is unlimited.
func (l *Limiter) Standing(r Request) (d decision.Decision, err error) {
	l.checkOverrides()
	o := l.Overrides.Of(r.Key)
	limits, left := l.limitsUnder(o.Grant, r), o.Left(o.Ban)
	if r.Observing {
		left = 0
	}
	if limits == nil {
		return decision.Decision{Outcome: decision.Unlimited, BanLeft: left}, nil
	}
	d, err = l.Inspect(r.Key, limits)
	if err != nil || left <= d.BanLeft {
		return d, err
	}
	return d.WithOutcome(decision.Refused).WithBan(left, 0), nil
}

// Survey reads a key's usage of every window size that it has.
func (l *Limiter) Survey(key store.Key, limits *store.Limits) ([]store.Usage, error) {
	c := newCall(store.Op{Kind: store.Survey, Key: key, Limits: limits}, l.Shared != nil)
	defer c.free()
	err := l.do(c)
	return c.result.Usage, err
}

// Scan surveys all the zone's keys.
func (l *Limiter) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	if l.Shared == nil {
		return l.local.Scan(ctx, limits, step)
	}
	return l.Shared.Scan(ctx, limits, step)
}

// Reconsider has the key's waiters on this node decided anew, after a change to its override.
func (l *Limiter) Reconsider(key store.Key) { l.state.Wake(key) }

// Reset forgets a key's usage and its automatic bans, past ones too, in the store and in this node's
// fallback. Its running requests keep their slots.
func (l *Limiter) Reset(key store.Key, limits *store.Limits) error {
	defer l.Reconsider(key)
	if l.leases != nil {
		l.shardOf(key).surrender(key)
		defer l.shardOf(key).surrender(key) // a lease may be granted just ahead of the reset
	}
	reset := func(inShared bool) error {
		c := newCall(store.Op{Kind: store.Reset, Key: key, Limits: limits}, inShared)
		defer c.free()
		return l.change(c)
	}
	_ = reset(false) // memory never fails
	if l.Shared == nil {
		return nil
	}
	if err := reset(true); err != nil || l.Ban == 0 {
		return err
	}
	return l.forgetBanRecord(key, limits)
}
