// Package persist keeps a zone's memory in a file, so that it outlasts a restart.
package persist

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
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
	// Changes returns a number that moves on whenever a saving would differ from the last.
	Changes() uint64

	Save(io.Writer) error
	Load(*io.SectionReader) error
}

// File is one of a zone's files. It outlives a config, and writes nothing until it is started.
type File struct {
	path    string
	content Content
	subject string // of its log lines

	// eager files are saved at their start, so that a directory which cannot be written is reported at once.
	eager bool

	logger        atomic.Pointer[zap.Logger] // of the latest config
	start         sync.Once
	saveNow, stop chan struct{}
	stopped       sync.WaitGroup

	loadErr error
	saved   uint64 // the content's Changes when the file last had them all
	failure string // why the last saving failed, if it did
}

func newFile(path string, content Content, subject string) *File {
	return &File{path: path, content: content, subject: subject, saveNow: make(chan struct{}, 1), stop: make(chan struct{})}
}

// Path returns where the file is.
func (f *File) Path() string { return f.path }

// Load fills new content from the file. Start reports a failure, since
// caddy validate may well run as a user who cannot read the file.
func (f *File) Load() {
	if err := f.load(); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) {
		f.loadErr = err
	}
}

func (f *File) load() error {
	file, err := os.Open(f.path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return f.content.Load(io.NewSectionReader(file, 0, info.Size()))
}

// Start begins the saving, unless an earlier config has. It is for a config that has come to serve.
func (f *File) Start(logger *zap.Logger) {
	f.logger.Store(logger.With(zap.String("file", f.path)))
	f.start.Do(func() {
		if f.loadErr != nil {
			f.setAside()
		}
		f.stopped.Go(f.keepSaving)
	})
}

// setAside keeps a file that was not loaded from being overwritten, if it can.
func (f *File) setAside() {
	aside := f.path + ".damaged"
	moved := zap.String("moved_to", aside)
	if os.Rename(f.path, aside) != nil {
		moved = zap.Skip() // the saving will fail too, and say why
	}
	f.logger.Load().Warn("saved "+f.subject+" cannot be loaded, so the zone starts afresh", zap.String("error", f.loadErr.Error()), moved)
}

func (f *File) keepSaving() {
	for always := f.eager; ; always = false {
		began := time.Now()
		f.saveChanges(always)
		// The next saving is to be complete within maxUnsaved of this one's start. Even the slowest rests as long as it ran.
		took := time.Since(began)
		select {
		case <-time.After(max(took, maxUnsaved-2*took)):
		case <-f.saveNow:
		case <-f.stop:
			f.saveChanges(false)
			return
		}
	}
}

// saveChanges logs a failure once, and not every 30 s.
func (f *File) saveChanges(always bool) {
	changes := f.content.Changes()
	if !always && changes == f.saved && f.failure == "" {
		return
	}
	err := f.Save()
	switch {
	case err == nil:
		if f.failure != "" {
			f.logger.Load().Info(f.subject + " are saved again")
		}
		f.saved, f.failure = changes, ""
	case err.Error() != f.failure:
		f.failure = err.Error()
		f.logger.Load().Error(f.subject+" cannot be saved, and a restart would lose them", zap.String("error", f.failure))
	}
}

// Save replaces the file in one step, so that a crash leaves either the old or the new.
func (f *File) Save() error {
	if err := os.MkdirAll(filepath.Dir(f.path), 0o700); err != nil {
		return err
	}
	draft, err := os.OpenFile(f.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(f.content.Save(draft), draft.Sync(), draft.Close()); err != nil {
		_ = os.Remove(draft.Name()) // a full disk gets its room back
		return err
	}
	return os.Rename(draft.Name(), f.path)
}

// SaveSoon brings the next saving forward to now, and does not wait for it.
func (f *File) SaveSoon() {
	select {
	case f.saveNow <- struct{}{}:
	default:
	}
}

// Close saves a last time if the file was started, and waits for that.
func (f *File) Close() {
	close(f.stop)
	f.stopped.Wait()
}
