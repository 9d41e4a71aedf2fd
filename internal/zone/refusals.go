package zone

import (
	"maps"
	"slices"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// refusalLife bounds, in milliseconds, how long a node can miss a reset or
	// a refund that was made on another.
	refusalLife = 1000

	// At most refusalShards * refusalsAShard keys are remembered. The refusals
	// of any more simply come from the store.
	refusalShards  = 64
	refusalsAShard = 256
)

// refusals remembers a shared store's refusals, so that a flood from a refused
// key barely reaches it.
type refusals [refusalShards]struct {
	mu      sync.Mutex
	byKey   map[store.Key]*refusal
	changes uint64 // counts calls of forget
	purged  int64
}

// refusal answers only the very same question: another plan, another config's
// limits or another cost goes to the store.
type refusal struct {
	limits   *store.Limits
	cost     int64
	learned  int64
	expires  int64
	statuses []algorithms.Status
	banLeft  int64
	cause    int8
}

// memo is when a question went to the store.
type memo struct {
	asked   int64
	changes uint64
}

// recall refuses t if it can. Otherwise it fills in the memo for remember.
func (rs *refusals) recall(t *Ticket, now int64, m *memo) bool {
	s := &rs[t.op.Key[0]%refusalShards]
	s.mu.Lock()
	r := s.byKey[t.op.Key]
	if r != nil && (now >= r.expires || r.limits != t.op.Limits || r.cost != t.op.Cost) {
		delete(s.byKey, t.op.Key) // this request may well be charged, and outdate it
		r = nil
	}
	*m = memo{asked: now, changes: s.changes}
	s.mu.Unlock()
	if r == nil {
		return false
	}

	age := max(0, now-r.learned)
	t.Verdict, t.cause, t.BanLeft = Refused, r.cause, max(0, r.banLeft-age)
	for _, status := range r.statuses {
		if status.Reset > 0 {
			status.Reset = max(1, status.Reset-age)
		}
		if status.Wait != algorithms.Never {
			status.Wait = max(0, status.Wait-age)
		}
		t.Statuses = append(t.Statuses, status)
	}
	return true
}

func (rs *refusals) remember(t *Ticket, now int64, m memo) {
	s := &rs[t.op.Key[0]%refusalShards]
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changes != m.changes {
		return // a refund may have overtaken this refusal
	}
	if now-s.purged >= refusalLife {
		maps.DeleteFunc(s.byKey, func(_ store.Key, r *refusal) bool { return r.expires <= now })
		s.purged = now
	}
	if s.byKey == nil {
		s.byKey = map[store.Key]*refusal{}
	}
	if len(s.byKey) < refusalsAShard || s.byKey[t.op.Key] != nil {
		// The store decided at some time between asked and now. Counting from the
		// former refuses no rightful retry, and from the latter promises none too soon.
		s.byKey[t.op.Key] = &refusal{
			limits: t.op.Limits, cost: t.op.Cost, learned: now, expires: m.asked + min(t.Wait(), refusalLife),
			statuses: slices.Clone(t.Statuses), banLeft: t.BanLeft, cause: t.cause,
		}
	}
}

func (rs *refusals) forget(key store.Key) {
	s := &rs[key[0]%refusalShards]
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes++
	delete(s.byKey, key)
}
