package memory

import "sync/atomic"

// recency orders a table's keys by when they were last seen.
type recency struct {
	// The counter is shared by all shards, so it runs only while eviction is near.
	running atomic.Bool
	counter atomic.Uint64
}

func (c *recency) run(running bool) {
	if c.running.Load() != running {
		c.running.Store(running)
	}
}

// see stamps a record, unless it is among the last sixteenth already. So busy keys do not age the others.
func (c *recency) see(r *record, keys int64) {
	if !c.isAmongLast(r, keys/16+1) {
		r.seen = c.counter.Add(1)
	}
}

// isAmongLast reports whether a record has one of the last n stamps. No two records share a stamp.
func (c *recency) isAmongLast(r *record, n int64) bool {
	return r.seen != 0 && c.counter.Load()-r.seen < uint64(n)
}
