package backend

import (
	"crypto/rand"

	"golang.org/x/time/rate"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// State is what a node keeps for a zone beside its counts, from one config to the next.
type State struct {
	Cache    *Cache
	Journal  *Journal
	Forgiven *Forgiven
	Heavy    *HeavyKeys

	lastReadings *lastReadings
	claims       *keymap.Map[*claims]
	node         string // this node's name in claims
	clock        func() int64
}

// NewState returns an empty State, whose bytes count in budget. Its owner calls Sweep.
func NewState(budget *keymap.Budget, clock func() int64) State {
	s := State{Cache: newCache(budget, clock), Journal: &Journal{clock: clock}, lastReadings: &lastReadings{clock: clock}, clock: clock}
	s.Journal.changes.Budget, s.lastReadings.keys.Budget = budget.Part(), budget.Part()
	s.Forgiven = &Forgiven{until: keymap.Map[int64]{Budget: budget.Part()}, clock: clock}
	s.claims, s.node = &keymap.Map[*claims]{Budget: budget}, rand.Text()[:8]
	s.Heavy = &HeavyKeys{keys: keymap.Map[heavyKey]{Budget: budget.Part()}, writes: rate.NewLimiter(heavyWrites, heavyWrites), clock: clock}
	return s
}

// Sweep frees what has ended.
func (s State) Sweep() {
	s.Cache.sweep()
	s.Journal.sweep()
	s.Forgiven.sweep()
	s.Heavy.sweep()
	s.claims.Sweep(func(c *claims) bool { return c.isStale(s.clock()) })
	s.lastReadings.keys.Sweep(s.lastReadings.isStale)
}
