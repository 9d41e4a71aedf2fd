package backend

import (
	"cmp"
	"fmt"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// peek is a reading, and how many peeks had been asked for when it left.
type peek struct {
	decision decision.Decision
	asked    uint64
}

// Peek implements Backend. Equal peeks share one call, but never one that left before
// they came, since it could miss the client's last request.
func (r *Remote) Peek(key store.Key, limits *store.Limits, cost int64, banned bool) (decision.Decision, error) {
	for number := r.peeks.Add(1); ; {
		var d decision.Decision
		var repeated bool
		r.Cache.edit(key, func(e *entry) { d, repeated = e.peek.repeatFor(r, limits, cost, r.Cache.clock()) })
		if repeated && (banned || !d.Passes()) {
			return d, nil
		}
		answer, err, _ := r.peeking.Do(fmt.Sprint(key, limits.AllRates(), cost), func() (any, error) { return r.peekNow(key, limits, cost, banned) })
		if p := answer.(peek); err != nil || p.asked >= number {
			return p.decision, err
		}
	}
}

func (r *Remote) peekNow(key store.Key, limits *store.Limits, cost int64, banned bool) (peek, error) {
	asked, before := r.peeks.Load(), r.Cache.stamp(key)
	d, err := Inspect(r, key, limits, cost)
	if err == nil && (banned || !d.Passes()) {
		r.Cache.update(key, before, r.Fallback, func(e *entry, now int64) {
			if r.Cache.version(key).Load() == before.version {
				e.peek = &refusal{decision: d, asker: r, cost: cost, learned: now, freshUntil: before.time + min(cmp.Or(d.Wait(), freshFor), freshFor)}
			}
		})
	}
	return peek{d, asked}, err
}

// Overflow repeats the reason for which an equal request has just found no place in the key's queue.
func (r *Remote) Overflow(key store.Key, limits *store.Limits, cost int64) (d decision.Decision, repeated bool) {
	r.Cache.edit(key, func(e *entry) { d, repeated = e.overflow.repeatFor(r, limits, cost, r.Cache.clock()) })
	return d, repeated
}

// RememberOverflow has Overflow repeat d for lasting milliseconds. The shortest wait is
// kept, since a longer wait has counted requests that found no place either.
func (r *Remote) RememberOverflow(key store.Key, cost int64, d decision.Decision, lasting int64) {
	r.Cache.update(key, r.Cache.stamp(key), r.Fallback, func(e *entry, now int64) {
		if earlier := e.overflow; earlier.ends() <= now || d.Wait() < earlier.at(now).Wait() {
			e.overflow = &refusal{decision: d, asker: r, cost: cost, learned: now, freshUntil: now + lasting}
		}
	})
}

// ForgetOverflow is for when the key's queue may have room again.
func (r *Remote) ForgetOverflow(key store.Key) {
	r.Cache.edit(key, func(e *entry) { e.overflow.expire() })
}
