package httplimit

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
)

// statusClientGone is what Caddy writes in place of a status when the client has left.
const statusClientGone = 499

// statusOf returns the status of a response that its handlers did not write.
func statusOf(err error) int {
	if err == nil {
		return http.StatusOK
	}
	if failure, ok := errors.AsType[caddyhttp.HandlerError](err); ok && failure.StatusCode != 0 {
		return failure.StatusCode
	}
	return http.StatusInternalServerError
}

// watcher calls headersLeaving in whichever way a response begins.
type watcher struct {
	caddyhttp.ResponseWriterWrapper
	state   *requestState
	check   *zoneCheck
	request *http.Request

	upload     *body.Upload // nil unless the request holds a slot, and has a body
	settlement *settlement  // nil unless the zone settles
	returned   bool         // whether the handlers behind the zone have returned
	failure    error        // what they returned

	// unsent is what is left of the body's stated length, if the request holds a slot or is metered. Otherwise it is 0.
	unsent int64
}

func (w *watcher) WriteHeader(status int) {
	if w.upload.WasCutOff() && !w.check.answered {
		status = http.StatusRequestTimeout
	}
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.headersLeaving(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watcher) Write(data []byte) (n int, err error) {
	w.headersLeaving(http.StatusOK)
	if w.isMetering() {
		w.settlement.meter.Write(data)
	}
	if w.unsent > 0 {
		n, err = w.writeCounted(data)
	} else {
		n, err = w.ResponseWriter.Write(data)
	}
	if err != nil && w.isMetering() {
		w.settlement.writeFailed = true
	}
	return n, err
}

func (w *watcher) ReadFrom(r io.Reader) (int64, error) {
	w.headersLeaving(http.StatusOK)
	switch {
	case w.isMetering():
		return io.Copy(struct{ io.Writer }{w}, r)
	case w.unsent > 0:
		return w.copyCounted(r)
	}
	return w.ResponseWriterWrapper.ReadFrom(r)
}

// FlushError is the method that http.ResponseController flushes through.
func (w *watcher) FlushError() error {
	w.headersLeaving(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// Hijack counts as a response, since a handler that takes the connection may keep it
// for hours, and its charge must not stay pending for that long.
func (w *watcher) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.headersLeaving(http.StatusSwitchingProtocols)
	return http.NewResponseController(w.ResponseWriter).Hijack()
}
