package store

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
)

// LeaseShare bounds a lease to the remaining quota divided by LeaseShare. The Lua scripts
// have this number too.
const LeaseShare = 4

// Terms are what a Lease operation has beyond a take.
type Terms struct {
	// Life is how many milliseconds the lease may be spent for. It is shorter than any window.
	Life int64

	// Carried is what is left of an earlier lease, which Receipt names. It is given back
	// in the step that charges the new lease, and not at all if none is granted. So a
	// node may go on spending up to Cost of it while it waits for the answer.
	Carried int64
}

// LeaseLife shortens life so that a lease taken at now ends with a counter's bucket or a
// calendar window's period. The next bucket or period would not count what the lease spends.
func (l *Limits) LeaseLife(life, now int64) int64 {
	for _, w := range l.Windows {
		switch {
		case l.Algorithm == algorithms.Counter:
			life = min(life, algorithms.BucketStart(w.Size, now)+w.Size-now)
		case calendar.IsSize(w.Size):
			life = min(life, l.Calendar.End(w.Size, now)-now)
		}
	}
	return life
}
