package persist

import (
	"io"
	"os"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
)

// JournalFile carries a zone's journal over a clean stop. It is never saved while the zone
// runs, and is deleted before its changes are sent, or a crash would have them made twice.
type JournalFile struct {
	Directory *Directory
	Zone      string
	Algorithm algorithms.Algorithm
	Remote    *backend.Remote
	Logger    *zap.Logger
}

// Resume loads and deletes the saved journal, and adds its changes to the zone's. Call it once
// the config is serving.
func (f JournalFile) Resume() {
	name := journalName(f.Zone, f.Algorithm)
	path := f.Directory.path(name)
	var add func()
	err := load(path, func(saved *io.SectionReader) (err error) {
		add, err = f.Remote.Load(saved, f.Zone, f.Algorithm)
		return err
	})
	if err == nil {
		err = os.Remove(path)
	}
	switch {
	case err == nil:
		add()
	case !isMissing(err):
		f.Logger.Warn("the saved journal cannot be loaded, so the store never gets its changes",
			zap.String("file", path), zap.String("error", err.Error()), f.Directory.setAside(name))
	}
}

// Close saves the journal, unless it is empty or another config has taken it over.
func (f JournalFile) Close() {
	journal := f.Remote.Journal
	if !journal.IsStranded() {
		return
	}
	name, changes := journalName(f.Zone, f.Algorithm), zap.Int64("changes", journal.Stats().Size)
	if err := f.Directory.replace(name, func(draft *os.File) error { return journal.Save(draft) }); err != nil {
		f.Logger.Error("the journal cannot be saved, so the store never gets its changes", changes, zap.String("error", err.Error()))
	} else {
		f.Logger.Info("journal saved", changes, zap.String("file", f.Directory.path(name)))
	}
}
