package ledger

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"

// HasLongUsage reports whether any long window still counts.
func (l *Ledger) HasLongUsage(now int64) bool {
	for w := &l.first; w != nil; w = w.next {
		if store.IsLong(w.size) && l.neededUntil(w) > now {
			return true
		}
	}
	return false
}
