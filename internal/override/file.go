package override

import (
	"encoding/json"
	"io"
)

// This file is how the Table of a zone in memory persists: as one page with every key.

// Changes returns a number that moves on whenever Save would write something else.
func (t *Table) Changes() uint64 { return t.changes.Load() }

// Save writes what is in force.
func (t *Table) Save(w io.Writer) error {
	all := page{}
	for key, f := range t.All() {
		all[key] = f.Override
	}
	return json.NewEncoder(w).Encode(document{Version: formatVersion, Keys: all})
}

// Load fills a new table with what Save wrote.
func (t *Table) Load(saved *io.SectionReader) error {
	text, err := io.ReadAll(saved)
	if err != nil {
		return err
	}
	d, err := parse(string(text) + "\n") // an empty file is a damaged one
	if err != nil {
		return err
	}
	pages := map[int]page{}
	for key, o := range d.Keys {
		if pages[pageOf(key)] == nil {
			pages[pageOf(key)] = page{}
		}
		pages[pageOf(key)][key] = o
	}
	var snap snapshot
	for p, keys := range pages {
		snap.setPage(p, keys, "loaded")
	}
	t.snapshot.Store(&snap)
	return nil
}
