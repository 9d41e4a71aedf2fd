package override

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// This file is how a Table keeps up with a shared store. Its times are milliseconds on the node's clock.

const (
	// trustedFor bounds how long a node can miss a change that was made on another.
	trustedFor = 1000

	// A node that is deciding checks again this long, and two round trips, before its
	// trust ends. So none of its requests waits for a check.
	renewAhead = 100

	// leastPause is the shortest time between two checks in the background.
	leastPause = 250

	// A node that is not deciding checks this often, but only while it has overrides that it might have to put back.
	idlePause = 3 * time.Second

	// A check that meets another node's write tries so many times.
	checkTries = 3
)

type source struct {
	remote *shared.Store
	limits *store.Limits
	key    store.Key // which only picks a Cluster's server

	changed func(store.Key)
	hooks   atomic.Pointer[Hooks] // nil unless it is started

	origin                atomic.Pointer[origin]
	renewAt, trustedUntil atomic.Int64
	watching              atomic.Bool

	advised, lostMarker string // used only during an update
}

// Hooks are called with what a table finds in its store.
type Hooks struct {
	// Changed is called when the copy has changed. It must not block.
	Changed func()

	// Lost is called when the store has lost its data, which it still had at the given time on the node's clock.
	Lost func(confirmed int64)
}

// NewShared returns the table of a zone in a shared store, and touches no network. It
// calls changed for at least the keys whose overrides it finds changed.
func NewShared(remote *shared.Store, zone shared.Keyspace, clock func() int64, changed func(store.Key)) *Table {
	t, digest, home := New(clock), sha256.Sum256([]byte(zone.Zone)), sha256.Sum256([]byte(remote.Location))
	t.source = &source{remote: remote, limits: &store.Limits{Zone: zone.Zone, Algorithm: zone.Algorithm}, key: store.Key(digest[:]), changed: changed}
	t.source.origin.Store(&origin{Store: store.Key(home[:]).String()})
	return t
}

// Inherit has a new table apply another's overrides until it has heard from its own store.
func (t *Table) Inherit(earlier *Table) {
	var from origin
	if earlier.source != nil {
		from = *earlier.source.origin.Load()
	}
	t.adopt(earlier.snapshot.Load(), from)
	t.changes.Add(earlier.changes.Load())
}

// Start sets the hooks and begins the idle checks, once a config is serving. It does nothing
// for a zone in memory.
func (t *Table) Start(hooks Hooks) {
	if t.source != nil {
		t.source.hooks.Store(&hooks)
		t.watch()
	}
}

// Close removes the hooks and ends the idle checks.
func (t *Table) Close() { t.source.hooks.Store(nil) }

// watch keeps a copy confirmed, for as long as it has anything in force.
func (t *Table) watch() {
	s := t.source
	if s.hooks.Load() == nil || t.isEmpty() || s.watching.Swap(true) {
		return
	}
	time.AfterFunc(idlePause, func() {
		if s.hooks.Load() != nil && !t.Trusted() {
			t.Check()
		}
		s.watching.Store(false)
		t.watch()
	})
}

func (s *source) op(metadata *store.MetadataOp) *store.Op {
	return &store.Op{Kind: store.Metadata, Key: s.key, Limits: s.limits, Metadata: metadata}
}

func (s *source) notify(pages ...page) {
	for _, p := range pages {
		for key := range p {
			s.changed(key)
		}
	}
	if hooks := s.hooks.Load(); hooks != nil {
		hooks.Changed()
	}
}

var justTheIndex = &store.MetadataOp{Names: []string{indexName}}

// Trusted reports whether the copy is recent enough to decide a request. Otherwise the
// caller is to check it. Shortly before trust ends, it begins a check in the background.
func (t *Table) Trusted() bool {
	if t == nil || t.source == nil {
		return true
	}
	switch now := t.clock(); {
	case now < t.source.renewAt.Load():
	case now >= t.source.trustedUntil.Load():
		return false
	default:
		if _, own := t.tryBeginUpdate(); own {
			go func() { _ = t.check(now, t.askForIndex) }()
		}
	}
	return true
}

// Check brings a copy that is not Trusted up to date. If the store fails, the copy stands.
func (t *Table) Check() {
	if done, own := t.tryBeginUpdate(); own {
		_ = t.check(t.clock(), t.askForIndex)
	} else {
		<-done
	}
}

// CheckSoon is Check in the background, for a request that is not to wait for the store.
func (t *Table) CheckSoon() {
	if t.Trusted() {
		return
	}
	if _, own := t.tryBeginUpdate(); own {
		go func() { _ = t.check(t.clock(), t.askForIndex) }()
	}
}

