package shared

import (
	"context"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Volatile is a Conn whose server may be set to keep its data in memory alone.
type Volatile interface {
	// DiskAdvice says what to change if the server saves nothing to disk. It is empty if the
	// server saves its data, or does not tell.
	DiskAdvice(ctx context.Context) string
}

// CheckDisk warns once of a server that saves nothing. It asks in the background, on a connection of its own.
func (s *Store) CheckDisk() {
	if !s.MayBeVolatile || s.diskWarned.Load() {
		return
	}
	go func() {
		backend := s.backendToProbe()
		if backend == nil {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), s.connectTimeout())
		defer cancel()
		conn, err := backend.Connect(ctx, backend.Route(store.Key{}))
		if err != nil {
			return // the probes report a failure to connect
		}
		defer conn.Close()
		if advice := conn.(Volatile).DiskAdvice(ctx); advice != "" && !s.diskWarned.Swap(true) {
			s.Advise(advice)
		}
	}()
}
