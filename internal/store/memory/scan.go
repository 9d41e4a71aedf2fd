package memory

import (
	"context"
	"runtime"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// cursor is how far a walk over a shard has come.
type cursor struct {
	bucket  int
	shrinks uint32
}

// walkStep calls visit for some of the shard's live records, under its lock. Once visit
// reports enough, it stops at the end of the current bucket.
func (t *Table) walkStep(s *shard, at *cursor, visit func(r *record, now int64) (enough bool)) (more bool) {
	defer runtime.Gosched() // or requests would wait for the scheduler to step in
	s.mu.Lock()
	defer s.mu.Unlock()
	now := t.now(s)
	// Growing moves keys only to later buckets. Shrinking can move one behind the cursor.
	if at.shrinks != s.shrinks {
		*at = cursor{shrinks: s.shrinks}
	}
	enough := false
	for end := min(at.bucket+sweepStep, len(s.buckets)); at.bucket < end && !enough; at.bucket++ {
		for r := s.buckets[at.bucket]; r != nil; r = r.next {
			if !t.isIdle(r, now) {
				enough = visit(r, now)
			}
		}
	}
	return at.bucket < len(s.buckets)
}

// Scan implements store.Scanner.
func (s *Store) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	survey := store.Op{Kind: store.Survey, Limits: limits}
	var found []store.Found
	var result store.Result
	for i := range s.Table.shards {
		var at cursor
		for more := true; more && ctx.Err() == nil; found = found[:0] {
			more = s.Table.walkStep(&s.Table.shards[i], &at, func(r *record, now int64) bool {
				r.ledger.Apply(&survey, now, &result)
				found = append(found, store.FoundIn(r.key, &result))
				return false
			})
			step(found, float64(i+1)/shardCount)
		}
	}
	return ctx.Err()
}
