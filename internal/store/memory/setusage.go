package memory

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// SetUsage replaces a key's usage of the limits' long windows with what a shared store reported
// at the given time. There is a reading for each of the limits' windows, and all times are on the
// table's clock. Short windows, bans and in-flight records are left alone.
func (s *Store) SetUsage(key store.Key, limits *store.Limits, readings []algorithms.Reading, at int64) {
	if limits.HasLongWindow() && s.Table.setUsage(key, limits, readings, at) {
		s.makeRoomFor(key)
	}
}

func (t *Table) setUsage(key store.Key, limits *store.Limits, readings []algorithms.Reading, at int64) (grew bool) {
	hash := t.hash(key)
	s := &t.shards[hash%shardCount]
	s.mu.Lock()
	defer s.mu.Unlock()
	now := t.now(s)
	shifted := s.shifted(limits)

	var r *record
	if link := s.find(hash, key); link == nil {
		fresh := record{key: key}
		if fresh.ledger.SetUsage(&shifted, readings, at, now); fresh.ledger.Empty() {
			return false
		}
		r, grew = t.insert(s, hash, fresh), true
	} else {
		r = *link
		before := r.bytes()
		r.ledger.SetUsage(&shifted, readings, at, now)
		grew = t.accountGrowth(r, before) > 0
		if t.isIdle(r, now) {
			t.remove(s, link)
			return false
		}
	}
	t.trackLong(r, now)
	t.touch(s, r, r.limitedUntil(limits, now))
	return grew
}

// LowerUsage gives back part of what SetUsage has set, for which there is no receipt.
func (t *Table) LowerUsage(key store.Key, limits *store.Limits, amount int64) {
	hash := t.hash(key)
	s := &t.shards[hash%shardCount]
	s.mu.Lock()
	defer s.mu.Unlock()
	if link := s.find(hash, key); link != nil {
		r, now := *link, t.now(s)
		before := r.bytes()
		r.ledger.LowerUsage(limits, amount, now)
		t.accountGrowth(r, before)
		t.touch(s, r, r.limitedUntil(limits, now))
	}
}
