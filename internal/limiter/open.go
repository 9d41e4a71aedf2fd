package limiter

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// openCharges is how much of each window's usage may yet be given back. Where that is
// in doubt it is too much, which can put a ban off but never brings one.
type openCharges [store.MaxWindows]int64

// openCharges returns what the store's marks say.
func (c *call) openCharges() (open openCharges) {
	if c.result.Untracked {
		for i := range open {
			open[i] = algorithms.MaxUsage
		}
	}
	copy(open[:], c.result.Pending)
	return open
}

// without leaves out a request's own open charge, since it cannot wait for itself.
func (open openCharges) without(own int64) openCharges {
	for i := range open {
		open[i] = max(0, open[i]-own)
	}
	return open
}

// overLimit reports whether window i has no room for the call's cost by settled usage alone.
func (c *call) overLimit(i int, open openCharges) bool {
	return max(0, c.status(i).Used-open[i])+c.op.Cost > c.op.Limits.Windows[i].Limit
}

// refusal judges a call whose cost does not fit, by settled usage alone.
func (c *call) refusal(open openCharges) decision.Decision {
	if open == (openCharges{}) && !c.lacksSlot() {
		return c.decision(decision.Refused)
	}
	outcome := decision.Busy
	if c.result.BannedUntil != 0 || c.op.Limits.HasSlots && c.op.Limits.Slots == 0 {
		outcome = decision.Refused
	}
	for i := range c.op.Limits.Windows {
		if c.overLimit(i, open) {
			outcome = decision.Refused
		}
	}
	return c.decisionWith(outcome, func(i int) algorithms.Status {
		s := c.status(i)
		switch {
		case i == len(c.op.Limits.Windows):
			if outcome == decision.Refused && s.Wait != algorithms.Never {
				s.Wait, s.Reset = 0, 0 // the window's wait is known, and the slot's only a guess
			}
		case s.Wait > 0 && !c.overLimit(i, open):
			s.Wait = min(s.Wait, decision.BusyWait)
			s.Reset = min(s.Reset, s.Wait)
		}
		return s
	})
}
