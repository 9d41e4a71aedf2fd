package backend

import (
	"cmp"
	"encoding/binary"
	"math"
	"slices"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

const (
	// The cache takes up to one part in cacheShare of max_size.
	cacheShare = 4

	// evictionSample entries compete for each place that is needed.
	evictionSample = 8
)

// Cache has a shared store's last refusals of each key, and outlives a config. While a
// refusal is fresh it stands in for the store, so a flood from a refused key barely reaches
// it. After that it binds the fallback, which would otherwise forgive the key.
type Cache struct {
	entries keymap.Map[*entry]
	clock   func() int64

	// versions count this node's changes to keys, which share the counters.
	versions [1024]atomic.Uint32
	resets   atomic.Uint32
}

func newCache(budget *keymap.Budget, clock func() int64) *Cache {
	return &Cache{entries: keymap.Map[*entry]{Budget: budget.Part()}, clock: clock}
}

// stamp is how things stood when a question went to the store.
type stamp struct {
	time            int64
	version, resets uint32

	found bool     // whether the key had an entry
	take  *refusal // the entry's refusal of a take, if any
}

func (c *Cache) version(key store.Key) *atomic.Uint32 {
	return &c.versions[int(binary.LittleEndian.Uint16(key[:]))%len(c.versions)]
}

func (c *Cache) stamp(key store.Key) stamp {
	return stamp{time: c.clock(), version: c.version(key).Load(), resets: c.resets.Load()}
}

// edit calls use with the key's entry, if it has one. The entry must not grow.
func (c *Cache) edit(key store.Key, use func(*entry)) {
	shard := c.entries.Lock(key)
	defer shard.Unlock()
	if e := shard.Get(key); e != nil {
		use(e)
	}
}

// update lets change add to the key's entry, unless a key has been reset since the question
// was asked. Then it keeps within the fallback's ceiling.
func (c *Cache) update(key store.Key, asked stamp, within *Local, change func(e *entry, now int64)) {
	shard := c.entries.Lock(key)
	e, now := cmp.Or(shard.Get(key), new(entry)), c.clock()
	if c.resets.Load() == asked.resets {
		change(e, now)
	}
	if e.ends() > now {
		shard.Put(key, e, e.heapBytes())
	}
	shard.Unlock()
	// After a reload has lowered max_size, the refusals that follow share the work.
	for evicted := 0; c.entries.Budget.Used() > within.MaxBytes/cacheShare && evicted < evictionSample; evicted++ {
		c.entries.Delete(c.leastUseful(key, now))
	}
	within.MakeRoom()
}

// leastUseful picks from a sample, and spares the key that is being refused now. A ban
// outranks a wait, and then a later end an earlier.
func (c *Cache) leastUseful(spared store.Key, now int64) (victim store.Key) {
	least := [2]int64{math.MaxInt64}
	c.entries.Sample(evictionSample, func(key store.Key, e *entry) {
		worth := [2]int64{min(max(0, e.banEnds-now), 1), e.ends()}
		if key != spared && slices.Compare(worth[:], least[:]) < 0 {
			victim, least = key, worth
		}
	})
	return victim
}

// admitted forgets the refusals and the ban that were known before the store admitted a take.
func (c *Cache) admitted(take *Call) {
	if !take.asked.found {
		return
	}
	c.edit(take.Op.Key, func(e *entry) {
		if e.take == take.asked.take && c.version(take.Op.Key).Load() == take.asked.version {
			*e = entry{overflow: e.overflow}
		}
	})
}

// invalidate forgets as much as op makes untrue. A reset holds even if it was not done.
func (c *Cache) invalidate(op *store.Op, done bool) {
	c.version(op.Key).Add(1)
	if op.Kind == store.Reset {
		c.resets.Add(1)
		c.entries.Delete(op.Key)
	}
	c.edit(op.Key, func(e *entry) {
		if op.Lowers() && done {
			e.take, e.cheaper = nil, nil
		}
		for _, r := range e.refusals() {
			r.expire()
		}
	})
}

func (c *Cache) sweep() {
	now := c.clock()
	c.entries.Sweep(func(e *entry) bool { return e.ends() <= now })
}
