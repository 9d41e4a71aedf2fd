package batch

import (
	"errors"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func TestABacklogSendsCorrectionsFirstAndShedsWhatWouldTimeOut(t *testing.T) {
	q := NewQueue(nil, time.Second)
	q.running = true // the test plays the worker
	start := time.Now()
	add := func(kind store.Kind, after time.Duration) *store.Call {
		c := &store.Call{Op: store.Op{Kind: kind}, Deadline: start.Add(after + time.Second), Done: make(chan error, 1)}
		q.Add(c)
		return c
	}
	for range maxBatch - 1 {
		add(store.Take, 0)
	}
	stale, recent, refund := add(store.Take, 0), add(store.Take, 400*time.Millisecond), add(store.Settle, 0)

	// Waiting out one slow call is no backlog, however long it took.
	if first := q.next(start.Add(600 * time.Millisecond)); len(first) != maxBatch || first[0] != refund || len(stale.Done) > 0 {
		t.Fatalf("the first batch has %d calls, and starts with %+v", len(first), first[0].Op)
	}
	if second := q.next(start.Add(700 * time.Millisecond)); len(second) != 1 || second[0] != recent || len(stale.Done) == 0 || !errors.Is(<-stale.Done, store.ErrBusy) {
		t.Errorf("the second batch has %d calls", len(second))
	}
}
