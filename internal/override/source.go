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
	// trust ends. So none of its requests waits for that.
	renewAhead = 100

	// leastPause lies between two checks in the background.
	leastPause = 250

	// pagesACall bounds how long one call holds the store.
	pagesACall = 16
)

type source struct {
	link    *shared.Store
	limits  *store.Limits
	key     store.Key // which only picks a Cluster's server
	changed func(store.Key)

	renewAt, trustedUntil atomic.Int64
	advised               string // the turn guards it
}

// NewShared returns the book of a zone in a shared store, and touches no network. It
// calls changed for at least the keys whose overrides it finds changed.
func NewShared(link *shared.Store, zone shared.Keyspace, clock func() int64, changed func(store.Key)) *Table {
	b, digest := New(clock), sha256.Sum256([]byte(zone.Zone))
	b.source = &source{link: link, limits: &store.Limits{Zone: zone.Zone, Algorithm: zone.Algorithm}, key: store.Key(digest[:]), changed: changed}
	return b
}

// Inherit has a new book apply another's overrides until it has heard from its own store.
func (b *Table) Inherit(earlier *Table) { b.edition.Store(earlier.edition.Load()) }

func (s *source) op(notes *store.MetadataOp) *store.Op {
	return &store.Op{Kind: store.Metadata, Key: s.key, Limits: s.limits, Metadata: notes}
}

func (s *source) tell(pages ...page) {
	for _, p := range pages {
		for key := range p {
			s.changed(key)
		}
	}
}

var justTheIndex = &store.MetadataOp{Names: []string{indexName}}

// Trusted reports whether the copy is recent enough to decide a request. Otherwise the
// caller is to check it. Shortly before that, it begins a check in the background.
func (b *Table) Trusted() bool {
	if b == nil || b.source == nil {
		return true
	}
	switch now := b.clock(); {
	case now < b.source.renewAt.Load():
	case now >= b.source.trustedUntil.Load():
		return false
	default:
		if _, own := b.takeTurn(); own {
			go func() { _ = b.check(now, b.askForIndex) }()
		}
	}
	return true
}

// Check brings a copy that is not Trusted up to date. If the store fails, the copy stands.
func (b *Table) Check() {
	if turn, own := b.takeTurn(); own {
		_ = b.check(b.clock(), b.askForIndex)
	} else {
		<-turn
	}
}

// CheckBeside is Check in the round trip of the caller's next call, which is on the
// given key. It returns a channel that is closed when the check has ended.
func (b *Table) CheckBeside(key store.Key) <-chan struct{} {
	turn, own := b.takeTurn()
	if own {
		asked, end := b.clock(), b.source.link.Beside(key, b.source.op(justTheIndex))
		go func() { _ = b.check(asked, end) }()
	}
	return turn
}

// Refresh brings the copy up to date, however recent it is.
func (b *Table) Refresh() error {
	if b.source == nil {
		return nil
	}
	b.awaitOwnTurn()
	return b.check(b.clock(), b.askForIndex)
}

func (b *Table) askForIndex(result *store.Result) error {
	return b.source.link.Do(b.source.op(justTheIndex), result)
}

// check needs the turn, and ends it.
func (b *Table) check(asked int64, askForIndex func(*store.Result) error) error {
	defer b.endTurn()
	var result store.Result
	err := askForIndex(&result)
	took := b.clock() - asked
	if err == nil {
		err = b.catchUp(result.Texts[0])
	}
	s, now := b.source, b.clock()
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
		s.link.Advise(fmt.Sprintf("the zone %s does not hear of operators' bans and grants: %v", s.limits.Zone, err))
	}
}

// catchUp makes every page at least as new as the given index.
func (b *Table) catchUp(indexText string) error {
	index, err := b.source.parse(indexName, indexText)
	if err != nil {
		return err
	}
	for pages := range slices.Chunk(b.edition.Load().stale(index), pagesACall) {
		if _, err := b.fetch(pages...); err != nil {
			return err
		}
	}
	return nil
}

// fetch reads pages together with the index, which has their tokens, and the store's clock.
func (b *Table) fetch(pages ...int) (indexText string, err error) {
	s, notes := b.source, &store.MetadataOp{Names: []string{indexName}, Timed: true}
	for _, p := range pages {
		notes.Names = append(notes.Names, pageName(p))
	}
	var result store.Result
	if err := s.link.Do(s.op(notes), &result); err != nil {
		return "", err
	}
	e := *b.edition.Load()
	e.skew = result.Clock - b.clock()
	index, err := s.parse(indexName, result.Texts[0])
	for i, p := range pages {
		var d document
		if err == nil && index.Tokens[p] != "" {
			d, err = s.parse(pageName(p), result.Texts[1+i])
		}
		e.setPage(p, d.Keys, index.Tokens[p])
	}
	if err != nil {
		return "", err
	}
	b.publish(&e)
	return result.Texts[0], nil
}

func (s *source) parse(name, text string) (document, error) {
	d, err := parse(text)
	if err != nil {
		err = fmt.Errorf("the stored key with %s in its name cannot be read, as %w", store.MetadataZone(s.limits.Zone, name), err)
	}
	return d, err
}
