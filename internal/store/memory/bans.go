package memory

import (
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// BanRecord is what a table knows of a key's bans, besides when the present one ends.
type BanRecord struct {
	// Address is the one that the key stands for, or the zero Prefix.
	Address netip.Prefix

	// The key is kept until its History ends, unless it is evicted or reset.
	store.History
}

// EditBanRecord changes that of a key, if the table has the key.
func (s *Store) EditBanRecord(key store.Key, edit func(*BanRecord)) {
	defer s.MakeRoom()
	hash := s.Table.hash(key)
	sh := &s.Table.shards[hash%shardCount]
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if sh.find(hash, key) != nil {
		record := s.Table.bans.Load(key)
		edit(&record)
		s.Table.setBanRecord(sh, key, record)
	}
}

// BanRecord returns that of a key, or the zero value.
func (t *Table) BanRecord(key store.Key) BanRecord { return t.bans.Load(key) }

func (t *Table) setBanRecord(s *shard, key store.Key, record BanRecord) {
	if record == (BanRecord{}) {
		return
	}
	s.ticks++
	bans := t.bans.Lock(key)
	defer bans.Unlock()
	bans.Put(key, record, 0)
}

// isIdle reports whether nothing is lost by forgetting a record.
func (t *Table) isIdle(r *record, now int64) bool {
	return r.ledger.Expires() <= now && t.bans.Load(r.key).Ends <= now
}
