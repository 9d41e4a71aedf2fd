package limiter

import (
	"context"
	"slices"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is how operators' bans and grants bear on a request.

// takeUnderOverride is Undecided if it finds an override that this node did not know of.
func (l *Limiter) takeUnderOverride(ctx context.Context, r Request) (decision.Decision, *Hold) {
	r.own, r.ownCost = r.Limits, r.Cost
	if !l.Overrides.Trusted() {
		// A request that may never go to the store gives the check nothing to travel with.
		o := l.Overrides.Of(r.Key)
		r.checksOverrides = o.Ban == nil && l.limitsUnder(o.Grant, r) != nil && (l.leases == nil || !l.shardOf(r.Key).has(r.Key))
		if !r.checksOverrides {
			l.Overrides.Check()
		}
	}
	if d := l.applyOverride(&r); d.Outcome != decision.Undecided {
		return d, nil
	}
	r.patience = l.MaxWait + l.marginsFor(r).ahead
	if l.Queues() && !r.Observing {
		return l.takeInTurn(ctx, r)
	}
	return l.takeNow(r)
}

// applyOverride gives r the rates that apply now. It decides a request that is banned or unlimited.
func (l *Limiter) applyOverride(r *Request) decision.Decision {
	o := l.Overrides.Of(r.Key)
	r.Limits = r.own
	r.Limits, r.Cost, r.grant = l.limitsUnder(o.Grant, *r), r.ownCost, o.Grant
	switch {
	case o.Ban != nil:
		return l.refuseBanned(*r, o.Left(o.Ban))
	case r.Limits == nil:
		return decision.Decision{Outcome: decision.Unlimited, Source: decision.FromOverride}
	case len(r.Limits.Windows) == 0:
		r.Cost = 0 // slots count requests
	}
	return decision.Decision{}
}

// limitsUnder returns those of a request under a grant, which may be nil. They are nil if it is unlimited.
func (l *Limiter) limitsUnder(grant *override.Grant, r Request) *store.Limits {
	var granted override.Rates
	if grant != nil {
		if len(grant.Rates) == 0 {
			return nil
		}
		// A reload may have brought a config that could not have taken the grant.
		granted = slices.DeleteFunc(slices.Clone(grant.Rates), func(w algorithms.Window) bool {
			return w.Size == store.Concurrent && l.Lease || calendar.IsSize(w.Size) && r.Limits.Algorithm != algorithms.Log
		})
	}
	switch {
	case r.Unlimited && len(granted) == 0:
		return nil
	case r.Unlimited:
		return r.Limits.WithRates(granted)
	case len(granted) == 0:
		return r.Limits
	}
	return r.Limits.WithRates(granted.Over(r.Limits.AllRates()))
}

// refuseBanned tells of the ban's end, or of a window's if that is later.
func (l *Limiter) refuseBanned(r Request, left int64) decision.Decision {
	d := decision.OfBan(left)
	if r.Limits != nil {
		d = l.standingOfBanned(r)
		d = d.WithBan(max(left, d.BanLeft), 0)
	}
	d.Outcome, d.Source = decision.Refused, decision.FromOverride
	return d
}

// standingOfBanned asks a shared store once a second at most, so that a flood barely reaches it.
// If that fails, the windows count as empty.
func (l *Limiter) standingOfBanned(r Request) decision.Decision {
	now := l.state.clock()
	if known := l.state.banned.get(r.Key); known != nil && now < known.freshEnds && known.cost == r.need() && known.decision.Limits.Equal(r.Limits) {
		return known.repeat(now)
	}
	d, err := l.peek(r.Key, r.Limits, r.need())
	if err != nil {
		d = decision.New(decision.Refused, r.Limits, func(int) algorithms.Status { return algorithms.Status{} })
	}
	if l.Shared != nil {
		now = l.state.clock()
		l.state.banned.add(r.Key, &refusal{decision: d, cost: r.need(), learned: now, freshEnds: now + freshFor})
	}
	return d
}

// bannedKeys has the last reading of each key that an operator has banned. It starts over when it is full.
type bannedKeys struct {
	mu    sync.Mutex
	byKey map[store.Key]*refusal
}

func (b *bannedKeys) get(key store.Key) *refusal {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byKey[key]
}

func (b *bannedKeys) add(key store.Key, r *refusal) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byKey == nil || len(b.byKey) > override.Most {
		b.byKey = map[store.Key]*refusal{}
	}
	b.byKey[key] = r
}

// askAndCheck is ask, together with any check of the overrides. Most checks find nothing new,
// so the take does not wait for it. If the key's override has changed after all, the take is undone.
func (l *Limiter) askAndCheck(c *call, r Request) (standIn decision.Decision, overridden bool) {
	if !r.checksOverrides {
		return l.ask(c, r.storeFailed), false
	}
	checked := l.Overrides.CheckBeside(r.Key)
	standIn = l.ask(c, r.storeFailed)
	<-checked
	if !l.isOverridden(r) {
		return standIn, false
	}
	if standIn.Outcome == decision.Undecided && c.result.OK {
		r.Refundable = true
		l.newHold(r, c, c.op.Amount).Cancel()
	}
	return decision.Decision{}, true
}

// isOverridden reports whether a request has been banned, or has other rates by now.
func (l *Limiter) isOverridden(r Request) bool {
	o := l.Overrides.Of(r.Key)
	return o.Ban != nil || !o.Grant.SameRates(r.grant)
}

// checkOverrides returns once this node's copy of them may decide a request.
func (l *Limiter) checkOverrides() {
	if !l.Overrides.Trusted() {
		l.Overrides.Check()
	}
}
