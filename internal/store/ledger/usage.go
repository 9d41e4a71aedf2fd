package ledger

import "github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"

// LargestUsage returns the most that the key has used of any one window.
func (l *Ledger) LargestUsage(clock int64) (largest int64) {
	now := max(clock, l.changed)
	for w := &l.first; w != nil; w = w.next {
		if l.neededUntil(w) > now {
			largest = max(largest, l.algorithm.Used(algorithms.Window{Size: w.size}, l.usageOf(w, now), now))
		}
	}
	return largest
}

// Changed returns the time of the last change.
func (l *Ledger) Changed() int64 { return l.changed }
