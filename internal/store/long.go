package store

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// Long is an hour in milliseconds. A window or ban is long from an hour on, so calendar windows are.
const Long = 60 * 60 * 1000

// IsLong reports whether a rate of the given size is a long window.
func IsLong(size int64) bool { return size >= Long && size != Concurrent }

// HasLongWindow reports whether any of the windows is long.
func (l *Limits) HasLongWindow() bool {
	return slices.ContainsFunc(l.Windows, func(w algorithms.Window) bool { return IsLong(w.Size) })
}
