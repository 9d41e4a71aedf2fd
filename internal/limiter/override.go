package limiter

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// resolved is a request under its key's override. Its Limits are nil if it is unlimited.
type resolved struct {
	Request
	grant                   *override.Grant
	banLeft                 int64
	pardoned, inBannedRange bool

	// stale is whether the node's copy of the overrides has yet to be checked.
	stale bool
}

// resolve applies the key's override. A stale copy of the overrides stays unchecked if the request
// is to go to the store, since most checks find nothing new and can share its round trip.
func (l *Limiter) resolve(asked *Request) resolved {
	stale := !l.Overrides.Trusted()
	r := l.underOverride(asked)
	if stale && r.isOverruled() {
		return l.resolveAnew(asked)
	}
	r.stale = stale
	return r
}

// resolveAnew is resolve, but checks a stale copy of the overrides at once.
func (l *Limiter) resolveAnew(asked *Request) resolved {
	if !l.Overrides.Trusted() {
		l.Overrides.Check()
	}
	return l.underOverride(asked)
}

func (l *Limiter) underOverride(asked *Request) resolved {
	o := l.Overrides.Of(asked.Key)
	r := resolved{Request: *asked, grant: o.Grant, banLeft: o.Left(o.Ban), pardoned: o.Pardon != nil}
	if around := l.Overrides.OfRangeAround(asked.Client); around.Ban != nil {
		r.banLeft, r.inBannedRange = max(r.banLeft, around.Left(around.Ban)), true
	}
	r.Limits = l.limitsUnder(o.Grant, asked)
	if r.Limits != nil && len(r.Limits.Windows) == 0 {
		r.Cost = 0 // slots count requests
	}
	return r
}

// limitsUnder returns a request's limits, or nil if it is unlimited. The grant may be nil.
func (l *Limiter) limitsUnder(grant *override.Grant, r *Request) *store.Limits {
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

// isOverruled reports whether the request is banned or unlimited, so that it is not counted.
func (r *resolved) isOverruled() bool { return r.banLeft > 0 || r.Limits == nil }

// overrule decides a banned or unlimited request. The wait is the ban's, or a window's if longer.
func (l *Limiter) overrule(r *resolved) decision.Decision {
	d := decision.Decision{Outcome: decision.Unlimited}
	if r.banLeft > 0 {
		d = decision.OfBan(r.Limits, r.banLeft)
	}
	// A range may bring a new key with each request, so the store is not asked.
	if r.Limits != nil && !r.inBannedRange {
		if standing, err := l.backend.Peek(r.Key, r.Limits, r.need(), true); err == nil {
			d = standing.UnderBan(r.banLeft)
		}
	}
	d.Source = decision.FromOverride
	return d
}

// checkBeside begins the check of a stale copy, which leaves with the key's next call.
func (l *Limiter) checkBeside(r *resolved) (checked <-chan struct{}) {
	if !r.stale {
		return nil
	}
	return l.Overrides.CheckBeside(r.Key)
}

// wasOverridden waits for checkBeside, and reports whether the request is banned or has other rates.
func (l *Limiter) wasOverridden(r *resolved, checked <-chan struct{}) bool {
	if checked == nil {
		return false
	}
	<-checked
	o := l.Overrides.Of(r.Key)
	return o.Ban != nil || l.Overrides.OfRangeAround(r.Client).Ban != nil || !o.Grant.SameRates(r.grant)
}
