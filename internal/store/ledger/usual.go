package ledger

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// TakeFast is Apply's fast path for the commonest take: under limits with one window, on a key
// that has just that window and no ban. It reports false, and changes nothing, for any other.
// The take fits if the status has no Wait.
func (l *Ledger) TakeFast(limits *store.Limits, cost, amount, clock int64) (s algorithms.Status, usual bool) {
	limit, w, now := limits.Windows[0], &l.first, max(clock, l.changed)
	if w.size != limit.Size || w.next != nil || l.bannedUntil > now || len(limits.Windows) > 1 {
		return s, false
	}
	reading := l.usageOf(w, now)
	if limits.Algorithm.Fits(limit, reading, cost, now) {
		cost = 0
		if amount > 0 {
			l.chargeWindow(w, limits, limit, amount, now, 0)
			l.changed = now
		}
	}
	l.readWindow(w, limit.Limit, cost, now, &reading)
	return limits.Algorithm.Status(limit, reading, cost, now, clock), true
}
