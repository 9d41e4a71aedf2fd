package memory

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// TakeFast is Do's fast path for a take with no Tracking, where ledger.TakeFast applies.
// It reports false, and changes nothing, for any other take, and for a key's first take.
func (s *Store) TakeFast(key store.Key, limits *store.Limits, cost, amount int64) (status algorithms.Status, usual bool) {
	t := s.Table
	hash := t.hash(key)
	sh := &t.shards[hash%shardCount]
	var growth int64

	sh.mu.Lock()
	if link := sh.find(hash, key); link != nil {
		r, clock := *link, t.clock()
		if calendar.IsSize(limits.Windows[0].Size) {
			if t.follow(sh, clock); sh.offset != 0 {
				shifted := sh.shifted(limits)
				limits = &shifted
			}
		}
		before := r.bytes()
		if status, usual = r.ledger.TakeFast(limits, cost, amount, clock); usual {
			growth = t.accountGrowth(r, before)
			t.touch(sh, r, outOfQuotaUntil(limits.Windows[0], status.Used, cost, clock))
		}
	}
	sh.mu.Unlock()

	if growth > 0 {
		s.makeRoomFor(key)
	}
	return status, usual
}