// CheckBeside is Check in the round trip of the caller's next call, which is on the
// given key. It returns a channel that is closed when the check has ended.
func (t *Table) CheckBeside(key store.Key) <-chan struct{} {
	done, own := t.tryBeginUpdate()
	if own {
		asked, end := t.clock(), t.source.remote.Beside(key, t.source.op(justTheIndex))
		go func() { _ = t.check(asked, end) }()
	}
	return done
}

// Refresh brings the copy up to date, however recent it is.
func (t *Table) Refresh() error {
	if t.source == nil {
		return nil
	}
	t.beginUpdate()
	return t.check(t.clock(), t.askForIndex)
}

func (t *Table) askForIndex(result *store.Result) error {
	return t.source.remote.Do(t.source.op(justTheIndex), result)
}

// check reads the index and catches up with it. The caller has begun an update, which check ends.
func (t *Table) check(asked int64, askForIndex func(*store.Result) error) error {
	defer t.endUpdate()
	var result store.Result
	err := askForIndex(&result)
	took := t.clock() - asked
	if err == nil {
		err = t.catchUp(result.Texts[0], asked)
	}
	s, now := t.source, t.clock()
	if err != nil {
		// Requests would otherwise each wait for a store that fails, on top of their own decisions.
		s.renewAt.Store(now + leastPause)
		s.trustedUntil.Store(now + trustedFor)
		s.adviseOf(err)
		if from := *s.origin.Load(); from.FailingSince == 0 {
			from.FailingSince = asked
			t.setOrigin(from)
		}
		return err
	}
	s.renewAt.Store(asked + max(leastPause, trustedFor-renewAhead-2*took))
	s.trustedUntil.Store(asked + trustedFor)
	return nil
}

// adviseOf warns once of a failure that no probe would find.
func (s *source) adviseOf(err error) {
	_, unreadable := errors.AsType[Unreadable](err)
	_, denied := errors.AsType[shared.Denied](err)
	if (unreadable || denied) && err.Error() != s.advised {
		s.advised = err.Error()
		s.remote.Advise(fmt.Sprintf("the zone %s does not hear of operators' bans and grants: %v", s.limits.Zone, err))
	}
}

// catchUp makes every page at least as new as an index that was asked for at the given time.
func (t *Table) catchUp(indexText string, asked int64) error {
	index, err := t.source.parse(indexName, indexText)
	if err != nil {
		return err
	}
	snap, from := t.snapshot.Load(), t.source.origin.Load()
	stale, found := snap.stale(index), index.Marker
	if len(stale) == 0 && (from.Marker.ID == "" || found.continues(from.Marker)) && !found.isDue(asked+snap.skew) {
		t.setOrigin(origin{Store: from.Store, Marker: found, Confirmed: asked})
		return nil
	}
	for range checkTries {
		if _, err = t.sync(stale); !errors.Is(err, errContended) {
			break
		}
	}
	return err
}

// sync brings the copy up to date, or the store if that has lost its data. It renews the marker if need be.
func (t *Table) sync(pages []int) (*stored, error) {
	s, asked, copied := t.source, t.clock(), t.snapshot.Load()
	st, err := s.read(copied, t.clock, pages)
	if err != nil {
		return nil, err
	}
	read := *st
	switch from := *s.origin.Load(); {
	case st.hasLost(from):
		if hooks := s.hooks.Load(); hooks != nil && s.lostMarker != from.Marker.ID {
			s.lostMarker = from.Marker.ID
			hooks.Lost(from.Confirmed)
		}
		if restored := st.restore(copied, from); st.marker != read.marker {
			err = s.write(st, restored...)
		}
	case st.indexed != st.marker || st.marker.isDue(st.now):
		if s.write(st) != nil {
			st = &read // the overrides can do without, and the next check tries again
		}
	}
	if err != nil {
		return nil, err
	}
	t.accept(st, asked)
	return st, nil
}

// accept makes what is stored the node's copy.
func (t *Table) accept(st *stored, confirmed int64) {
	t.publish(new(st.snapshot))
	t.setOrigin(origin{Store: t.source.origin.Load().Store, Marker: st.marker, Confirmed: confirmed})
	t.watch()
}

func (t *Table) setOrigin(from origin) {
	if t.source.origin.Store(&from); !t.isEmpty() {
		t.changes.Add(1) // the saved file records how recent the copy is
	}
}
