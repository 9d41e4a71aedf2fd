package override

import (
	"encoding/json"
	"io"
)

// This file is how the Table of a zone in memory persists: as one page with every key.

// Changes returns a number that moves on whenever Save would write something else.
func (b *Table) Changes() uint64 { return b.changes.Load() }

// Save writes what is in force.
func (b *Table) Save(w io.Writer) error {
	all := page{}
	for key, f := range b.All() {
		all[key] = f.Override
	}
	return json.NewEncoder(w).Encode(document{Version: formatVersion, Keys: all})
}

// Load fills a new book with what Save wrote.
func (b *Table) Load(saved *io.SectionReader) error {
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
	var e edition
	for p, keys := range pages {
		e.setPage(p, keys, "loaded")
	}
	b.edition.Store(&e)
	return nil
}
