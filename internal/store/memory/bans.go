package memory

import (
	"cmp"
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// BanRecord is what a table knows of a key's bans, besides when the present one ends.
type BanRecord struct {
	// Address is what the key stands for, or the zero Prefix.
	Address netip.Prefix

	// The key is kept until its History ends, unless it is evicted or reset.
	store.History
}

// BanRecord returns a key's ban record, or the zero value.
func (t *Table) BanRecord(key store.Key) BanRecord { return t.bans.Load(key) }

// applyBan runs a ban that has terms.
func (t *Table) applyBan(s *shard, hash uint64, op *store.Op, clock int64, result *store.Result) (grew bool) {
	record := t.bans.Load(op.Key)
	t.applyToRecord(s, hash, record.Escalate(op, clock), clock, result)
	if !result.OK {
		return false
	}
	if len(op.BanTerms.RepeatEnds) > 0 {
		record.History = record.With(result)
	}
	record.Address = cmp.Or(op.BanTerms.Address, record.Address)
	t.setBanRecord(op.Key, record)
	return true
}

// TakeBackBan removes a lifted ban from the key's history, so that it does not lengthen the next ban.
func (t *Table) TakeBackBan(key store.Key) {
	bans := t.bans.Lock(key)
	defer bans.Unlock()
	if history := bans.Get(key).Without(); history.Bans > 0 {
		bans.Put(key, BanRecord{History: history}, 0)
	} else {
		bans.Delete(key)
	}
}

func (t *Table) setBanRecord(key store.Key, record BanRecord) {
	if record == (BanRecord{}) {
		return
	}
	bans := t.bans.Lock(key)
	defer bans.Unlock()
	bans.Put(key, record, 0)
}

// isIdle reports whether nothing is lost by forgetting a record.
func (t *Table) isIdle(r *record, now int64) bool {
	return r.ledger.Expires() <= now && t.bans.Load(r.key).Ends <= now
}
