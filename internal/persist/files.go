package persist

import (
	"io"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// The files' names are part of the stored format. Making a File touches no disk.

// CountsFile returns the file of a zone's usage and automatic bans.
func (d *Directory) CountsFile(zone string, algorithm algorithms.Algorithm) *File {
	return &File{directory: d, name: zone + "." + algorithm.String() + ".counts", subject: "counts"}
}

// OverridesFile returns the file of operators' bans and grants.
func (d *Directory) OverridesFile(zone string) *File {
	return &File{directory: d, name: zone + ".overrides", subject: "bans and grants"}
}

func journalName(zone string, algorithm algorithms.Algorithm) string {
	return zone + "." + algorithm.String() + ".journal"
}

// Counts is the Content of a CountsFile. It loads up to the store's ceiling.
type Counts struct {
	Store  memory.Store
	Limits *store.Limits // the zone's own

	// LongOnly leaves out short windows.
	LongOnly bool
}

// Changes implements Content. A zone that keeps everything is saved even while it is
// empty, so that a directory which cannot be written is reported at once.
func (c Counts) Changes() uint64 {
	changes := 2 * c.Store.Table.Changes(c.LongOnly)
	if !c.LongOnly {
		changes++
	}
	return changes
}

// Save implements Content.
func (c Counts) Save(w io.Writer) error { return c.Store.Table.Save(w, c.Limits.Algorithm, c.LongOnly) }

// Load implements Content.
func (c Counts) Load(saved *io.SectionReader) error {
	return c.Store.Load(saved, c.Limits.Algorithm, c.Limits.Windows)
}
