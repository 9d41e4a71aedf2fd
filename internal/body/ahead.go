package body

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"time"
)

const aheadStep = 4 << 10

// Ahead stands in for the body of a request that waits in a queue, and reads it meanwhile.
// Over HTTP/1, Go notices that a client has left only once the body has been read.
type Ahead struct {
	io.ReadCloser // the body itself

	mu      sync.Mutex
	changed sync.Cond
	head    bytes.Buffer
	end     error // comes after head, in the place of the body's rest
	reading bool
	stopped bool
	share
}

// ReadAhead reads up to most bytes in the background, until the body is asked for. It returns nil
// where that would not help, and for a request with Expect, whose client a read would tell to send the
// body.
func ReadAhead(r *http.Request, most int64) *Ahead {
	if r.ProtoMajor != 1 || r.ContentLength == 0 || r.ContentLength > most || r.Header.Get("Expect") != "" {
		return nil
	}
	a := &Ahead{ReadCloser: r.Body, reading: true}
	a.changed.L, r.Body = &a.mu, a
	go a.read(most)
	return a
}

func (a *Ahead) read(most int64) {
	step := make([]byte, aheadStep)
	for goesOn := true; goesOn; {
		n, err := a.ReadCloser.Read(step)
		a.mu.Lock()
		a.head.Write(step[:n])
		held := int64(a.head.Cap())
		goesOn = err == nil && !a.stopped && int64(a.head.Len()) <= most && (held <= smallBytes || a.reserve(held, budget/2))
		a.end, a.reading = err, goesOn
		a.changed.Broadcast()
		a.mu.Unlock()
	}
}

// Read gives what the body would have, a failure included.
func (a *Ahead) Read(p []byte) (int, error) {
	if n, err := a.readHead(p); n > 0 || err != nil {
		return n, err
	}
	return a.ReadCloser.Read(p)
}

func (a *Ahead) readHead(p []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for a.stopped = true; a.reading && a.head.Len() == 0; {
		a.changed.Wait()
	}
	n, _ := a.head.Read(p)
	if a.head.Len() > 0 {
		return n, nil
	}
	a.head = bytes.Buffer{}
	a.release()
	return n, a.end
}

// Release waits for any read that is under way, since none may outlast the request. If that
// takes over a second, the connection is given up. It does nothing for a nil Ahead.
func (a *Ahead) Release(w http.ResponseWriter) {
	if a == nil {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.reading {
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
	}
	for a.stopped = true; a.reading; {
		a.changed.Wait()
	}
	a.release()
}
