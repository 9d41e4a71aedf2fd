// Package batch makes a store of a backend. Operations that arrive while a
// call is in flight travel together in the next one, and there is no timer: a
// lone operation leaves at once.
package batch

import (
	"fmt"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Store is a queue whose callers wait for their results.
type Store struct {
	*Queue
	expired error
}

// New returns a store that holds no caller for longer than timeout.
func New(open func() store.Backend, timeout time.Duration) *Store {
	return &Store{
		Queue:   NewQueue(open, timeout),
		expired: fmt.Errorf("no answer within the timeout of %s", timeout),
	}
}

type waiter struct {
	call  store.Call
	timer *time.Timer
}

var waiters = sync.Pool{New: func() any {
	return &waiter{call: store.Call{Done: make(chan error, 1)}, timer: time.NewTimer(time.Hour)}
}}

// Do implements store.Store. It takes no context, so that a client can neither
// dodge a charge nor fail the store by hanging up.
func (s *Store) Do(op *store.Op, result *store.Result) error {
	w := waiters.Get().(*waiter)
	w.call.Op = *op
	w.call.Deadline = time.Now().Add(s.timeout)
	w.timer.Reset(s.timeout)
	s.Add(&w.call)

	select {
	case err := <-w.call.Done:
		w.timer.Stop()
		if err == nil && op.Kind != store.Reset {
			result.Set(&w.call.Result)
		}
		waiters.Put(w)
		return err
	case <-w.timer.C:
		return s.expired // the backend still owns w, so it is not reused
	}
}
