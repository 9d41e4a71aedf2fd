package admin

import (
	"net/http"
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

func unban(z *zone.Zone, k key.Key, _ Selector) (UnbanResult, error) {
	return unbanAll(z, k, []key.Key{k}, bansOf(k))
}

func unbanRanges(z *zone.Zone, ranges []netip.Prefix, _ RangesRequest) (UnbanResult, error) {
	var keys []key.Key
	var bans []override.Target
	for _, clients := range ranges {
		bans = append(bans, override.RangeTarget(z.Key.RangeOf(clients)))
		if k, err := z.Key.FromAddress(clients.String()); err == nil {
			keys, bans = append(keys, k), append(bans, targetOf(k))
		}
	}
	if len(ranges) > 1 {
		return unbanAll(z, key.OfRanges(ranges), keys, bans)
	}
	shown := key.OfRange(z.Key.RangeOf(ranges[0]))
	if k, isValue := asValue(z, ranges[0]); isValue {
		keys, bans = append(keys, k), append(bans, targetOf(k))
	} else if len(keys) == 1 && z.Key.IsClientAddress() {
		shown = keys[0]
	}
	return unbanAll(z, shown, keys, bans)
}

// unbanAll lifts some operators' bans, and the automatic ones of some keys.
func unbanAll(z *zone.Zone, shown key.Key, keys []key.Key, bans []override.Target) (UnbanResult, error) {
	lifted, err := z.Limiter.Overrides.Lift(bans...)
	if err != nil {
		return UnbanResult{}, changeFailed(z, err)
	}
	automatic, err := liftAutomatic(z, keys)
	if err != nil {
		return UnbanResult{}, failf(http.StatusServiceUnavailable, "an automatic ban may stand, as %s failed: %w", z.Store, err)
	}
	_, refusedFor, _ := refusedOf(keys, func(k store.Key) (decision.Decision, error) { // it is only a hint
		return z.Limiter.Standing(&limiter.Request{Key: k, Limits: z.Limits()})
	})
	result := UnbanResult{Change: changeOf(z, shown), Lifted: lifted > 0 || automatic, RefusedFor: headers.Seconds(refusedFor)}
	if result.Lifted {
		z.Reporter.Unbanned(z.Key.ForLog(shown))
		result.Change = saveChange(z, shown)
	}
	if wider := z.Limiter.Overrides.OfRangeOver(shown.Address()); wider.Ban != nil {
		result.BannedRange = wider.Address.String()
	}
	return result, nil
}

// liftAutomatic reports whether it has lifted any ban.
func liftAutomatic(z *zone.Zone, keys []key.Key) (bool, error) {
	if !z.HasBans() {
		return false, nil
	}
	refused, _, err := refusedOf(keys, func(k store.Key) (decision.Decision, error) { return z.Limiter.Inspect(k, z.Limits()) })
	if err != nil || len(refused) == 0 {
		return false, err
	}
	return pardonAndUnban(z, refused)
}

// refusedOf calls read for each key. It returns the keys that are refused for a finite time, and the
// longest of their waits.
func refusedOf(keys []key.Key, read func(store.Key) (decision.Decision, error)) (refused []key.Key, wait int64, err error) {
	standings, err := mapInParallel(keys, func(k key.Key) (decision.Decision, error) { return read(k.Digest) })
	for i, d := range standings {
		if d.Outcome == decision.Refused && d.Wait() != algorithms.Never {
			refused, wait = append(refused, keys[i]), max(wait, d.Wait())
		}
	}
	return refused, wait, err
}

// shortestPardon is in milliseconds. It covers windows that only a key's requests or its grant bring.
const shortestPardon = 24 * 60 * 60 * 1000

// pardonAndUnban pardons first, or a key's next request would bring its ban back.
func pardonAndUnban(z *zone.Zone, keys []key.Key) (bool, error) {
	longest := z.Limits().LongestWindow()
	for _, size := range z.Sizes() {
		if size != store.Concurrent {
			longest = max(longest, size)
		}
	}
	var targets []override.Target
	for _, k := range keys {
		targets = append(targets, override.Target{Key: k.Digest})
	}
	if err := z.Limiter.Overrides.Pardon(max(2*longest, shortestPardon), targets...); err != nil {
		return false, err
	}
	wereBanned, err := mapInParallel(keys, func(k key.Key) (bool, error) { return z.Limiter.Unban(k.Digest, z.Limits()) })
	return slices.Contains(wereBanned, true), err
}
