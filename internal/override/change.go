package override

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// A change that keeps losing to other nodes' tries this often, with a random pause between.
	mostTries    = 128
	longestPause = 40 * time.Millisecond
)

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
		time.Sleep(rand.N(longestPause))
	}
	return changed, err
}

// tryChange alters this node's copy only once the store has taken the change.
func (t *Table) tryChange(key store.Key, address netip.Prefix, edit func(*InForce)) (changed bool, err error) {
	t.beginUpdate()
	defer t.endUpdate()
	asked := t.clock()
	st, err := t.readFor(key)
	if err != nil {
		return false, err
	}
	snap, now := st.snapshot, st.now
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

	if st.snapshot = snap; t.source == nil {
		t.publish(&snap)
		return true, nil
	}
	if err := t.source.write(st, pageOf(key)); err != nil {
		return false, err
	}
	t.accept(st, asked)
	return true, nil
}

// readFor brings the copy up to date for a change to the key.
func (t *Table) readFor(key store.Key) (*stored, error) {
	if t.source != nil {
		return t.sync([]int{pageOf(key)})
	}
	snap := t.snapshot.Load()
	return &stored{snapshot: *snap, now: t.clock() + snap.skew}, nil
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
		token = newToken()
	}
	snap.setPage(p, kept, token)
}
