package limiter

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// ban bans a key that d refuses, for the zone's duration or for the wait that its
// settled usage gives in a sliding window, if that is longer. A calendar window's could
// outlast an upgrade by weeks. If the store fails, the refusal stands without a ban.
func (l *Limiter) ban(refused *call, d decision.Decision, open openCharges) decision.Decision {
	if l.Ban == 0 || d.Banned() || d.Wait() == algorithms.Never {
		return d
	}
	if refused.shared && (l.Settles() || refused.op.Tracking != nil && refused.op.Tracking.Read) && l.marksInDoubt(refused.op.Key) {
		return d
	}
	var wait int64
	for i, w := range d.Limits.Windows {
		if !calendar.IsSize(w.Size) {
			wait = max(wait, d.Status(i).Wait)
		}
	}
	if open != (openCharges{}) {
		wait = l.settledWait(refused, open)
	}
	earlier, lasting := l.earlierBans(refused), l.Ban
	if earlier > 0 {
		lasting = l.RepeatBans[min(int(earlier), len(l.RepeatBans))-1]
	}
	c := newCall(store.Op{
		Kind: store.Ban, Key: refused.op.Key, Limits: refused.op.Limits, Cost: refused.op.Cost, Receipt: refused.result.Receipt(),
		Amount: max(refused.result.Now+lasting, refused.result.Clock+wait),
	}, refused.shared)
	defer c.free()
	if l.change(c) != nil {
		return d
	}
	d.BanBegan = c.result.OK
	if d.BanBegan {
		l.countBan(c, earlier)
	}
	return d.WithBan(c.result.BannedUntil, refused.result.Clock)
}

// settledWait returns the wait that a refused call would have without the open
// charges. It asks the store about limits that are raised by as much, which takes
// those charges for the newest. Where they are not, the wait comes out short.
func (l *Limiter) settledWait(refused *call, open openCharges) int64 {
	raised := *refused.op.Limits
	raised.Windows = slices.Clone(raised.Windows)
	for i := range raised.Windows {
		raised.Windows[i].Limit += min(open[i], refused.status(i).Used)
	}
	c := newCall(store.Op{Kind: store.Take, Key: refused.op.Key, Limits: &raised, Cost: refused.op.Cost}, refused.shared)
	defer c.free()
	if l.do(c) != nil {
		return 0
	}
	var wait int64
	for i, w := range raised.Windows {
		// A window that only open charges fill may have got more of them since.
		if refused.overLimit(i, open) && !calendar.IsSize(w.Size) {
			wait = max(wait, c.status(i).Wait)
		}
	}
	if wait == 0 {
		return 0
	}
	return wait + c.result.Clock - refused.result.Clock
}
