package limiter

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// openCharges is how much of each window's usage may yet be given back. Where that is
// in doubt it is too much, which can put a ban off but never brings one.
type openCharges [store.MaxWindows]int64

// openCharges returns what the store's holds say.
func (c *call) openCharges() (open openCharges) {
	if c.op.Holding == nil {
		return open
	}
	limits, holds := c.op.Limits, c.result.Holds.Readings
	for i, w := range limits.Windows {
		switch mirror := slices.Index(c.op.Holding.Limits.Windows, w); {
		case len(holds) == 0:
			open[i] = algorithms.MaxUsage
		case mirror >= 0 && (!c.shared || w.Size < holdLife):
			open[i] = limits.Algorithm.Used(w, holds[mirror].Reading, c.result.Now)
		default:
			renewed := holds[len(holds)-1]
			open[i] = renewed.Current + renewed.Previous
		}
	}
	return open
}

// overLimit reports whether window i has no room for the call's cost by settled usage alone.
func (c *call) overLimit(i int, open openCharges) bool {
	return max(0, c.status(i).Used-open[i])+c.op.Cost > c.op.Limits.Windows[i].Limit
}

// refusal judges a call whose cost does not fit, by settled usage alone.
func (c *call) refusal(open openCharges) Decision {
	if open == (openCharges{}) {
		return c.decision(Refused)
	}
	// A refused attempt has been charged, but is not what puts itself over the limit.
	beforeItself := open
	outcome := Crowded
	for i := range c.op.Limits.Windows {
		if c.op.Kind == store.Attempt {
			beforeItself[i] += c.op.Amount
		}
		if c.result.BannedUntil != 0 || c.overLimit(i, beforeItself) {
			outcome = Refused
		}
	}
	return newDecision(outcome, c.op.Limits, func(i int) algorithms.Status {
		s := c.status(i)
		if s.Wait > 0 && !c.overLimit(i, open) {
			s.Wait = min(s.Wait, crowdedWait)
			s.Reset = min(s.Reset, s.Wait)
		}
		return s
	}).withBan(c.result.BannedUntil, c.result.Clock)
}
