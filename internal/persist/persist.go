// Package persist keeps a zone's memory in files, so that it outlasts a restart.
package persist

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"
)

// maxUnsaved is the longest that a change stays in memory alone.
const maxUnsaved = 30 * time.Second

// Content is what a file keeps.
type Content interface {
	// Changes returns a number that moves on whenever Save would write something else.
	// It is 0 while there has been nothing to save.
	Changes() uint64

	Save(io.Writer) error
	Load(*io.SectionReader) error
}

// Use is what one config keeps in a file.
type Use struct {
	Content Content
	Logger  *zap.Logger

	// ByDefault is set if the config says nothing of files. A failure is then the directory's one warning.
	ByDefault bool
}

// File is one of a zone's files. It outlives a config, and writes nothing until it is started.
type File struct {
	directory *Directory
	name      string
	subject   string // of its log lines

	use     atomic.Pointer[Use] // of the latest config
	saveDue atomic.Bool

	// mu is held during a save.
	mu      sync.Mutex
	timer   *time.Timer // nil unless it is started
	loadErr error
	saved   uint64 // the content's Changes when the file last had them all
	failure error  // of the last save
}

// Path returns where the file is.
func (f *File) Path() string { return f.directory.path(f.name) }

// Load fills new content from the file. Start reports a failure, since
// caddy validate may well run as a user who cannot read the file.
func (f *File) Load(content Content) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := load(f.Path(), content.Load); !isMissing(err) {
		f.loadErr = err
	}
}

func isMissing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func load(path string, read func(*io.SectionReader) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return read(io.NewSectionReader(file, 0, info.Size()))
}

// Start begins periodic saving, or hands it over to a later config. Call it once the config is serving.
func (f *File) Start(use Use) {
	if f.use.Swap(&use) != nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.loadErr != nil {
		use.Logger.Warn("saved "+f.subject+" cannot be loaded, so the zone starts afresh",
			zap.String("file", f.Path()), zap.String("error", f.loadErr.Error()), f.directory.setAside(f.name))
	}
	f.timer = time.AfterFunc(0, func() { _ = f.SaveNow() })
}

// SaveNow saves any changes, and waits for that. It does nothing unless the file is started.
func (f *File) SaveNow() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.saveDue.Store(false)
	if f.timer == nil {
		return nil
	}
	began := time.Now()
	f.saveChanges()
	// The next save should end within maxUnsaved of this save's start. A slow save is still
	// followed by a pause as long as the save.
	took := time.Since(began)
	f.timer.Reset(max(took, maxUnsaved-2*took))
	return f.failure
}

// SaveSoon is SaveNow in the background.
func (f *File) SaveSoon() {
	if !f.saveDue.Swap(true) {
		go func() { _ = f.SaveNow() }()
	}
}

// saveChanges logs a failure once, and not every 30 s.
func (f *File) saveChanges() {
	use := f.use.Load()
	changes := use.Content.Changes()
	if changes == f.saved && f.failure == nil {
		return
	}
	err, before := f.Save(use.Content), f.failure
	f.saved, f.failure = changes, err
	switch {
	case err != nil && use.ByDefault:
		f.directory.warn(use.Logger, err)
	case err != nil && (before == nil || err.Error() != before.Error()):
		use.Logger.Error(f.subject+" cannot be saved, and a restart would lose them", zap.String("file", f.Path()), zap.String("error", err.Error()))
	case err == nil && before != nil:
		use.Logger.Info(f.subject+" are saved again", zap.String("file", f.Path()))
	}
}

// Save replaces the file with the content.
func (f *File) Save(content Content) error {
	return f.directory.replace(f.name, func(draft *os.File) error { return content.Save(draft) })
}

// Close saves a last time if the file was started, and waits for that.
func (f *File) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.timer != nil {
		f.timer.Stop()
		f.timer = nil
		f.saveChanges()
	}
}
