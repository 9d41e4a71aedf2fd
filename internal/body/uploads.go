package body

import (
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// An upload has stalled if it brings less than stallBytes while it is read for stallTime.
	stallBytes, stallTime = 1 << 10, 10 * time.Second

	// A waiter looks for a stalled upload once in each lookEvery. A request that has cut an upload off
	// waits at most endsWithin for its slot.
	lookEvery, endsWithin = time.Second, time.Second
)

// Slots identifies the concurrency slots of one key in one zone.
type Slots struct {
	Zone string
	Key  store.Key
}

// Uploads are the requests that hold a slot while their bodies arrive. It is safe for concurrent use.
type Uploads struct {
	mu     sync.Mutex
	bySlot map[Slots]*holders
}

type holders struct {
	uploads map[*Upload]struct{}

	// No upload can have stalled before soonest, so a flood of refusals need not check each upload.
	soonest time.Time
}

// Upload wraps the body of a request that holds a slot, and tracks its progress.
type Upload struct {
	io.ReadCloser
	all       *Uploads
	slots     Slots
	client    store.Key
	interrupt func()
	released  chan struct{}

	ended, cutOff atomic.Bool

	mu      sync.Mutex
	bytes   int           // since it last made progress
	waited  time.Duration // in reads, since it last made progress
	reading time.Time     // when the read that is under way began, if one is
}

// MayStall reports whether a request has a body, and is not a stream that may rightly be quiet.
func MayStall(r *http.Request) bool {
	if r.ContentLength == 0 || r.Method == http.MethodConnect {
		return false
	}
	kind := r.Header.Get("Content-Type")
	return r.ContentLength > 0 || !strings.HasPrefix(kind, "application/grpc") && !strings.HasPrefix(kind, "application/connect+")
}

// Watch replaces a request's body. interrupt is to end a read of it. Release the Upload once its slot is free.
func (us *Uploads) Watch(slots Slots, client store.Key, r *http.Request, interrupt func()) *Upload {
	u := &Upload{ReadCloser: r.Body, all: us, slots: slots, client: client, interrupt: interrupt, released: make(chan struct{})}
	r.Body = u
	us.mu.Lock()
	defer us.mu.Unlock()
	if us.bySlot == nil {
		us.bySlot = map[Slots]*holders{}
	}
	if us.bySlot[slots] == nil {
		us.bySlot[slots] = &holders{uploads: map[*Upload]struct{}{}}
	}
	us.bySlot[slots].uploads[u] = struct{}{}
	return u
}

func (u *Upload) Read(p []byte) (int, error) {
	u.mu.Lock()
	u.reading = time.Now()
	u.mu.Unlock()
	n, err := u.ReadCloser.Read(p)

	u.mu.Lock()
	defer u.mu.Unlock()
	u.bytes, u.waited, u.reading = u.bytes+n, u.waited+time.Since(u.reading), time.Time{}
	if u.bytes >= stallBytes || err != nil {
		u.bytes, u.waited = 0, 0
	}
	return n, err
}

// stallsIn returns how long the upload has left before it counts as stalled.
func (u *Upload) stallsIn() time.Duration {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.reading.IsZero() {
		return max(stallTime-u.waited, 1) // it is the backend that is slow
	}
	return stallTime - u.waited - time.Since(u.reading)
}

// End marks that the response has begun, after which the upload cannot be cut off. It does nothing for
// a nil Upload.
func (u *Upload) End() {
	if u != nil {
		u.ended.Store(true)
	}
}

// WasCutOff reports whether another client has taken its slot. A nil Upload was not.
func (u *Upload) WasCutOff() bool { return u != nil && u.cutOff.Load() }

// Release forgets the upload.
func (u *Upload) Release() {
	u.all.mu.Lock()
	defer u.all.mu.Unlock()
	held := u.all.bySlot[u.slots].uploads
	if delete(held, u); len(held) == 0 {
		delete(u.all.bySlot, u.slots)
	}
	close(u.released)
}

// CutOff ends one stalled upload that is not the client's own, and waits for its slot. It reports whether there was one.
func (us *Uploads) CutOff(slots Slots, client store.Key) bool {
	u := us.interruptOne(slots, client)
	if u == nil {
		return false
	}
	select {
	case <-u.released:
	case <-time.After(endsWithin):
	}
	return true
}

func (us *Uploads) interruptOne(slots Slots, client store.Key) *Upload {
	us.mu.Lock()
	defer us.mu.Unlock()
	h, soonest := us.bySlot[slots], stallTime
	if h == nil || time.Now().Before(h.soonest) {
		return nil
	}
	for u := range h.uploads {
		if u.ended.Load() || u.cutOff.Load() {
			continue
		}
		left := u.stallsIn()
		if left <= 0 && u.client != client {
			u.cutOff.Store(true)
			u.interrupt()
			return u
		}
		soonest = min(soonest, left)
	}
	h.soonest = time.Now().Add(soonest)
	return nil
}

// Want cuts off other clients' stalled uploads for a client that waits, one at a time, until stop is
// called.
func (us *Uploads) Want(slots Slots, client store.Key) (stop func()) {
	var stopped atomic.Bool
	var look func()
	look = func() {
		if !stopped.Load() {
			us.interruptOne(slots, client)
			time.AfterFunc(lookEvery, look)
		}
	}
	look()
	return func() { stopped.Store(true) }
}
