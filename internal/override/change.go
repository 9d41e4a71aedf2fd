package override

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// A change that keeps losing to other nodes' is tried up to mostTries times, with random pauses.
	mostTries    = 128
	longestPause = 40 * time.Millisecond
)

// Target is a key, and the address that it stands for or else the zero Prefix.
type Target struct {
	Key     store.Key
	Address netip.Prefix
}

// Ban refuses keys for lasting milliseconds, in one change, in place of any earlier operator's bans.
func (t *Table) Ban(lasting int64, reason string, targets ...Target) error {
	_, err := t.change(targets, func(_ store.Key, o *InForce) { o.Ban = &Term{o.now + lasting, reason} })
	return err
}

// Extend is Ban, but leaves a ban that ends later as it is.
func (t *Table) Extend(lasting int64, reason string, targets ...Target) error {
	_, err := t.change(targets, func(_ store.Key, o *InForce) { extendBan(o, lasting, reason) })
	return err
}

func extendBan(o *InForce, lasting int64, reason string) {
	if o.Left(o.Ban) < lasting {
		o.Ban = &Term{o.now + lasting, reason}
	}
}

// CopyBans takes on another table's bans, in one change. It shortens none of its own.
func (t *Table) CopyBans(from *Table) error {
	overrides := maps.Collect(from.All())
	var targets []Target
	for key, o := range overrides {
		targets = append(targets, Target{key, o.Address})
	}
	_, err := t.change(targets, func(key store.Key, o *InForce) {
		if other := overrides[key]; other.Ban != nil {
			extendBan(o, other.Left(other.Ban), other.Ban.Reason)
		}
	})
	return err
}

// Grant gives a key rates, or no limit if there are none, in place of any earlier grant.
func (t *Table) Grant(key store.Key, address netip.Prefix, rates Rates, lasting int64, reason string) error {
	_, err := t.change([]Target{{key, address}}, func(_ store.Key, o *InForce) { o.Grant = &Grant{Term{o.now + lasting, reason}, rates} })
	return err
}

// Lift ends operators' bans, in one change, and returns how many there were.
func (t *Table) Lift(targets ...Target) (int, error) {
	return t.change(targets, func(_ store.Key, o *InForce) { o.Ban = nil })
}

// Revoke ends a grant, and reports whether there was one.
func (t *Table) Revoke(key store.Key) (bool, error) {
	changed, err := t.change([]Target{{Key: key}}, func(_ store.Key, o *InForce) { o.Grant = nil })
	return changed > 0, err
}

// Pardon exempts keys from automatic bans for at most lasting milliseconds. It returns once
// no node can still trust a copy without the pardon.
func (t *Table) Pardon(lasting int64, targets ...Target) error {
	_, err := t.change(targets, func(_ store.Key, o *InForce) { o.Pardon = &Term{Ends: o.now + lasting} })
	if err == nil && t.source != nil {
		time.Sleep(trustedFor * time.Millisecond)
	}
	return err
}

// EndPardon ends the pardon of a key that has been admitted. Only one request at a time waits
// for the change. If the change is skipped or fails, a later request tries again.
func (t *Table) EndPardon(key store.Key) {
	if t.endingPardon.TryLock() {
		defer t.endingPardon.Unlock()
		_, _ = t.change([]Target{{Key: key}}, func(_ store.Key, o *InForce) { o.Pardon = nil })
	}
}

// change edits the targets' overrides, and retries when another node's change came first.
// The pause lets this node's requests check the copy, and keeps two nodes from colliding in step.
func (t *Table) change(targets []Target, edit func(store.Key, *InForce)) (changed int, err error) {
	byPage := map[int][]Target{}
	for _, target := range targets {
		byPage[pageOf(target.Key)] = append(byPage[pageOf(target.Key)], target)
	}
	for range mostTries {
		changed, err = t.tryChange(byPage, edit)
		if !errors.Is(err, errContended) {
			break
		}
		time.Sleep(rand.N(longestPause))
	}
	return changed, err
}

// tryChange alters this node's copy only once the store has taken the change.
func (t *Table) tryChange(byPage map[int][]Target, edit func(store.Key, *InForce)) (changed int, err error) {
	t.beginUpdate()
	defer t.endUpdate()
	asked := t.clock()
	st, err := t.readFor(slices.Collect(maps.Keys(byPage)))
	if err != nil {
		return 0, err
	}
	snap := st.snapshot
	before, _ := tally(st.now, snap.pages[:]...)
	var pages []int
	for p, targets := range byPage {
		if n := snap.edit(p, targets, st.now, edit); n > 0 {
			changed, pages = changed+n, append(pages, p)
		}
	}
	if changed == 0 {
		return 0, nil
	}
	if after, _ := tally(st.now, snap.pages[:]...); after > max(Max, before) {
		return 0, ErrFull
	}

	if st.snapshot = snap; t.source == nil {
		t.publish(&snap)
		return changed, nil
	}
	if err := t.source.write(st, pages...); err != nil {
		return 0, err
	}
	t.accept(st, asked)
	return changed, nil
}

// readFor brings the copy up to date for a change to some pages.
func (t *Table) readFor(pages []int) (*stored, error) {
	if t.source != nil {
		return t.sync(pages)
	}
	snap := t.snapshot.Load()
	return &stored{snapshot: *snap, now: t.clock() + snap.skew}, nil
}

// edit replaces a page with one that has the changes, and nothing that has ended. It returns how many keys have changed.
func (snap *snapshot) edit(p int, targets []Target, now int64, edit func(store.Key, *InForce)) (changed int) {
	kept := page{}
	for key, o := range snap.pages[p] {
		kept[key] = o.at(now).Override
	}
	for _, target := range targets {
		o := kept[target.Key].at(now)
		if edit(target.Key, &o); o.Override != kept[target.Key] {
			o.Address = cmp.Or(target.Address, o.Address)
			kept[target.Key], changed = o.Override, changed+1
		}
	}
	if changed == 0 {
		return 0
	}
	maps.DeleteFunc(kept, func(_ store.Key, o Override) bool { return !o.Any() })
	token := ""
	if len(kept) > 0 {
		token = newToken()
	}
	snap.setPage(p, kept, token)
	return changed
}
