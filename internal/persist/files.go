package persist

import (
	"io"
	"path/filepath"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// The files' names are part of the stored format. Making a File touches no disk.

// Counts returns the file of a zone's usage and automatic bans. It loads up to the store's ceiling.
func Counts(directory, zone string, algorithm algorithms.Algorithm, store memory.Store) *File {
	f := newFile(filepath.Join(directory, zone+"."+algorithm.String()+".counts"), counts{store, algorithm}, "counts")
	f.eager = true
	return f
}

// Overrides returns the file of operators' bans and grants, which is made only for the first of them.
func Overrides(directory, zone string, table *override.Table) *File {
	return newFile(filepath.Join(directory, zone+".overrides"), table, "bans and grants")
}

type counts struct {
	store     memory.Store
	algorithm algorithms.Algorithm
}

func (c counts) Changes() uint64                    { return c.store.Table.Changes() }
func (c counts) Save(w io.Writer) error             { return c.store.Table.Save(w, c.algorithm) }
func (c counts) Load(saved *io.SectionReader) error { return c.store.Load(saved, c.algorithm) }
