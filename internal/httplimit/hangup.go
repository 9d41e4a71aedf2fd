package httplimit

import (
	"bytes"
	"io"
	"net/http"
	"sync"
)

// maxReadAhead bounds the body that a waiting request holds in memory.
const maxReadAhead = 64 << 10

// readAhead reads a request's body while the request waits in a queue. Over HTTP/1, Go
// notices that a client has left only once that has been read.
type readAhead struct {
	request *http.Request
	reading sync.WaitGroup

	io.ReadCloser // the body itself
	head          bytes.Buffer
	err           error // comes after head, in the place of the body's rest
}

// newReadAhead returns nil where there is no need, or where reading could do harm: the
// body is large or endless, or the client sends it only when told to.
func (h *Handler) newReadAhead(r *http.Request) *readAhead {
	if h.zone.MaxWait == 0 || r.ProtoMajor != 1 || r.ContentLength <= 0 || r.ContentLength > maxReadAhead || r.Header.Get("Expect") != "" {
		return nil
	}
	return &readAhead{request: r}
}

// start takes the body's place. The request goes on when it is admitted, even if its body is slow.
func (a *readAhead) start() {
	a.ReadCloser, a.request.Body = a.request.Body, a
	a.reading.Go(func() { _, a.err = a.head.ReadFrom(io.LimitReader(a.ReadCloser, maxReadAhead+1)) })
}

// Read gives what the body would have, a failure included.
func (a *readAhead) Read(p []byte) (int, error) {
	a.reading.Wait()
	switch {
	case a.head.Len() > 0:
		return a.head.Read(p)
	case a.err != nil:
		return 0, a.err
	}
	return a.ReadCloser.Read(p)
}
