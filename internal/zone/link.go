package zone

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// failedProbes in a row, after a failed call, take a store down.
	failedProbes = 2

	// quickProbe is the pause before a store is down, and slowProbe after.
	quickProbe = 50 * time.Millisecond
	slowProbe  = 250 * time.Millisecond
)

// errDown means that the shared store is known to be failing, and was not asked.
var errDown = errors.New("the store is down")

// probeLimits has a name that no zone can have.
var probeLimits = &store.Limits{
	Zone: ".probe", Algorithm: algorithms.Counter, MaxEntries: 1,
	Windows: []algorithms.Window{{Limit: 1, Size: algorithms.MinSize}},
}

// Watcher hears how a link's store is doing.
type Watcher interface {
	Down(cause error)
	Up(after time.Duration)

	// Hiccup reports a call that failed although the store works.
	Hiccup(cause error)

	// Advice reports a setting of the store that endangers the counts.
	Advice(message string)
}

// Link is a shared store behind a circuit breaker.
//
// Only probes open and close the breaker; a failed call merely starts them. So
// nothing that is wrong with one key or one client can take the store down, and
// no request is ever used to find out whether it is back.
type Link struct {
	store    ClosableStore
	down     atomic.Bool
	suspects chan suspect
	closed   chan struct{}

	mu       sync.Mutex
	watchers []Watcher
}

// ClosableStore is a store that holds connections.
type ClosableStore interface {
	store.Store
	Close()
}

type suspect struct {
	key   store.Key
	cause error
}

// NewLink returns a link to the store that open makes, which may pass its
// advice to warn. Neither touches the network until the link is used.
func NewLink(open func(warn func(message string)) ClosableStore) *Link {
	l := &Link{suspects: make(chan suspect, 1), closed: make(chan struct{})}
	l.store = open(func(message string) { l.tell(func(w Watcher) { w.Advice(message) }) })
	go l.watch()
	return l
}

// Up reports whether calls are being sent to the store.
func (l *Link) Up() bool { return !l.down.Load() }

// Check probes the store in the background.
func (l *Link) Check() { l.suspect(suspect{}) }

// Close frees the store's connections. Requests that are still running may go
// on using the link, though without the breaker's protection.
func (l *Link) Close() {
	close(l.closed)
	l.store.Close()
}

// Subscribe adds a watcher. Only the earliest hears the news: during a reload,
// that is the running config's, and the new config may yet be rejected.
func (l *Link) Subscribe(w Watcher) (cancel func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watchers = append(l.watchers, w)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.watchers = slices.DeleteFunc(l.watchers, func(other Watcher) bool { return other == w })
	}
}

func (l *Link) tell(news func(Watcher)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.watchers) > 0 {
		news(l.watchers[0])
	}
}

func (l *Link) do(op *store.Op, result *store.Result) error {
	err := l.store.Do(op, result)
	if err != nil && !errors.Is(err, store.ErrBusy) {
		l.suspect(suspect{op.Key, err})
	}
	return err
}

func (l *Link) suspect(s suspect) {
	select {
	case l.suspects <- s:
	default: // one is enough
	}
}

func (l *Link) watch() {
	for {
		select {
		case <-l.closed:
			return
		case s := <-l.suspects:
			l.investigate(s)
			l.pause(quickProbe) // or a flood on one bad key would be a flood of probes
		}
	}
}

// investigate probes until the store works.
func (l *Link) investigate(s suspect) {
	began := time.Now()
	for failures := 0; ; {
		err := l.probe(s.key)
		if err == nil {
			break
		}
		if !errors.Is(err, store.ErrBusy) {
			failures++
		}
		if failures == failedProbes && !l.down.Swap(true) {
			l.tell(func(w Watcher) { w.Down(err) })
		}
		pause := quickProbe
		if !l.Up() {
			pause = slowProbe
		}
		if !l.pause(pause) {
			return
		}
	}

	if l.Up() {
		if s.cause != nil {
			l.tell(func(w Watcher) { w.Hiccup(s.cause) })
		}
		return
	}
	select {
	case <-l.suspects: // it dates from the outage
	default:
	}
	l.down.Store(false)
	l.tell(func(w Watcher) { w.Up(time.Since(began)) })
}

// probe writes, because a store that is full or read-only still answers reads.
// It uses the failed key's digest, to reach the same node of a cluster.
func (l *Link) probe(key store.Key) error {
	var result store.Result
	err := l.store.Do(&store.Op{Kind: store.Settle, Key: key, Limits: probeLimits, Cost: 1, Amount: 1}, &result)
	if err == nil {
		_ = l.store.Do(&store.Op{Kind: store.Reset, Key: key, Limits: probeLimits}, &result) // else it expires
	}
	return err
}

// pause returns false, early, if the link is closed.
func (l *Link) pause(d time.Duration) bool {
	select {
	case <-l.closed:
		return false
	case <-time.After(d):
		return true
	}
}
