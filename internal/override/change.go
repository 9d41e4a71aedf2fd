package override

import (
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"net/netip"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// A change that keeps losing to other nodes' tries this often, with a random pause between.
	mostTries    = 128
	longestPause = 40 * time.Millisecond

	// spareLife keeps metadata for a node whose idea of the store's clock is behind, in milliseconds.
	spareLife = 60_000

	tokenLength = 12
)

var errContended = errors.New("other nodes keep changing the zone's bans and grants; try again")

// InDoubt is the error of a change that the store may have made.
type InDoubt struct{ error }

// Ban refuses a key for so many milliseconds, in place of any earlier operator's ban.
// The address may be the zero Prefix.
func (t *Table) Ban(key store.Key, address netip.Prefix, lasting int64, reason string) error {
	_, err := t.change(key, address, func(o *InForce) { o.Ban = &Term{o.now + lasting, reason} })
	return err
}

// Grant gives a key rates, or no limit if there are none, in place of any earlier grant.
func (t *Table) Grant(key store.Key, address netip.Prefix, rates Rates, lasting int64, reason string) error {
	_, err := t.change(key, address, func(o *InForce) { o.Grant = &Grant{Term{o.now + lasting, reason}, rates} })
	return err
}

// Lift ends an operator's ban, and reports whether there was one.
func (t *Table) Lift(key store.Key) (bool, error) {
	return t.change(key, netip.Prefix{}, func(o *InForce) { o.Ban = nil })
}

// Revoke ends a grant, and reports whether there was one.
func (t *Table) Revoke(key store.Key) (bool, error) {
	return t.change(key, netip.Prefix{}, func(o *InForce) { o.Grant = nil })
}

// change begins anew when another node's change came first. The pause lets this node's
// requests check the copy meanwhile, and keeps two nodes from colliding in step.
func (t *Table) change(key store.Key, address netip.Prefix, edit func(*InForce)) (changed bool, err error) {
	for range mostTries {
		changed, err = t.tryChange(key, address, edit)
		if !errors.Is(err, errContended) {
			break
		}
		time.Sleep(mathrand.N(longestPause))
	}
	return changed, err
}

// tryChange alters this node's copy only once the store has taken the change.
func (t *Table) tryChange(key store.Key, address netip.Prefix, edit func(*InForce)) (changed bool, err error) {
	t.beginUpdate()
	defer t.endUpdate()
	indexText, err := t.readFor(key)
	if err != nil {
		return false, err
	}
	snap := *t.snapshot.Load()
	now := t.clock() + snap.skew
	before := snap.pages[pageOf(key)][key].at(now)
	after := before
	edit(&after)
	if after == before {
		return false, nil
	}
	if address.IsValid() {
		after.Address = address
	}
	snap.set(key, after)
	if count, _ := tally(now, snap.pages[:]...); count > Max && after.count() > before.count() {
		return false, ErrFull
	}

	if err := t.source.write(&snap, pageOf(key), indexText, now); err != nil {
		return false, err
	}
	t.publish(&snap)
	return true, nil
}

// readFor brings the copy up to date for a change to the key, and returns the stored index.
func (t *Table) readFor(key store.Key) (indexText string, err error) {
	if t.source == nil {
		return "", nil
	}
	indexText, err = t.fetch(pageOf(key))
	if err != nil {
		return "", err
	}
	return indexText, t.catchUp(indexText)
}

// set replaces the key's page with one that has the override, and nothing that has ended.
func (snap *snapshot) set(key store.Key, to InForce) {
	p, kept := pageOf(key), page{}
	for other, o := range snap.pages[p] {
		if f := o.at(to.now); f.Any() && other != key {
			kept[other] = f.Override
		}
	}
	if to.Any() {
		kept[key] = to.Override
	}
	token := ""
	if len(kept) > 0 {
		token = rand.Text()[:tokenLength]
	}
	snap.setPage(p, kept, token)
}

// write stores a page and the index, unless the stored index is no longer the expected text.
func (s *source) write(snap *snapshot, p int, expected string, now int64) error {
	if s == nil {
		return nil
	}
	life := func(pages ...page) int64 {
		_, ends := tally(now, pages...)
		return max(0, ends-now) + spareLife
	}
	var result store.Result
	err := s.remote.Do(s.op(&store.MetadataOp{
		Names: []string{indexName, pageName(p)}, Guarded: true, Expected: expected,
		Writes: []store.Write{
			{Text: snap.index().text(), Life: life(snap.pages[:]...)},
			{Text: document{Version: formatVersion, Keys: snap.pages[p]}.text(), Life: life(snap.pages[p])},
		},
	}), &result)
	switch {
	case err != nil && !shared.NeverRan(err):
		return InDoubt{err}
	case err == nil && !result.OK:
		return errContended
	}
	return err
}
