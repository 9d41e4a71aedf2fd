package limiter

import (
	"slices"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// mapEntryBytes is a key and a pointer, in a map that has just doubled.
const mapEntryBytes = 56

// refusal is what the store said. Only its ends change, under the lock.
type refusal struct {
	limits   *store.Limits
	cost     int64
	learned  int64
	statuses []algorithms.Status
	banLeft  int64
	cause    int8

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
	return int64(unsafe.Sizeof(*r)) + int64(cap(r.statuses))*int64(unsafe.Sizeof(r.statuses[0])) + r.earlier.bytes()
}

// covers reports whether the store would still refuse that cost under those limits.
func (r *refusal) covers(limits *store.Limits, cost, now int64) bool {
	return r != nil && now < r.waitEnds && cost >= r.cost && limits.NoBans == r.limits.NoBans && slices.Equal(limits.Windows, r.limits.Windows)
}

// keepCheapest keeps the cheapest of the refusals before r that still hold, unless r covers it.
func (r *refusal) keepCheapest(before *refusal) {
	for ; before != nil; before = before.earlier {
		if before.waitEnds > r.learned && !r.covers(before.limits, before.cost, r.learned) && (r.earlier == nil || before.cost < r.earlier.cost) {
			kept := *before
			kept.freshEnds, kept.banEnds, kept.earlier = 0, 0, nil
			r.earlier = &kept
		}
	}
}

func (r *refusal) repeat(t *Ticket, now int64) {
	age := max(0, now-r.learned)
	t.Verdict, t.cause, t.BanLeft, t.Statuses = Refused, r.cause, max(0, r.banLeft-age), t.Statuses[:0]
	for _, status := range r.statuses {
		if status.Reset > 0 {
			status.Reset = max(1, status.Reset-age)
		}
		if status.Wait != algorithms.Never {
			status.Wait = max(0, status.Wait-age)
		}
		t.Statuses = append(t.Statuses, status)
	}
}
