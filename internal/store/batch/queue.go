package batch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// maxBatch keeps one call from holding the server for more than a few milliseconds.
	maxBatch = 256

	// MaxQueue decisions may wait, and as many other operations.
	MaxQueue = 8192
)

// Queue runs calls in batches, one batch at a time.
//
// It opens its backend on first use. It also works after Close, by opening the
// backend for as long as there is work: Caddy unloads a config while that
// config's requests are still running.
type Queue struct {
	open    func() store.Backend
	timeout time.Duration

	mu      sync.Mutex
	arrived sync.Cond
	workers sync.WaitGroup
	running bool
	closed  bool

	decisions  []*store.Call
	passedOver int // how many decisions did not fit into the last batch

	// Corrections go first: no other store can make them, and a probe among
	// them must tell of the server and not of the queue.
	corrections []*store.Call
}

// NewQueue returns a queue that gives each batch the timeout to run on the
// backend that open makes.
func NewQueue(open func() store.Backend, timeout time.Duration) *Queue {
	q := &Queue{open: open, timeout: timeout}
	q.arrived.L = &q.mu
	return q
}

// Add queues a call, or finishes it with store.ErrBusy.
func (q *Queue) Add(c *store.Call) {
	line := &q.corrections
	if c.Op.Kind == store.Take || c.Op.Kind == store.Attempt {
		line = &q.decisions
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(*line) >= MaxQueue {
		c.Finish(store.ErrBusy)
		return
	}
	*line = append(*line, c)
	if !q.running {
		q.running = true
		q.workers.Go(q.run)
	}
	q.arrived.Signal()
}

// Close frees the backend once the queue is empty. It does not wait for that.
func (q *Queue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.arrived.Signal()
}

// Wait returns when a closed queue has finished its calls and freed its backend.
func (q *Queue) Wait() { q.workers.Wait() }

func (q *Queue) run() {
	backend := q.open()
	defer backend.Close()
	for q.await() {
		now := time.Now()
		calls := slices.DeleteFunc(q.next(now), func(c *store.Call) bool {
			overdue := !c.Deadline.After(now)
			if overdue {
				c.Finish(context.DeadlineExceeded) // nobody waits for it, so it must not be charged
			}
			return overdue
		})
		if len(calls) > 0 {
			ctx, cancel := context.WithDeadline(context.Background(), now.Add(q.timeout))
			backend.Run(ctx, calls)
			cancel()
		}
	}
}

// await waits for work. It returns false when the queue is closed and empty.
func (q *Queue) await() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.decisions)+len(q.corrections) == 0 {
		if q.closed {
			q.running = false
			return false
		}
		q.arrived.Wait()
	}
	return true
}

func (q *Queue) next(now time.Time) []*store.Call {
	q.mu.Lock()
	defer q.mu.Unlock()

	// A backlog that has eaten half of a decision's time is a full queue too.
	// Sent late, decisions would time out and look like a broken store.
	for ; q.passedOver > 0 && q.decisions[0].Deadline.Sub(now) < q.timeout/2; q.passedOver-- {
		q.decisions[0].Finish(store.ErrBusy)
		q.decisions = q.decisions[1:]
	}

	first := min(len(q.corrections), maxBatch)
	rest := min(len(q.decisions), maxBatch-first)
	calls := slices.Concat(q.corrections[:first], q.decisions[:rest])
	q.corrections = slices.Delete(q.corrections, 0, first)
	q.decisions = slices.Delete(q.decisions, 0, rest)
	q.passedOver = len(q.decisions)
	return calls
}
