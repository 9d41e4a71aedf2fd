package backend

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// Usage may take one part in usageShare of max_size. Corrections have one part in
// correctionShare on top, so that a flood of new keys crowds out no refund.
const usageShare, correctionShare = 4, 16

// mergeLookback is how many of a key's newest changes are tried for merging.
const mergeLookback = 8

// ErrJournalFull is why a change is dropped that finds no room.
var ErrJournalFull = errors.New("the journal is full; raise max_size in the memory block")

// Journal has the changes that a zone's shared store has yet to take, in order for each
// key, and writes them once it can. It outlives a config, and is safe for concurrent use.
type Journal struct {
	changes keymap.Map[changeList]
	clock   func() int64

	size, written, dropped atomic.Int64

	mu      sync.Mutex
	remotes []*Remote     // the earliest writes, since a later config may yet be rejected
	writing chan struct{} // nil unless its goroutine runs; closed when that ends
}

// JournalStats count changes: those that wait now, and those written or dropped so far.
type JournalStats struct{ Size, Written, Dropped int64 }

// Stats returns the journal's counts.
func (j *Journal) Stats() JournalStats {
	return JournalStats{j.size.Load(), j.written.Load(), j.dropped.Load()}
}

type changeList struct {
	list  []*change
	bytes int64
}

// keyChanges is one key's changes, under their lock.
type keyChanges struct {
	changeList
	journal *Journal
	shard   *keymap.Shard[changeList]
	key     store.Key
}

func (j *Journal) lock(key store.Key) *keyChanges {
	shard := j.changes.Lock(key)
	return &keyChanges{shard.Get(key), j, shard, key}
}

func (k *keyChanges) unlock() { k.shard.Unlock() }

func (k *keyChanges) set(to changeList) {
	k.journal.size.Add(int64(len(to.list) - len(k.list)))
	if k.changeList = to; len(to.list) == 0 {
		k.shard.Delete(k.key)
	} else {
		k.shard.Put(k.key, to, to.bytes)
	}
}

func (k *keyChanges) remove(drop func(*change) bool) {
	kept := changeList{list: slices.DeleteFunc(k.list, drop)}
	for _, c := range kept.list {
		kept.bytes += c.bytes()
	}
	k.set(kept)
}

// add reports false if there is no room under maxBytes.
func (k *keyChanges) add(c *change, maxBytes int64) bool {
	// A key may alternate between plans, so usage can merge past other usage. A possible ban
	// is always written last, so it does not stop the search either.
	for i := len(k.list) - 1; i >= max(0, len(k.list)-mergeLookback); i-- {
		if k.list[i].absorb(c) {
			return true
		}
		if !c.MayBan && !k.list[i].MayBan && (!k.list[i].isUsage() || !c.isUsage()) {
			break
		}
	}
	room := maxBytes / usageShare
	if !c.isUsage() {
		room += maxBytes / correctionShare
	}
	if k.journal.changes.Budget.Used() >= room {
		return false
	}
	k.set(changeList{append(k.list, c), k.bytes + c.bytes()})
	return true
}

// hasLocal reports whether the fallback's usage of the key is still to be written.
func (k *keyChanges) hasLocal() bool {
	return slices.ContainsFunc(k.list, func(c *change) bool { return c.Local })
}

// unwrittenUsage returns what the key has used that its store does not know of.
func (k *keyChanges) unwrittenUsage() (sum int64) {
	for _, c := range k.list {
		if c.Kind == store.Settle && c.Amount > 0 {
			sum += c.Amount
		}
	}
	return sum
}

// owesRefund reports whether some of the key's stored usage may yet be given back.
func (j *Journal) owesRefund(key store.Key) bool {
	if j.size.Load() == 0 {
		return false
	}
	k := j.lock(key)
	defer k.unlock()
	return slices.ContainsFunc(k.list, (*change).lowers)
}

// forgetCharges drops the unwritten charges of a key that has been reset.
func (j *Journal) forgetCharges(key store.Key) {
	if j.size.Load() > 0 {
		k := j.lock(key)
		defer k.unlock()
		k.remove(func(c *change) bool { return c.Amount > 0 && c.InFlightID == 0 })
	}
}

// sweep frees the keys whose changes no longer matter.
func (j *Journal) sweep() {
	now := j.clock()
	j.changes.Sweep(func(l changeList) bool {
		if slices.ContainsFunc(l.list, func(c *change) bool { return c.matters(now) }) {
			return false
		}
		j.size.Add(-int64(len(l.list)))
		return true
	})
}

// keep adds a change to the journal.
func (r *Remote) keep(key store.Key, c *change) {
	c.Time = r.clock()
	r.keepDated(key, c)
}

func (r *Remote) keepDated(key store.Key, c *change) {
	k := r.Journal.lock(key)
	added := k.add(c, r.Fallback.MaxBytes)
	k.unlock()
	if !added {
		r.drop(ErrJournalFull)
		return
	}
	r.Fallback.MakeRoom()
	r.Journal.wake()
}

func (r *Remote) drop(cause error) {
	r.Journal.dropped.Add(1)
	if r.Dropped != nil {
		r.Dropped(cause)
	}
}
