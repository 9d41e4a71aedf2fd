package admin

import (
	"net/http"
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// maxRangesBody has room for as many ranges as a zone may ban.
const maxRangesBody = 1 << 20

func ban(z *zone.Zone, k key.Key, asked BanRequest) (BanResult, error) {
	return banAll(z, k, asked, z.Limiter.Overrides.Ban, targetOf(k))
}

func banRanges(z *zone.Zone, ranges []netip.Prefix, asked RangesRequest) (BanResult, error) {
	var targets []override.Target
	for _, clients := range ranges {
		if k, err := z.Key.FromAddress(clients.String()); err == nil && z.Key.IsClientAddress() {
			targets = append(targets, targetOf(k)) // as a range, the same client could have two bans
		} else {
			targets = append(targets, override.RangeTarget(z.Key.RangeOf(clients)))
		}
	}
	term := BanRequest{For: asked.For, Reason: asked.Reason}
	if len(ranges) > 1 {
		// A list that is loaded every night must not cut a longer ban short.
		return banAll(z, key.OfRanges(ranges), term, z.Limiter.Overrides.Extend, targets...)
	}
	shown := key.OfRange(targets[0].Address)
	if k, isValue := asValue(z, ranges[0]); isValue {
		targets = append(targets, override.Target{Key: k.Digest, Address: shown.Address()})
	}
	return banAll(z, shown, term, z.Limiter.Overrides.Ban, targets...)
}

func banAll(z *zone.Zone, shown key.Key, asked BanRequest, apply func(int64, string, ...override.Target) error, targets ...override.Target) (BanResult, error) {
	lasting, err := asked.check(z, shown)
	if err != nil {
		return BanResult{}, err
	}
	if err := apply(lasting, asked.Reason, targets...); err != nil {
		return BanResult{}, changeFailed(z, err)
	}
	z.Reporter.OperatorBanned(z.Key.ForLog(shown), lasting, asked.Reason)
	for _, target := range targets {
		z.Limiter.Reconsider(target.Key)
	}
	return BanResult{saveChange(z, shown), Term{headers.Seconds(lasting), asked.Reason}}, nil
}

func targetOf(k key.Key) override.Target { return override.Target{Key: k.Digest, Address: k.Address()} }

// asValue returns the key that has an address as its text, as a zone that is keyed on X-Real-IP would.
func asValue(z *zone.Zone, clients netip.Prefix) (_ key.Key, ok bool) {
	k, err := z.Key.FromValues([]string{clients.Addr().String()})
	return k, err == nil && clients.IsSingleIP() && !k.Address().IsValid()
}

// bansOf returns the targets under which an operator may have banned a key: the key itself and, if it
// has an address, the range of exactly that address.
func bansOf(k key.Key) []override.Target {
	if k.Address().IsValid() {
		return []override.Target{targetOf(k), override.RangeTarget(k.Address())}
	}
	return []override.Target{targetOf(k)}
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
			ranges[i] = clients
		}
		slices.SortFunc(ranges, netip.Prefix.Compare)
		reply, err := handle(z, slices.Compact(ranges), asked)
		if err != nil {
			return err
		}
		return writeJSON(w, reply)
	}
}
