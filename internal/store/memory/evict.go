package memory

import (
	"cmp"
	"math"
	"math/rand/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// From minSample to maxSample records compete for each eviction.
	minSample, maxSample = 12, 128

	// shardSample is about how many records one shard adds to a sample. It is small, since a
	// shard may have run out of low-ranked keys.
	shardSample = 4

	// maxVisits to shards bound the work of one request. When a reload lowers the
	// ceiling, the requests that follow share the work of getting under it.
	maxVisits = 2048
)

// rank is how much a key matters.
type rank struct {
	recent  bool  // in the quarter of the keys that were seen last
	usage   int64 // a ban ranks above any usage
	seen    uint64
	changed int64 // orders the keys that have no stamp
}

func (t *Table) rank(r *record, now int64) rank {
	usage := int64(math.MaxInt64)
	if r.ledger.BannedUntil() <= now {
		usage = r.ledger.LargestUsage(now)
	}
	return rank{t.recency.isAmongLast(r, t.keys.Load()/4), usage, r.seen, r.ledger.Changed()}
}

func (a rank) below(b rank) bool {
	if a.recent != b.recent {
		return b.recent
	}
	return cmp.Or(cmp.Compare(a.usage, b.usage), cmp.Compare(a.seen, b.seen), cmp.Compare(a.changed, b.changed)) < 0
}

// sample is the search for one key to evict.
type sample struct {
	keep  store.Key
	spare bool // whether limited keys are left out

	shards, records int // how many it has looked at
	found           bool
	victim          store.Key
	rank            rank
}

func (s *sample) mayEvict(r *record, now int64) bool {
	return r.key != s.keep && (!s.spare || r.sparedUntil <= now)
}

// suffices reports whether to stop looking. A victim with more usage than the last
// victim is likely an unlucky sample, and would cost a customer its count.
func (s *sample) suffices(lastUsage int64) bool {
	return s.shards == shardCount || s.records >= maxSample ||
		s.records >= minSample && s.found && !s.rank.recent && s.rank.usage <= lastUsage
}

// MakeRoom forgets keys if other bytes in the Budget have taken it over the ceiling.
func (s *Store) MakeRoom() { s.makeRoomFor(store.Key{}) }

// makeRoomFor forgets keys other than keep until the table fits its ceiling.
func (s *Store) makeRoomFor(keep store.Key) {
	t, evicted := s.Table, false
	t.recency.run(t.Budget.Used() > s.MaxBytes/2)
	for visits := 0; visits < maxVisits && t.Budget.Used() > s.MaxBytes && t.keys.Load() > 0; {
		// Were limited keys spared without end, a flood of them would leave
		// newcomers no room to ever reach their limit.
		search := sample{keep: keep, spare: t.sparedBytes.Load() < s.MaxBytes/2}
		evicted = t.evictOne(&search) || evicted
		visits += search.shards
	}
	if evicted && s.Evicted != nil {
		s.Evicted()
	}
}

// evictOne removes an idle key if it meets one, or else the lowest of a sample. It holds one
// lock at a time, and reports whether it removed a live key.
func (t *Table) evictOne(search *sample) (evicted bool) {
	// An odd stride meets every shard. Were it always the same, ever longer runs of shards would be picked clean.
	first, stride, lastUsage := rand.IntN(shardCount), rand.IntN(shardCount)|1, t.lastVictimUsage.Load()
	for !search.suffices(lastUsage) {
		if freed := t.sampleShard(&t.shards[(first+stride*search.shards)%shardCount], search); freed {
			return false
		}
	}
	return search.found && t.removeVictim(search)
}

func (t *Table) sampleShard(s *shard, search *sample) (freed bool) {
	search.shards++
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.records == 0 {
		return false
	}
	now := t.now(s)

	start, enough := rand.IntN(len(s.buckets)), search.records+shardSample
	for i := 0; i < len(s.buckets) && search.records < enough; i++ {
		for link := &s.buckets[(start+i)&(len(s.buckets)-1)]; *link != nil; link = &(*link).next {
			r := *link
			if t.isIdle(r, now) {
				t.remove(s, link)
				t.shrink(s)
				return true
			}
			search.records++
			if !search.mayEvict(r, now) {
				continue
			}
			if rank := t.rank(r, now); !search.found || rank.below(search.rank) {
				search.found, search.victim, search.rank = true, r.key, rank
			}
		}
	}
	return false
}

// removeVictim leaves a key that has come to matter more while its shard was unlocked.
func (t *Table) removeVictim(search *sample) (evicted bool) {
	hash := t.hash(search.victim)
	s := &t.shards[hash%shardCount]
	s.mu.Lock()
	defer s.mu.Unlock()
	link, now := s.find(hash, search.victim), t.now(s)
	if link == nil || !search.mayEvict(*link, now) || search.rank.below(t.rank(*link, now)) {
		return false
	}
	t.remove(s, link)
	t.shrink(s)
	t.evictions.Add(1)
	t.lastVictimUsage.Store(search.rank.usage)
	return true
}
