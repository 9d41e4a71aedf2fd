package httplimit

import (
	"io"
	"math"
	"net/http"
	"strconv"
)

// An HTTP/1 client knows that a response of a stated length is over before its handlers have
// returned. Its next request, on a new connection, would then find the last one's slot still
// taken, or its cost not yet charged. So such a response ends for the zone just before its last byte is written.

// expectLastByte is called as the headers leave.
func (w *watcher) expectLastByte(status int) {
	if w.request.ProtoMajor != 1 || status == http.StatusSwitchingProtocols {
		return
	}
	length, err := strconv.ParseInt(w.Header().Get("Content-Length"), 10, 64)
	switch {
	case status == http.StatusNoContent || status == http.StatusNotModified || w.request.Method == http.MethodHead || err == nil && length == 0:
		w.responseEnded(true)
	case err == nil:
		w.unsent = length
	}
}

func (w *watcher) writeCounted(data []byte) (int, error) {
	if int64(len(data)) < w.unsent {
		w.unsent -= int64(len(data))
		return w.ResponseWriter.Write(data)
	}
	first, err := w.ResponseWriter.Write(data[:w.unsent-1])
	if err != nil {
		return first, err
	}
	w.unsent = 0
	w.responseEnded(true)
	last, err := w.ResponseWriter.Write(data[first:])
	return first + last, err
}

// copyCounted leaves all but the last byte to ReadFrom, which sends a file without copying it.
func (w *watcher) copyCounted(r io.Reader) (int64, error) {
	// ReadFrom sees a file through one LimitedReader, but not through two.
	whole, limited := r.(*io.LimitedReader)
	if !limited {
		whole = &io.LimitedReader{R: r, N: math.MaxInt64}
	}
	first, err := w.ResponseWriterWrapper.ReadFrom(io.LimitReader(whole.R, min(whole.N, w.unsent-1)))
	whole.N, w.unsent = whole.N-first, w.unsent-first
	if err != nil {
		return first, err
	}
	last, err := io.CopyBuffer(struct{ io.Writer }{w}, whole, make([]byte, 64))
	return first + last, err
}
