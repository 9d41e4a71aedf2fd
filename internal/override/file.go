package override

import (
	"encoding/json"
	"io"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
)

// This file is how a Table persists: as one page with every key.

type savedTable struct {
	document

	// Skew is how many milliseconds the clock of the overrides' ends is ahead of the system's.
	Skew int64 `json:"skew,omitempty"`

	// Origin is set for a copy of a shared store's overrides. Its times are on the system's clock.
	Origin origin `json:"origin,omitzero"`
}

// Changes returns a number that moves on whenever Save would write something else. It is 0
// for a table that has never had an override.
func (t *Table) Changes() uint64 { return t.changes.Load() }

// Save writes what is in force.
func (t *Table) Save(w io.Writer) error {
	var from *origin // read first, since a copy that is newer than its origin says does no harm
	if t.source != nil {
		from = t.source.origin.Load()
	}
	snap, offset := t.snapshot.Load(), clock.Offset()
	saved := savedTable{document: document{Version: formatVersion, Keys: page{}}, Skew: snap.skew - offset}
	for key, f := range snap.all(t.clock()) {
		saved.Keys[key] = f.Override
	}
	if from != nil {
		saved.Tokens, saved.Origin = snap.index().Tokens, from.later(offset)
	}
	return json.NewEncoder(w).Encode(saved)
}

// Load fills a new table with what Save wrote. In a shared zone, the loaded overrides apply
// until the store answers.
func (t *Table) Load(from *io.SectionReader) error {
	text, err := io.ReadAll(from)
	if err != nil {
		return err
	}
	var saved savedTable
	if err := saved.check(json.Unmarshal(text, &saved)); err != nil {
		return err
	}
	pages := map[int]page{}
	for key, o := range saved.Keys {
		if !o.isWhole() {
			return errDamaged
		}
		if pages[pageOf(key)] == nil {
			pages[pageOf(key)] = page{}
		}
		pages[pageOf(key)][key] = o
	}
	offset := clock.Offset()
	snap := snapshot{skew: saved.Skew + offset}
	for p := range pageCount {
		token := saved.Tokens[p]
		if token == "" && pages[p] != nil {
			token = newToken()
		}
		snap.setPage(p, pages[p], token)
	}
	t.adopt(&snap, saved.Origin.later(-offset))
	return nil
}

// isWhole reports whether o is not empty, and any ban or grant has its end. A term without an
// end would look expired.
func (o Override) isWhole() bool {
	return o.Any() && (o.Ban == nil || o.Ban.Ends != 0) && (o.Grant == nil || o.Grant.Ends != 0)
}
