package override

import (
	"errors"
	"fmt"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// This file reads and writes a zone's overrides in a shared store.

const (
	// pagesPerCall bounds how long one read holds the store.
	pagesPerCall = 16

	// spareLife keeps metadata for a node whose idea of the store's clock is behind, in milliseconds.
	spareLife = 60_000
)

var errContended = errors.New("other nodes keep changing the zone's bans and grants; try again")

// InDoubt is the error of a change that the store may have made.
type InDoubt struct{ error }

// stored is what the store holds, or is about to.
type stored struct {
	snapshot
	marker         marker
	restoredTokens map[int]string // of the copy that the marker ranks
	now            int64          // on the store's clock

	// indexText guards a write. indexed is the marker that it repeats, which older releases leave out.
	indexText string
	indexed   marker
}

// read brings a copy up to date. It begins with the given pages, which are likely to be needed.
func (s *source) read(copied *snapshot, clock func() int64, pages []int) (*stored, error) {
	st := &stored{snapshot: *copied}
	index, err := s.fetch(st, clock, pages[:min(len(pages), pagesPerCall)])
	if err != nil {
		return nil, err
	}
	for pages := range slices.Chunk(st.stale(index), pagesPerCall) {
		later := *st
		if _, err := s.fetch(&later, clock, pages); err != nil {
			return nil, err
		}
		if !later.marker.continues(st.marker) {
			return nil, errContended
		}
		st.snapshot = later.snapshot
	}
	return st, nil
}

// fetch reads pages together with the index, which has their tokens, the marker and the store's clock.
func (s *source) fetch(into *stored, clock func() int64, pages []int) (index document, err error) {
	read := &store.MetadataOp{Names: []string{indexName, markerName}, Timed: true}
	for _, p := range pages {
		read.Names = append(read.Names, pageName(p))
	}
	var result store.Result
	if err := s.remote.Do(s.op(read), &result); err != nil {
		return index, err
	}
	documents := make([]document, len(read.Names))
	for i, name := range read.Names {
		if i >= 2 && documents[0].Tokens[pages[i-2]] == "" {
			continue // the page is left over
		}
		if documents[i], err = s.parse(name, result.Texts[i]); err != nil {
			return index, err
		}
	}
	index = documents[0]
	into.now, into.skew = result.Clock, result.Clock-clock()
	into.indexText, into.indexed = result.Texts[0], index.Marker
	into.marker, into.restoredTokens = documents[1].Marker, documents[1].Tokens
	for i, p := range pages {
		into.setPage(p, documents[2+i].Keys, index.Tokens[p])
	}
	return index, nil
}

func (s *source) parse(name, text string) (document, error) {
	d, err := parse(text)
	if err != nil {
		err = fmt.Errorf("the stored key with %s in its name cannot be read, as %w", store.MetadataZone(s.limits.Zone, name), err)
	}
	return d, err
}

// write stores the index, the marker and some pages, unless another node has written since st was read.
func (s *source) write(st *stored, pages ...int) error {
	if st.marker.ID == "" {
		st.marker = newMarker(st.now)
	}
	if len(pages) > 0 {
		st.marker.Changed = max(st.marker.Changed+1, st.now)
	}
	_, ends := tally(st.now, st.pages[:]...)
	st.marker.Ends = max(st.now+markerLife, ends)

	index, life := st.index(), st.marker.Ends-st.now+spareLife
	index.Marker = st.marker
	op := &store.MetadataOp{Names: []string{indexName, markerName}, Guarded: true, Expected: st.indexText, Writes: []store.Write{
		{Text: index.text(), Life: life},
		{Text: document{Version: formatVersion, Marker: st.marker, Tokens: st.restoredTokens}.text(), Life: life},
	}}
	for _, p := range pages {
		_, ends := tally(st.now, st.pages[p])
		op.Names = append(op.Names, pageName(p))
		op.Writes = append(op.Writes, store.Write{Text: document{Version: formatVersion, Keys: st.pages[p]}.text(), Life: max(0, ends-st.now) + spareLife})
	}
	var result store.Result
	switch err := s.remote.Do(s.op(op), &result); {
	case err != nil && !shared.NeverRan(err):
		return InDoubt{err}
	case err != nil:
		return err
	case !result.OK:
		return errContended
	}
	st.indexText, st.indexed = op.Writes[0].Text, st.marker
	return nil
}
