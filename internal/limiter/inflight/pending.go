package inflight

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Pending is how much of each window's usage may yet be given back. When in doubt
// it is an overestimate, which can delay a ban but never cause one.
type Pending [store.MaxWindows]int64

// PendingIn returns what a result's records say, less the request's own earlier charge,
// since a request cannot wait for itself. If the records are in doubt, all is pending.
func PendingIn(result *store.Result, own int64, inDoubt bool) (p Pending) {
	for i := range result.Readings {
		switch {
		case inDoubt || result.Untracked:
			p[i] = algorithms.MaxUsage
		case result.Pending != nil:
			p[i] = max(0, result.Pending[i]-own)
		}
	}
	return p
}

// OverLimit reports whether window i has no room for op's cost by settled usage alone.
func (p *Pending) OverLimit(op *store.Op, result *store.Result, i int) bool {
	return max(0, result.Status(op, i).Used-p[i])+op.Cost > op.Limits.Windows[i].Limit
}

// Judge decides an operation whose cost does not fit. It is Refused if settled usage
// alone is in the way, and otherwise Busy.
func (p *Pending) Judge(op *store.Op, result *store.Result) decision.Decision {
	if *p == (Pending{}) && !result.LacksSlot(op) {
		return decision.Of(decision.Refused, op, result)
	}
	outcome := decision.Busy
	if result.BannedUntil != 0 || op.Limits.HasSlots && op.Limits.Slots == 0 {
		outcome = decision.Refused
	}
	for i := range op.Limits.Windows {
		if p.OverLimit(op, result, i) {
			outcome = decision.Refused
		}
	}
	return decision.New(outcome, op.Limits, func(i int) algorithms.Status {
		s := decision.StatusOf(op, result, i)
		switch {
		case i == len(op.Limits.Windows):
			if outcome == decision.Refused && s.Wait != algorithms.Never {
				s.Wait, s.Reset = 0, 0 // the window's wait is known, and the slot's only a guess
			}
		case s.Wait > 0 && !p.OverLimit(op, result, i):
			s.Wait = min(s.Wait, decision.BusyWait)
			s.Reset = min(s.Reset, s.Wait)
		}
		return s
	}).WithBan(result.BannedUntil, result.Clock)
}
