package override

import (
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file finds the ranges that are banned. Each is an operator's ban of its own key.

// RangeTarget returns what stands for all the clients in a range, whatever their keys.
func RangeTarget(clients netip.Prefix) Target { return Target{key.OfRange(clients).Digest, clients} }

func (t *Table) indexRanges(snap *snapshot) {
	var ranges *key.Ranges[store.Key]
	for _, p := range snap.pages {
		for digest, o := range p {
			if o.Ban != nil && o.Address.IsValid() && digest == RangeTarget(o.Address).Key {
				if ranges == nil {
					ranges = new(key.Ranges[store.Key])
				}
				ranges.Insert(o.Address, digest)
			}
		}
	}
	t.ranges.Store(ranges)
}

// HasRanges reports whether any range may be banned.
func (t *Table) HasRanges() bool { return t != nil && t.ranges.Load() != nil }

// OfRangeAround returns the longest ban of a range that holds a client, if there is any.
func (t *Table) OfRangeAround(client netip.Addr) InForce {
	return t.OfRangeOver(netip.PrefixFrom(client, client.BitLen()))
}

// OfRangeOver returns the longest ban of a range that holds the whole prefix, if there is any.
func (t *Table) OfRangeOver(clients netip.Prefix) (longest InForce) {
	if t == nil {
		return longest
	}
	if ranges := t.ranges.Load(); ranges != nil {
		for _, digest := range ranges.Over(clients) {
			if o := t.Of(digest); o.Left(o.Ban) > longest.Left(longest.Ban) {
				longest = o
			}
		}
	}
	return longest
}
