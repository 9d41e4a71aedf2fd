package override

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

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

	// leastPause lies between two checks in the background.
	leastPause = 250

	// pagesACall bounds how long one call holds the store.
	pagesACall = 16
)

type source struct {
	remote  *shared.Store
	limits  *store.Limits
	key     store.Key // which only picks a Cluster's server
	changed func(store.Key)

	renewAt, trustedUntil atomic.Int64
	advised               string // used only during an update
}

// NewShared returns the table of a zone in a shared store, and touches no network. It
// calls changed for at least the keys whose overrides it finds changed.
func NewShared(remote *shared.Store, zone shared.Keyspace, clock func() int64, changed func(store.Key)) *Table {
	t, digest := New(clock), sha256.Sum256([]byte(zone.Zone))
	t.source = &source{remote: remote, limits: &store.Limits{Zone: zone.Zone, Algorithm: zone.Algorithm}, key: store.Key(digest[:]), changed: changed}
	return t
}

// Inherit has a new table apply another's overrides until it has heard from its own store.
func (t *Table) Inherit(earlier *Table) { t.snapshot.Store(earlier.snapshot.Load()) }

func (s *source) op(metadata *store.MetadataOp) *store.Op {
	return &store.Op{Kind: store.Metadata, Key: s.key, Limits: s.limits, Metadata: metadata}
}

func (s *source) notify(pages ...page) {
	for _, p := range pages {
		for key := range p {
			s.changed(key)
		}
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

// check is called during an update, and ends it.
func (t *Table) check(asked int64, askForIndex func(*store.Result) error) error {
	defer t.endUpdate()
	var result store.Result
	err := askForIndex(&result)
	took := t.clock() - asked
	if err == nil {
		err = t.catchUp(result.Texts[0])
	}
	s, now := t.source, t.clock()
	if err != nil {
		// Requests would otherwise each wait for a store that fails, on top of their own decisions.
		s.renewAt.Store(now + leastPause)
		s.trustedUntil.Store(now + trustedFor)
		s.adviseOf(err)
		return err
	}
	s.renewAt.Store(asked + max(leastPause, trustedFor-renewAhead-2*took))
	s.trustedUntil.Store(asked + trustedFor)
	return nil
}

// adviseOf tells once of a failure that no probe would find.
func (s *source) adviseOf(err error) {
	_, unreadable := errors.AsType[Unreadable](err)
	_, denied := errors.AsType[shared.Denied](err)
	if (unreadable || denied) && err.Error() != s.advised {
		s.advised = err.Error()
		s.remote.Advise(fmt.Sprintf("the zone %s does not hear of operators' bans and grants: %v", s.limits.Zone, err))
	}
}

// catchUp makes every page at least as new as the given index.
func (t *Table) catchUp(indexText string) error {
	index, err := t.source.parse(indexName, indexText)
	if err != nil {
		return err
	}
	for pages := range slices.Chunk(t.snapshot.Load().stale(index), pagesACall) {
		if _, err := t.fetch(pages...); err != nil {
			return err
		}
	}
	return nil
}

// fetch reads pages together with the index, which has their tokens, and the store's clock.
func (t *Table) fetch(pages ...int) (indexText string, err error) {
	s, read := t.source, &store.MetadataOp{Names: []string{indexName}, Timed: true}
	for _, p := range pages {
		read.Names = append(read.Names, pageName(p))
	}
	var result store.Result
	if err := s.remote.Do(s.op(read), &result); err != nil {
		return "", err
	}
	snap := *t.snapshot.Load()
	snap.skew = result.Clock - t.clock()
	index, err := s.parse(indexName, result.Texts[0])
	for i, p := range pages {
		var d document
		if err == nil && index.Tokens[p] != "" {
			d, err = s.parse(pageName(p), result.Texts[1+i])
		}
		snap.setPage(p, d.Keys, index.Tokens[p])
	}
	if err != nil {
		return "", err
	}
	t.publish(&snap)
	return result.Texts[0], nil
}

func (s *source) parse(name, text string) (document, error) {
	d, err := parse(text)
	if err != nil {
		err = fmt.Errorf("the stored key with %s in its name cannot be read, as %w", store.MetadataZone(s.limits.Zone, name), err)
	}
	return d, err
}
