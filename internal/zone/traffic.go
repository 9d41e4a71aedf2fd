package zone

import (
	"fmt"
	"net/http"
	"net/netip"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

// This file warns of the mistakes that only requests reveal, once for each config.

const (
	// A proxy is warned of once it has sent so many requests.
	forwardedRequests = 5

	// A key is warned of once it has been missing so many times for each time that it was there.
	missingOdds = 20
)

// traffic is what a zone has seen under one config.
type traffic struct {
	readsAddress bool
	forwarded    atomic.Int64

	decidedBefore    int64
	missing, skipped atomic.Int64
	warnedMissing    atomic.Bool
}

// sharedRange is what carriers and overlay networks use inside.
var sharedRange = netip.MustParsePrefix("100.64.0.0/10")

// NotePeer looks for a proxy of the operator's own that Caddy does not trust.
func (z *Zone) NotePeer(r *http.Request) {
	if !z.traffic.readsAddress || z.traffic.forwarded.Load() >= forwardedRequests || r.Header["X-Forwarded-For"] == nil {
		return
	}
	if trusted, _ := caddyhttp.GetVar(r.Context(), caddyhttp.TrustedProxyVarKey).(bool); trusted {
		return
	}
	peer := key.ClientAddress(r)
	if (peer.IsPrivate() || peer.IsLoopback() || sharedRange.Contains(peer)) && z.traffic.forwarded.Add(1) == forwardedRequests {
		z.Logger.Warn(fmt.Sprintf("%s keeps sending X-Forwarded-For and is not trusted, so all its clients have its address; if it is your proxy, "+
			"put the lines `trusted_proxies static %[1]s` and `trusted_proxies_strict` in the global option servers { }", peer))
	}
}

// NoteMissingKey is told of a request without its key, before that is decided or skipped.
func (z *Zone) NoteMissingKey(skipped bool) {
	t := &z.traffic
	z.history.KeyMissing()
	if skipped {
		t.skipped.Add(1)
	}
	missing := t.missing.Add(1)
	if missing%missingOdds != 0 || t.warnedMissing.Load() {
		return
	}
	decided, _ := z.Reporter.Decisions()
	if !skipped {
		decided++ // as this one is about to be
	}
	if present := decided - t.decidedBefore + t.skipped.Load() - missing; present*missingOdds <= missing && !t.warnedMissing.Swap(true) {
		z.Logger.Warn(fmt.Sprintf("the key %s has been missing from nearly all requests, so on_missing_key %s applies to them; "+
			"write `key` with the name that clients really send, or narrow the matcher", z.Key, z.Key.OnMissing))
	}
}
