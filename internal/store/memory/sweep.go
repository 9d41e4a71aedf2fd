package memory

import "runtime"

// sweepStep buckets are swept under one hold of a lock.
const sweepStep = 512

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
	now := t.now(s)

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
	t.shrink(s)
	return false
}
