package backend

import (
	"fmt"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// This file lets a key's failures be cleared once in its longest window. An application may
// answer a request with no password with a success status, so only this bounds a password guesser.

const (
	// A shared store keeps the time until which a key is not forgiven again as metadata. These are a stored format.
	forgivenName, forgivenFormat = "forgiven", "v1 %d"

	// A node's own records take up to one part in forgivenShare of max_size. Beyond that no more keys are forgiven.
	forgivenShare = 16
)

// Forgiven has the time until which each key is not forgiven again on this node. It outlives a config.
type Forgiven struct {
	until keymap.Map[int64]
	clock func() int64
}

func (f *Forgiven) sweep() {
	now := f.clock()
	f.until.Sweep(func(until int64) bool { return until <= now })
}

// ClaimForgiveness implements Backend.
func (l *Local) ClaimForgiveness(key store.Key, limits *store.Limits) bool {
	f := l.Forgiven
	shard, now := f.until.Lock(key), f.clock()
	claimed := shard.Get(key) <= now && f.until.Budget.Used() < l.MaxBytes/forgivenShare
	if claimed {
		shard.Put(key, now+limits.LongestWindow(), 0)
	}
	shard.Unlock()
	l.MakeRoom()
	return claimed
}

// ClaimForgiveness implements Backend. The node decides alone if the store fails.
func (r *Remote) ClaimForgiveness(key store.Key, limits *store.Limits) bool {
	found, err := r.metadata(key, limits, store.MetadataOp{Names: []string{forgivenName}, Timed: true})
	if err != nil {
		return r.Fallback.ClaimForgiveness(key, limits)
	}
	var until int64
	_, _ = fmt.Sscanf(found.Texts[0], forgivenFormat, &until)
	if until > found.Clock || r.Forgiven.until.Load(key) > r.clock() {
		return false
	}
	life := limits.LongestWindow()
	written, err := r.metadata(key, limits, store.MetadataOp{
		Names: []string{forgivenName}, Writes: []store.Write{{Text: fmt.Sprintf(forgivenFormat, found.Clock+life), Life: life}},
		Guarded: true, Expected: found.Texts[0],
	})
	if err != nil {
		return r.Fallback.ClaimForgiveness(key, limits)
	}
	return written.OK
}
