package memory

import (
	"math/bits"
	"math/rand/v2"
	"runtime"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// sampleSize records compete for each eviction.
	sampleSize = 12

	// maxEvictions bounds the work of one request. When a reload lowers the
	// ceiling, the requests that follow share the work of getting under it.
	maxEvictions = 512

	// sweepStep buckets are swept under one hold of a lock.
	sweepStep = 512
)

// evictDownTo forgets keys other than keep until the table fits maxBytes.
func (t *Table) evictDownTo(maxBytes int64, keep store.Key) {
	for range maxEvictions {
		if t.Budget.Used() <= maxBytes || t.keys.Load() == 0 {
			return
		}
		// Were limited keys spared without end, a flood of them would leave
		// newcomers no room to ever reach their limit.
		spare := t.sparedBytes.Load() < maxBytes/2
		t.evictOne(&t.shards[t.evictHand.Add(1)%shardCount], keep, spare)
	}
}

// evictOne removes the least recently seen of a sample of the shard's records.
func (t *Table) evictOne(s *shard, keep store.Key, spare bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := t.clock()

	var victim **record
	start := rand.IntN(max(1, len(s.buckets)))
	for i, sampled := 0, 0; i < len(s.buckets) && sampled < sampleSize; i++ {
		for link := &s.buckets[(start+i)%len(s.buckets)]; *link != nil; link = &(*link).next {
			r := *link
			if t.isIdle(r, now) {
				t.remove(s, link)
				return
			}
			sampled++
			if r.key != keep && (!spare || r.sparedUntil <= now) && (victim == nil || r.seen < (*victim).seen) {
				victim = link
			}
		}
	}
	if victim != nil {
		t.remove(s, victim)
		t.evictions.Add(1)
	}
}

// Sweep frees the keys whose usage has expired. It holds no lock for long.
func (t *Table) Sweep() {
	for i := range t.shards {
		for from := 0; t.sweep(&t.shards[i], from); from += sweepStep {
			runtime.Gosched() // or requests would wait for the scheduler to step in
		}
	}
}

func (t *Table) sweep(s *shard, from int) (more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := t.clock()

	for i := from; i < min(from+sweepStep, len(s.buckets)); i++ {
		for link := &s.buckets[i]; *link != nil; {
			r := *link
			if t.isIdle(r, now) {
				t.remove(s, link)
				continue
			}
			if r.sparedUntil != 0 && r.sparedUntil <= now {
				t.spare(r, 0)
			}
			link = &r.next
		}
	}
	if from+sweepStep < len(s.buckets) {
		return true
	}
	if records := int(s.records); 4*records < len(s.buckets) {
		t.resize(s, min(2*records, 1<<bits.Len(uint(records))))
	}
	return false
}
