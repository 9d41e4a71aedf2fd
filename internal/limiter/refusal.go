package limiter

import (
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// mapEntryBytes is a key and a pointer, in a map that has just doubled.
const mapEntryBytes = 56

// refusal is what the store said. Only its ends change, under the lock.
type refusal struct {
	decision decision.Decision
	limiter  uint64 // the number of the one that asked
	cost     int64
	learned  int64

	freshEnds, waitEnds, banEnds int64

	// earlier is a refusal that this one does not cover, or asking for more
	// would be a way to have it forgotten. It has no earlier one itself.
	earlier *refusal
}

func (r *refusal) ends() int64 {
	if r == nil {
		return 0
	}
	return max(r.freshEnds, r.waitEnds, r.banEnds, r.earlier.ends())
}

func (r *refusal) bytes() int64 {
	if r == nil {
		return mapEntryBytes
	}
	return int64(unsafe.Sizeof(*r)) + int64(r.decision.Rates()-1)*int64(unsafe.Sizeof(r.decision.Status(0))) + r.earlier.bytes()
}

// covers reports whether the store would still refuse that cost under those limits.
func (r *refusal) covers(limits *store.Limits, cost, now int64) bool {
	if r == nil || now >= r.waitEnds || cost < r.cost {
		return false
	}
	refused := r.decision.Limits
	return limits.NoBans == refused.NoBans && limits.SameRates(refused)
}

// keepCheapest keeps the cheapest of the refusals before r that still hold, unless r covers it.
func (r *refusal) keepCheapest(before *refusal) {
	for ; before != nil; before = before.earlier {
		if before.waitEnds > r.learned && !r.covers(before.decision.Limits, before.cost, r.learned) && (r.earlier == nil || before.cost < r.earlier.cost) {
			kept := *before
			kept.freshEnds, kept.banEnds, kept.earlier = 0, 0, nil
			r.earlier = &kept
		}
	}
}

func (r *refusal) repeat(now int64) decision.Decision { return r.decision.Aged(max(0, now-r.learned)) }
