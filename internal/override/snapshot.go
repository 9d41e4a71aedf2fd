package override

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"iter"
	"strconv"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A zone's overrides are stored as metadata, in JSON. Pages share them out by the first byte
// of the key, so that a change makes other nodes fetch only a small part. The index has
// a random token for each page that is not empty, and the token changes with the page.
// The index repeats the marker, so that one read tells a node that all is as it was.
//
//	marker        {"version": 1, "marker": <marker>, "tokens": <those of a copy that was put back>}
//	overrides     {"version": 1, "marker": <marker>, "tokens": {"<page>": "<token>"}}
//	overrides.<n> {"version": 1, "keys": {"<fingerprint>": <Override>}}
const (
	formatVersion = 1
	indexName     = "overrides"
	markerName    = "marker"
	pageCount     = 64
	tokenLength   = 12
)

func pageName(p int) string { return indexName + "." + strconv.Itoa(p) }

func pageOf(key store.Key) int { return int(key[0]) % pageCount }

func newToken() string { return rand.Text()[:tokenLength] }

type page map[store.Key]Override

// document is an index, a page or a marker.
type document struct {
	Version int            `json:"version"`
	Marker  marker         `json:"marker,omitzero"`
	Tokens  map[int]string `json:"tokens,omitempty"`
	Keys    page           `json:"keys,omitempty"`
}

// text returns what is stored, which is empty if there is nothing to keep.
func (d document) text() string {
	if len(d.Tokens)+len(d.Keys) == 0 && d.Marker.ID == "" {
		return ""
	}
	text, _ := json.Marshal(d) // none of its parts can fail
	return string(text)
}

// Unreadable is the error of stored text that holds no overrides that this release can read.
type Unreadable string

func (u Unreadable) Error() string { return string(u) }

const errDamaged = Unreadable("it is cut short or damaged")

func parse(text string) (d document, err error) {
	if text == "" {
		return d, nil
	}
	err = d.check(json.Unmarshal([]byte(text), &d))
	return d, err
}

// check returns an Unreadable if d has another format version, or if decoding d failed with err.
func (d *document) check(err error) error {
	switch {
	case d.Version > formatVersion:
		return Unreadable(fmt.Sprintf("it has format version %d, and this release reads %d", d.Version, formatVersion))
	case err != nil || d.Version != formatVersion:
		return errDamaged
	}
	return nil
}

// snapshot is a node's copy at one time. It never changes once a Table has it.
type snapshot struct {
	pages  [pageCount]page
	tokens [pageCount]string

	// filters have a bit set for each key of a page. They fit in the processor's cache, where
	// the pages do not, and tell most keys that they have no override.
	filters [pageCount][32]uint64

	// skew is how many milliseconds the store's clock is ahead of the node's.
	skew int64
}

// noOverrides is shared by all empty tables, since a snapshot takes 18 KB and most zones have none.
var noOverrides snapshot

func bitOf(key store.Key) (word byte, bit uint64) { return key[1] % 32, 1 << (key[2] % 64) }

func (snap *snapshot) setPage(p int, keys page, token string) {
	snap.pages[p], snap.tokens[p], snap.filters[p] = keys, token, [32]uint64{}
	for key := range keys {
		word, bit := bitOf(key)
		snap.filters[p][word] |= bit
	}
}

func (snap *snapshot) find(key store.Key) (o Override, found bool) {
	if word, bit := bitOf(key); snap.filters[pageOf(key)][word]&bit != 0 {
		o, found = snap.pages[pageOf(key)][key]
	}
	return o, found
}

// all yields what is in force at the given time on the node's clock.
func (snap *snapshot) all(clock int64) iter.Seq2[store.Key, InForce] {
	return func(yield func(store.Key, InForce) bool) {
		for _, p := range snap.pages {
			for key, o := range p {
				if f := o.at(clock + snap.skew); f.Any() && !yield(key, f) {
					return
				}
			}
		}
	}
}

// stale returns the pages whose tokens differ from the index's.
func (snap *snapshot) stale(index document) (pages []int) {
	for p, token := range snap.tokens {
		if token != index.Tokens[p] {
			pages = append(pages, p)
		}
	}
	return pages
}

func (snap *snapshot) index() document {
	tokens := map[int]string{}
	for p, token := range snap.tokens {
		if token != "" {
			tokens[p] = token
		}
	}
	return document{Version: formatVersion, Tokens: tokens}
}

// tally returns how many bans and grants some pages have in force, and when the last ends.
func tally(now int64, pages ...page) (count int, ends int64) {
	for _, p := range pages {
		for _, o := range p {
			count, ends = count+o.at(now).count(), max(ends, o.ends())
		}
	}
	return count, ends
}
