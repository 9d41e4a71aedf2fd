package store

import (
	"cmp"
	"context"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// Usage is what a key has used of one window size. It is above 0.
type Usage struct{ Size, Used int64 }

// AddUsage adds a reading to a Survey's result, which lists the shortest window first.
func (r *Result) AddUsage(algorithm algorithms.Algorithm, size int64, reading algorithms.Reading) {
	if used := algorithm.Used(algorithms.Window{Size: size}, reading, r.Now); used > 0 {
		r.Usage = append(r.Usage, Usage{size, used})
		slices.SortFunc(r.Usage, func(a, b Usage) int { return cmp.Compare(a.Size, b.Size) })
	}
}

// Found is one key of a scan.
type Found struct {
	Key     Key
	BanLeft int64 // milliseconds
	Usage   []Usage
}

// FoundIn returns what a Survey's result says of its key.
func FoundIn(key Key, result *Result) Found {
	return Found{key, max(0, result.BannedUntil-result.Clock), result.Usage}
}

// Step receives some keys of a scan, and roughly what share of the scan is done. It must not keep the slice.
type Step func(found []Found, done float64)

// Scanner is a store that can list a zone's keys.
type Scanner interface {
	// Scan surveys every key in steps, none of which holds the store for long. It
	// may meet a key twice, and leaves out those that cannot be read.
	Scan(ctx context.Context, limits *Limits, step Step) error
}
