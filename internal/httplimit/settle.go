package httplimit

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/telemetry"
)

// statusClientGone is what Caddy writes in place of a status when the client has left.
const statusClientGone = 499

// serveWatched passes a request on, and acts on its final status just before
// the headers go out: it settles the charge, and sets the fields right.
func serveWatched(x *exchange, v *visit, w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	defer v.ticket.Close() // after a panic, the charge stands

	watched := &watcher{ResponseWriterWrapper: caddyhttp.ResponseWriterWrapper{ResponseWriter: w}, exchange: x, visit: v, request: r}
	err := next.ServeHTTP(watched, r)
	status := http.StatusOK
	if err != nil {
		status = http.StatusInternalServerError
		if failure, ok := errors.AsType[caddyhttp.HandlerError](err); ok && failure.StatusCode != 0 {
			status = failure.StatusCode
		}
	}
	watched.finish(status)
	return err
}

// watcher catches every way in which a response can begin.
type watcher struct {
	caddyhttp.ResponseWriterWrapper
	exchange *exchange
	visit    *visit
	request  *http.Request
}

func (w *watcher) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		w.finish(status)
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *watcher) Write(data []byte) (int, error) {
	w.finish(http.StatusOK)
	return w.ResponseWriter.Write(data)
}

func (w *watcher) ReadFrom(r io.Reader) (int64, error) {
	w.finish(http.StatusOK)
	return w.ResponseWriterWrapper.ReadFrom(r)
}

// FlushError is what http.ResponseController looks for.
func (w *watcher) FlushError() error {
	w.finish(http.StatusOK)
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// Hijack is too. A handler that takes the connection may hold it for hours, and
// its charge must not stay open for that long.
func (w *watcher) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.finish(http.StatusSwitchingProtocols)
	return http.NewResponseController(w.ResponseWriter).Hijack()
}

func (w *watcher) finish(status int) {
	v := w.visit
	if v.served {
		return
	}
	v.served = true
	if v.gate.zone.settles() && v.decision == telemetry.Allowed && v.ticket.Open() {
		w.settle(status)
		v.reportBan()
		w.exchange.writeFields(w.Header())
	}
	w.exchange.fields.Restore(w.Header())
}

func (w *watcher) settle(status int) {
	z, ticket := w.visit.gate.zone, &w.visit.ticket
	cost := ticket.Cost()
	if stated := w.Header()[z.CostHeader]; len(stated) > 0 {
		cost = parseCost(stated[0], cost)
	}
	switch {
	case z.Count != limiter.CountStatus || status == statusClientGone:
		ticket.Settle(cost)
	case slices.ContainsFunc(z.Statuses, func(counted int) bool { return caddyhttp.StatusCodeMatches(status, counted) }):
		ticket.SettleMatch(cost)
	case errors.Is(w.request.Context().Err(), context.Canceled):
		// The status may be the hang-up's doing, and hanging up must dodge no count.
		ticket.Settle(cost)
	default:
		ticket.Settle(0)
	}
}
