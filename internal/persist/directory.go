package persist

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/gofrs/flock"
	"go.uber.org/zap"
)

const lockName = ".lock"

// Directory is this process's set of files in a directory that others may share. The first
// set is the directory itself, and the others are its subdirectories 2, 3 and so on.
type Directory struct {
	root string

	mu     sync.Mutex
	set    string
	lock   *flock.Flock // nil until the set has a lock file
	warned bool
}

// OpenDirectory takes the lowest set that is free. It writes nothing, so a set that has never
// been used is locked only once there is something to save.
func OpenDirectory(root string) *Directory {
	d := &Directory{root: root}
	_ = d.takeFreeSet(false) // the first save meets the same error, and reports it
	return d
}

func (d *Directory) takeFreeSet(create bool) error {
	for n := 1; ; n++ {
		if d.set = d.root; n > 1 {
			d.set = filepath.Join(d.root, strconv.Itoa(n))
		}
		flags := os.O_RDWR // NFS locks no file that is open only for reading
		if create {
			if err := os.MkdirAll(d.set, 0o700); err != nil {
				return err
			}
			flags |= os.O_CREATE
		}
		lock := flock.New(filepath.Join(d.set, lockName), flock.SetFlag(flags))
		locked, err := lock.TryLock()
		if _, notOpened := errors.AsType[*fs.PathError](err); notOpened {
			return err
		}
		if locked || err != nil {
			d.lock = lock
			return nil //nolint:nilerr // a file system that has no locks can still keep one process's files
		}
	}
}

func (d *Directory) path(name string) string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return filepath.Join(d.set, name)
}

// claim makes the set this process's to write.
func (d *Directory) claim() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.lock == nil {
		return d.takeFreeSet(true)
	}
	return os.MkdirAll(d.set, 0o700)
}

// Check warns at once if nothing can be saved here.
func (d *Directory) Check(logger *zap.Logger) {
	if err := d.claim(); err != nil {
		d.warn(logger, err)
	}
}

// warn logs that the directory cannot be written, once for all the zones whose files are ByDefault.
func (d *Directory) warn(logger *zap.Logger, cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.warned {
		d.warned = true
		logger.Warn("the data directory cannot be written, so a restart would lose long windows and bans; make it writable, or set persist in the memory block",
			zap.String("directory", d.root), zap.String("error", cause.Error()))
	}
}

// replace writes a file in one step, so that a crash leaves either the old or the new.
func (d *Directory) replace(name string, write func(*os.File) error) error {
	if err := d.claim(); err != nil {
		return err
	}
	draft, err := os.OpenFile(d.path(name+".new"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err := errors.Join(write(draft), draft.Sync(), draft.Close()); err != nil {
		_ = os.Remove(draft.Name()) // a full disk gets its room back
		return err
	}
	return os.Rename(draft.Name(), d.path(name))
}

// setAside keeps a file that was not loaded from being overwritten, if it can, and returns a field that says where it is.
func (d *Directory) setAside(name string) zap.Field {
	aside := d.path(name + ".damaged")
	if os.Rename(d.path(name), aside) != nil {
		return zap.Skip() // saving will fail too, and say why
	}
	return zap.String("moved_to", aside)
}

// Close frees the set, once its files are closed.
func (d *Directory) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.lock != nil {
		_ = d.lock.Close() // the process's end frees it too
	}
}
