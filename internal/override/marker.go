package override

import (
	"cmp"
	"crypto/rand"
	"maps"
	"slices"
)

// This file is how a node notices that its store has lost its data, and puts the overrides back.
// An empty index is no proof of a loss, since lifting the last ban empties it too.

const (
	// markerLife is in milliseconds. A marker is renewed when half of its life is left.
	markerLife = 32 * 24 * 60 * 60 * 1000

	// restorableFor is how many milliseconds before a loss or an outage a copy may have been
	// confirmed and still be put back. An older copy may have a ban that was lifted.
	restorableFor = 60_000
)

// marker is stored for as long as a zone is in use. Its times are on the store's clock.
type marker struct {
	ID      string `json:"id"` // random
	Created int64  `json:"created"`
	Ends    int64  `json:"ends"`

	// Changed rises with each change, so it also tells of a store that has gone back to an older state.
	Changed int64 `json:"changed"`

	// Restored ranks the copy that has been put back: its marker's Changed, and when it was confirmed.
	Restored [2]int64 `json:"restored,omitzero"`
}

func newMarker(now int64) marker {
	return marker{ID: rand.Text()[:tokenLength], Created: now, Changed: now, Ends: now + markerLife}
}

// continues reports whether m is the earlier marker, unchanged or after further changes.
func (m marker) continues(earlier marker) bool {
	return m.ID == earlier.ID && m.Changed >= earlier.Changed
}

func (m marker) isDue(now int64) bool { return m.Ends-now < markerLife/2 }

// origin says where a node's copy came from, and how recent it is. Its times are on the node's clock.
type origin struct {
	// Store is a digest of where the store is. A copy is never put into another.
	Store  string `json:"store"`
	Marker marker `json:"marker"`

	// The copy was right at Confirmed. FailingSince is the first failed check after that, or 0.
	Confirmed    int64 `json:"confirmed"`
	FailingSince int64 `json:"failing_since,omitempty"`
}

// later returns o for a clock that is ahead by the given milliseconds.
func (o origin) later(by int64) origin {
	if o.Confirmed += by; o.FailingSince != 0 {
		o.FailingSince += by
	}
	return o
}

// hasLost reports whether the store no longer has what a copy was made from.
func (st *stored) hasLost(copied origin) bool {
	return copied.Marker.ID != "" && st.now < copied.Marker.Ends && !st.marker.continues(copied.Marker)
}

// restore puts a copy into st, unless the copy is too old or a newer copy has been put back.
// It returns the changed pages.
func (st *stored) restore(copied *snapshot, from origin) (changed []int) {
	switch {
	case st.marker.ID == "":
		st.marker, st.restoredTokens = newMarker(st.now), nil
	case st.marker.ID == from.Marker.ID || st.marker.Created < from.Marker.Created:
		st.marker, st.restoredTokens = newMarker(st.now), st.index().Tokens // all of it is older than the copy
	}
	from = from.later(st.skew)
	rank := [2]int64{from.Marker.Changed, from.Confirmed}
	lostAt := min(st.marker.Created, cmp.Or(from.FailingSince, st.now))
	if from.Confirmed < lostAt-restorableFor || slices.Compare(rank[:], st.marker.Restored[:]) <= 0 {
		return nil
	}
	for p, token := range copied.tokens {
		switch st.restoredTokens[p] {
		case token:
			continue
		case st.tokens[p]:
			st.setPage(p, copied.pages[p], token)
		default:
			st.setPage(p, merge(st.pages[p], copied.pages[p]), newToken())
		}
		changed = append(changed, p)
	}
	st.marker.Restored, st.restoredTokens = rank, copied.index().Tokens
	return changed
}

// merge fills in a page that an operator has changed since the loss from the older copy.
func merge(newer, older page) page {
	merged := page{}
	maps.Copy(merged, older)
	for key, o := range newer {
		was := older[key]
		merged[key] = Override{Address: cmp.Or(o.Address, was.Address), Ban: cmp.Or(o.Ban, was.Ban), Grant: cmp.Or(o.Grant, was.Grant), Pardon: o.Pardon}
	}
	return merged
}
