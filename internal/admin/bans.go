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

// maxRangesBody has room for as many ranges as a zone may ban.
const maxRangesBody = 1 << 20

func ban(z *zone.Zone, k key.Key, asked BanRequest) (BanResult, error) {
	return banAll(z, k, asked, override.Target{Key: k.Digest, Address: k.Address()})
}

func banRanges(z *zone.Zone, ranges []netip.Prefix, asked RangesRequest) (BanResult, error) {
	return banAll(z, key.OfRanges(ranges), BanRequest{For: asked.For, Reason: asked.Reason}, rangeTargets(ranges)...)
}

func banAll(z *zone.Zone, shown key.Key, asked BanRequest, targets ...override.Target) (BanResult, error) {
	lasting, err := asked.check(z, shown)
	if err != nil {
		return BanResult{}, err
	}
	if err := z.Limiter.Overrides.Ban(lasting, asked.Reason, targets...); err != nil {
		return BanResult{}, notTaken(z, err)
	}
	z.Reporter.OperatorBanned(z.Key.ForLog(shown), lasting, asked.Reason)
	return BanResult{changed(z, shown), Term{headers.Seconds(lasting), asked.Reason}}, nil
}

func rangeTargets(ranges []netip.Prefix) (targets []override.Target) {
	for _, clients := range ranges {
		targets = append(targets, override.RangeTarget(clients))
	}
	return targets
}

// bansOf returns the operators' bans that name a key: its own, and that of just its address.
func bansOf(k key.Key) []override.Target {
	targets := []override.Target{{Key: k.Digest}}
	if k.Address().IsValid() {
		targets = append(targets, override.RangeTarget(k.Address()))
	}
	return targets
}

func unban(z *zone.Zone, k key.Key, _ Selector) (UnbanResult, error) {
	lifted, err := z.Limiter.Overrides.Lift(bansOf(k)...)
	if err != nil {
		return UnbanResult{}, notTaken(z, err)
	}
	automatic, err := liftAutomatic(z, k, lifted > 0)
	if err != nil {
		return UnbanResult{}, failf(http.StatusServiceUnavailable, "an automatic ban may stand, as %s failed: %w", z.Store, err)
	}
	if automatic {
		lifted++
	}
	result := unbanned(z, k, lifted)
	if d, err := z.Limiter.Standing(&limiter.Request{Key: k.Digest, Limits: z.Limits()}); err == nil && d.Outcome == decision.Refused && d.Wait() != algorithms.Never {
		result.RefusedFor = headers.Seconds(d.Wait())
	}
	return result, nil
}

// liftAutomatic pardons first, or the key's next request would bring its ban back.
func liftAutomatic(z *zone.Zone, k key.Key, wasBanned bool) (lifted bool, err error) {
	if !z.HasBans() {
		return false, nil
	}
	d, err := z.Limiter.Inspect(k.Digest, z.Limits())
	if err != nil || !d.Banned() && !wasBanned {
		return false, err
	}
	longest := z.Limits().LongestWindow()
	for _, size := range z.Sizes() {
		if size != store.Concurrent {
			longest = max(longest, size)
		}
	}
	if err := z.Limiter.Overrides.Pardon(k.Digest, max(2*longest, shortestPardon)); err != nil {
		return false, err
	}
	return z.Limiter.Unban(k.Digest, z.Limits())
}

// shortestPardon is in milliseconds. It covers windows that only a key's requests or its grant bring.
const shortestPardon = 24 * 60 * 60 * 1000

func unbanRanges(z *zone.Zone, ranges []netip.Prefix, _ RangesRequest) (UnbanResult, error) {
	if k, err := z.Key.FromAddress(ranges[0].String()); len(ranges) == 1 && err == nil && k.Address() == ranges[0] {
		return unban(z, k, Selector{})
	}
	lifted, err := z.Limiter.Overrides.Lift(rangeTargets(ranges)...)
	if err != nil {
		return UnbanResult{}, notTaken(z, err)
	}
	return unbanned(z, key.OfRanges(ranges), lifted), nil
}

func unbanned(z *zone.Zone, k key.Key, lifted int) UnbanResult {
	result := UnbanResult{Change: changeOf(z, k), Lifted: lifted}
	if lifted > 0 {
		z.Reporter.Unbanned(z.Key.ForLog(k))
		result.Change = changed(z, k)
	}
	if wider := z.Limiter.Overrides.OfRangeOver(k.Address()); wider.Ban != nil {
		result.BannedRange = wider.Address.String()
	}
	return result
}

// withRanges gives handle the ranges in the request's body, once each, and serves its reply.
func withRanges[Reply any](handle func(*zone.Zone, []netip.Prefix, RangesRequest) (Reply, error)) zoneHandler {
	return func(w http.ResponseWriter, r *http.Request, z *zone.Zone) error {
		var asked RangesRequest
		if err := readJSON(w, r, maxRangesBody, &asked, `{"ranges": ["198.51.100.0/24"]}, and for a ban "for": "24h" and optionally "reason"`); err != nil {
			return err
		}
		if len(asked.Ranges) == 0 {
			return failf(http.StatusBadRequest, `"ranges" is missing or empty`)
		}
		ranges := make([]netip.Prefix, len(asked.Ranges))
		for i, text := range asked.Ranges {
			clients, err := key.ParseBannable(text)
			if err != nil {
				return failf(http.StatusBadRequest, "%w", err)
			}
			ranges[i] = z.Key.RangeOf(clients)
		}
		slices.SortFunc(ranges, netip.Prefix.Compare)
		reply, err := handle(z, slices.Compact(ranges), asked)
		if err != nil {
			return err
		}
		return writeJSON(w, reply)
	}
}
