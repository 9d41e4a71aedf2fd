package shared

import (
	"slices"
	"sync"
	"time"
)

// Watcher is told how a store is doing. A shard is a Cluster master's address, or
// empty for a store with one server.
type Watcher interface {
	// Down reports that a shard cannot decide the named zones, or any zone if none are named.
	Down(shard string, zones []string, cause error)

	// Up reports that a shard decides every zone again.
	Up(shard string, after time.Duration)

	// LostData reports that the store no longer has what it had.
	LostData()

	// CallFailed reports a call that failed although the store works.
	CallFailed(cause error)

	// Overloaded reports a zone that asked more than the store could answer in time.
	Overloaded(zone string)

	// Advice reports a setting of the store that endangers the counts.
	Advice(message string)
}

// subscribers are a store's watchers. Only the earliest is notified: during a
// reload it belongs to the running config, and the new config may yet be rejected.
type subscribers struct {
	mu       sync.Mutex
	watchers []Watcher
}

// Subscribe adds a watcher.
func (s *Store) Subscribe(w Watcher) (cancel func()) {
	subs := &s.subscribers
	subs.mu.Lock()
	defer subs.mu.Unlock()
	subs.watchers = append(subs.watchers, w)
	return func() {
		subs.mu.Lock()
		defer subs.mu.Unlock()
		subs.watchers = slices.DeleteFunc(subs.watchers, func(other Watcher) bool { return other == w })
	}
}

func (subs *subscribers) notify(event func(Watcher)) {
	subs.mu.Lock()
	defer subs.mu.Unlock()
	if len(subs.watchers) > 0 {
		event(subs.watchers[0])
	}
}

func (subs *subscribers) advice(message string) { subs.notify(func(w Watcher) { w.Advice(message) }) }

// Advise tells the watchers of something in the store that an operator should fix.
func (s *Store) Advise(message string) { s.subscribers.advice(message) }

// ReportLoss tells the watchers that a zone's data was lost between the times confirmed and now.
// Each zone finds a loss by itself, and only the first report of it is passed on.
func (s *Store) ReportLoss(confirmed, now int64) {
	if last := s.lastLoss.Load(); confirmed >= last && s.lastLoss.CompareAndSwap(last, max(now, confirmed+1)) {
		s.subscribers.notify(Watcher.LostData)
	}
}
