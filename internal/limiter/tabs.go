package limiter

import (
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

// keepsTabs reports whether this node keeps track of the charges that a later zone may
// give back. Only a ban needs that. A mark in the store would cost each request a
// second call, so only the zones that settle have those.
func (l *Limiter) keepsTabs() bool { return l.Ban > 0 && l.Count != CountAttempts && !l.Settles() }

// tabs has a tab for each key with a request that is being decided, or whose charge is open.
type tabs struct {
	takes queue // those that are with the store

	mu    sync.Mutex
	byKey map[store.Key]*tab
}

type tab struct {
	users    int
	open     ledger.InFlightList
	returned int64 // the sum of all that has been given back
}

// use needs the lock, as leave does.
func (ts *tabs) use(key store.Key) *tab {
	t := ts.byKey[key]
	if t == nil {
		if ts.byKey == nil {
			ts.byKey = map[store.Key]*tab{}
		}
		t = new(tab)
		ts.byKey[key] = t
	}
	t.users++
	return t
}

func (ts *tabs) leave(key store.Key, t *tab) {
	t.users--
	if t.users == 0 {
		delete(ts.byKey, key)
	}
}

// tabWatch follows a key's tab while one take is with the store. The tab cannot be
// read in one step with the store, so what happens meanwhile has to be allowed for.
type tabWatch struct {
	tabs     *tabs
	key      store.Key
	tab      *tab
	returned int64 // before the take
	place    *place
}

func (ts *tabs) watch(key store.Key) *tabWatch {
	w := &tabWatch{tabs: ts, key: key}
	w.place, _ = ts.takes.join(key, 0, nil)
	ts.mu.Lock()
	defer ts.mu.Unlock()
	w.tab = ts.use(key)
	w.returned = w.tab.returned
	return w
}

func (w *tabWatch) end() {
	if w.place != nil {
		w.place.leave(load{})
	}
	w.tabs.mu.Lock()
	defer w.tabs.mu.Unlock()
	w.tabs.leave(w.key, w.tab)
}

// openCharges returns all that a refused take may have seen of open charges.
func (w *tabWatch) openCharges(c *call) (open openCharges) {
	// The store may have run takes before this one that are not on the tab yet. From
	// the back of the line, the front is reached once they have all come back.
	w.place.leave(load{})
	w.place = nil
	last, _ := w.tabs.takes.join(w.key, 0, nil)
	last.awaitFront()
	last.leave(load{})

	w.tabs.mu.Lock()
	defer w.tabs.mu.Unlock()
	for i, onTab := range w.tab.open.Pending(c.op.Limits, &c.result) {
		// What was given back meanwhile may have been there still when the store looked.
		open[i] = onTab + w.tab.returned - w.returned
	}
	return open
}

// tabEntry is one charge on a tab.
type tabEntry struct {
	tabs *tabs
	key  store.Key
	tab  *tab
	mark store.InFlight
}

// add puts an admitted take's charge on the tab.
func (w *tabWatch) add(c *call) *tabEntry {
	mark := store.InFlight{ID: newMarkID(), Amount: c.op.Amount, Generation: c.result.Generation, Time: c.result.Now}
	w.tabs.mu.Lock()
	defer w.tabs.mu.Unlock()
	w.tab.open = ledger.AppendInFlight(w.tab.open, mark, mark.Time+localMarkLife)
	return &tabEntry{tabs: w.tabs, key: w.key, tab: w.tabs.use(w.key), mark: mark}
}

// close takes the charge off the tab, once the store has been left with kept of it.
func (e *tabEntry) close(kept int64) {
	e.tabs.mu.Lock()
	defer e.tabs.mu.Unlock()
	e.tab.open.Remove(e.mark.ID)
	e.tab.returned += max(0, e.mark.Amount-kept)
	e.tabs.leave(e.key, e.tab)
}
