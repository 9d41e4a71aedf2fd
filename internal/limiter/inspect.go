package limiter

import (
	"context"
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is what operators, and clients who ask for their usage, have a limiter do. It
// fails if the zone's shared store does, since this node's fallback is not the whole truth.

// Inspect reads a key's usage and slots under the given limits, and charges nothing.
func (l *Limiter) Inspect(key store.Key, limits *store.Limits) (decision.Decision, error) {
	return backend.Inspect(l.backend, key, limits, 1)
}

// Standing is Inspect under the key's ban and grant. It has no Rates if the request is unlimited.
func (l *Limiter) Standing(asked *Request) (decision.Decision, error) {
	return l.standing(asked, func(r *resolved) (decision.Decision, error) { return l.Inspect(r.Key, r.Limits) })
}

// Usage is Standing for the client itself, which may ask in a flood. For a key that is
// refused or banned, the answer can be a second old.
func (l *Limiter) Usage(asked *Request) (decision.Decision, error) {
	return l.standing(asked, func(r *resolved) (decision.Decision, error) { return l.backend.Peek(r.Key, r.Limits, 1, r.banLeft > 0) })
}

func (l *Limiter) standing(asked *Request, read func(*resolved) (decision.Decision, error)) (decision.Decision, error) {
	r := l.resolveAnew(asked)
	if r.Observing {
		r.banLeft = 0
	}
	if r.Limits == nil {
		return decision.Decision{Outcome: decision.Unlimited, BanLeft: r.banLeft}, nil
	}
	d, err := read(&r)
	if err != nil || r.banLeft == 0 {
		return d, err
	}
	return d.UnderBan(r.banLeft), nil
}

// Survey reads a key's usage of every window size that it has.
func (l *Limiter) Survey(key store.Key, limits *store.Limits) ([]store.Usage, error) {
	var result store.Result
	err := l.backend.Do(&store.Op{Kind: store.Survey, Key: key, Limits: limits}, &result)
	return result.Usage, err
}

// Scan surveys all the zone's keys.
func (l *Limiter) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	return l.backend.Scan(ctx, limits, step)
}

// NoteUsage keeps a key's address for listings, if d shows that the key has used half a limit.
func (l *Limiter) NoteUsage(key store.Key, address netip.Prefix, d *decision.Decision) {
	if !address.IsValid() || d.Limits == nil || d.Banned() {
		return
	}
	for i, w := range d.Limits.Windows {
		if used := d.Status(i).Used; used > 0 && 2*used >= w.Limit {
			l.backend.KeepAddress(key, d.Limits, address)
			return
		}
	}
}

// Unban lifts a key's automatic ban, and reports whether it had one. Its usage stays.
func (l *Limiter) Unban(key store.Key, limits *store.Limits) (bool, error) {
	defer l.Reconsider(key)
	return l.backend.Unban(key, limits)
}

// Address returns the address that a key's usage or automatic ban has kept, or the zero Prefix.
func (l *Limiter) Address(key store.Key, limits *store.Limits) netip.Prefix {
	return l.backend.Address(key, limits)
}

// Reset forgets a key's usage and its automatic bans, past ones too, in the store and in this node's
// fallback. Its running requests keep their slots.
func (l *Limiter) Reset(key store.Key, limits *store.Limits) error {
	defer l.Reconsider(key)
	if l.leases != nil {
		l.leases.GiveBack(key)
		defer l.leases.GiveBack(key) // a lease may be granted just ahead of the reset
	}
	return l.backend.Reset(key, limits)
}

// Waiting returns how many of the zone's requests wait on this node.
func (l *Limiter) Waiting() int { return l.state.queues.Waiting() }

// Running returns how many of the zone's requests hold a slot on this node.
func (l *Limiter) Running() int64 { return l.state.running.Load() }
