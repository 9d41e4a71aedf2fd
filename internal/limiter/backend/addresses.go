package backend

import (
	"cmp"
	"net/netip"
	"time"

	"golang.org/x/time/rate"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

// This file keeps the address of a key that has used much, since a store has only its fingerprint.

const (
	// heavyName names the metadata, whose text is spelled like a ban's address. It is a stored format.
	heavyName = "heavy"

	// A node's records take up to one part in heavyShare of max_size.
	heavyShare = 16

	// A node stores at most this many addresses a second, since under a limit of 1 or 2 every key is heavy.
	heavyWrites = 200
)

// HeavyKeys has the addresses that this node has noted. It outlives a config.
type HeavyKeys struct {
	keys   keymap.Map[heavyKey]
	writes *rate.Limiter
	clock  func() int64
}

// heavyKey is noted again after a window, and kept for two, so that it outlasts the usage.
type heavyKey struct {
	address       netip.Prefix
	renewAt, ends int64
}

// note reports whether the address is new, or due again, and may be stored now.
func (h *HeavyKeys) note(key store.Key, address netip.Prefix, window int64, within *Local) bool {
	shard, now := h.keys.Lock(key), h.clock()
	due := shard.Get(key).renewAt <= now && (within.behind == nil || h.writes.AllowN(time.UnixMilli(now), 1))
	if due {
		shard.Put(key, heavyKey{address, now + window, now + 2*window}, 0)
	}
	shard.Unlock()
	if due && h.keys.Budget.Used() > within.MaxBytes/heavyShare {
		var other store.Key
		h.keys.Sample(1, func(key store.Key, _ heavyKey) { other = key })
		h.keys.Delete(other)
	}
	if due {
		within.MakeRoom()
	}
	return due
}

func (h *HeavyKeys) sweep() {
	now := h.clock()
	h.keys.Sweep(func(k heavyKey) bool { return k.ends <= now })
}

// KeepAddress implements Backend.
func (l *Local) KeepAddress(key store.Key, limits *store.Limits, address netip.Prefix) {
	l.Heavy.note(key, address, limits.LongestWindow(), l)
}

// Address implements Backend.
func (l *Local) Address(key store.Key, _ *store.Limits) netip.Prefix {
	return cmp.Or(l.Table.BanRecord(key).Address, l.Heavy.keys.Load(key).address)
}

// KeepAddress implements Backend. No request waits for it.
func (r *Remote) KeepAddress(key store.Key, limits *store.Limits, address netip.Prefix) {
	if window := limits.LongestWindow(); r.Heavy.note(key, address, window, r.Fallback) {
		go func() {
			if _, err := r.metadata(key, limits, store.MetadataOp{Names: []string{heavyName}, Writes: []store.Write{{Text: address.String(), Life: 2 * window}}}); err != nil {
				r.Heavy.keys.Delete(key) // so that a later request tries again
			}
		}()
	}
}

// Address implements Backend.
func (r *Remote) Address(key store.Key, limits *store.Limits) netip.Prefix {
	address := r.Heavy.keys.Load(key).address
	if !address.IsValid() {
		if found, err := r.metadata(key, limits, store.MetadataOp{Names: []string{store.AddressName, heavyName}}); err == nil {
			address, _ = netip.ParsePrefix(cmp.Or(found.Texts...))
		}
	}
	return address
}
