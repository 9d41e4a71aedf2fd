package admin

import (
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/override"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

// maxReason is in bytes. Every node holds every reason.
const maxReason = 256

func changeOf(z *zone.Zone, k key.Key) Change {
	return Change{Zone: z.Name, Identity: identity(k), Shared: z.IsShared(), Observing: z.Observe}
}

// saveChange passes a change that has just been made on to the zone, which saves it, and returns
// changeOf, with Unsaved set if a restart would undo the change.
func saveChange(z *zone.Zone, k key.Key) Change {
	c := changeOf(z, k)
	if err := z.Overridden(k.Digest); err != nil {
		c.Unsaved = err.Error()
	}
	return c
}

func reset(z *zone.Zone, k key.Key, _ InspectRequest) (ResetResult, error) {
	wasEmpty := isEmpty(z, k)
	if err := z.Limiter.Reset(k.Digest, z.Limits()); err != nil {
		return ResetResult{}, failf(http.StatusServiceUnavailable, "the key was reset on this node only, not in %s, and any operator's ban stands: %w", z.Store, err)
	}
	z.Reporter.Reset(z.Key.ForLog(k))
	lifted, err := z.Limiter.Overrides.Lift(bansOf(k)...)
	if err != nil {
		return ResetResult{}, failf(http.StatusServiceUnavailable, "the key's usage was reset, but an operator's ban may stand, as %s failed: %w", z.Store, err)
	}
	return ResetResult{saveChange(z, k), true, wasEmpty && lifted == 0}, nil
}

// isEmpty reports whether the store says that a key has no usage and no automatic ban.
func isEmpty(z *zone.Zone, k key.Key) bool {
	used, err := z.Limiter.Survey(k.Digest, z.Limits())
	if err != nil || slices.ContainsFunc(used, func(u store.Usage) bool { return u.Used > 0 }) {
		return false
	}
	standing, err := z.Limiter.Inspect(k.Digest, z.Limits())
	return err == nil && !standing.Banned()
}

func grant(z *zone.Zone, k key.Key, asked GrantRequest) (GrantResult, error) {
	rates, err := asked.rates(z)
	if err != nil {
		return GrantResult{}, err
	}
	lasting, err := asked.check(z, k)
	if err != nil {
		return GrantResult{}, err
	}
	if err := z.Limiter.Overrides.Grant(k.Digest, k.Address(), rates, lasting, asked.Reason); err != nil {
		return GrantResult{}, changeFailed(z, err)
	}
	z.Reporter.Granted(z.Key.ForLog(k), rates, lasting, asked.Reason)
	return GrantResult{saveChange(z, k), Granted{Term{headers.Seconds(lasting), asked.Reason}, rate.FormatAll(rates), asked.Unlimited}}, nil
}

func revoke(z *zone.Zone, k key.Key, _ Selector) (RevokeResult, error) {
	revoked, err := z.Limiter.Overrides.Revoke(k.Digest)
	if err != nil {
		return RevokeResult{}, changeFailed(z, err)
	}
	if !revoked {
		return RevokeResult{changeOf(z, k), false}, nil
	}
	z.Reporter.Revoked(z.Key.ForLog(k))
	return RevokeResult{saveChange(z, k), true}, nil
}

// check returns how many milliseconds a ban or a grant is to last.
func (b BanRequest) check(z *zone.Zone, k key.Key) (lasting int64, err error) {
	switch {
	case b.For == "":
		return 0, failf(http.StatusBadRequest, `"for" is missing; say how long it lasts, as in 24h`)
	case len(b.For) > maxReason:
		return 0, failf(http.StatusBadRequest, `"for" is too long to be a duration; write it as in 24h`)
	case len(b.Reason) > maxReason:
		return 0, failf(http.StatusBadRequest, "the reason is %d bytes long; the most is %d", len(b.Reason), maxReason)
	case z.ExemptsAll(k.Address()):
		return 0, failf(http.StatusBadRequest, "%s is exempt from the zone, so this would have no effect; take it out of exempt first", k)
	}
	lasting, err = rate.ParseDuration(b.For)
	if err != nil {
		return 0, failf(http.StatusBadRequest, "for: %w", err)
	}
	return lasting, nil
}

// rates returns none for a grant that is unlimited.
func (g GrantRequest) rates(z *zone.Zone) (override.Rates, error) {
	switch {
	case g.Unlimited == (len(g.Rates) > 0) || slices.Contains(g.Rates, "unlimited"):
		return nil, failf(http.StatusBadRequest, `give either rates, such as 5000/1m, or "unlimited": true (--unlimited)`)
	case g.Unlimited:
		return nil, nil
	}
	rates, err := z.ReadRates(strings.Join(g.Rates, " "))
	if err != nil {
		return nil, failf(http.StatusBadRequest, "rates: %w", err)
	}
	return rates, nil
}

func changeFailed(z *zone.Zone, err error) error {
	_, inDoubt := errors.AsType[override.InDoubt](err)
	switch {
	case errors.Is(err, override.ErrFull):
		return failf(http.StatusConflict, "%w", err)
	case inDoubt:
		return failf(http.StatusServiceUnavailable, "%s did not confirm the change, which may yet have been made, so try again: %w", z.Store, err)
	}
	return failf(http.StatusServiceUnavailable, "nothing was changed, as %s failed: %w", z.Store, err)
}
