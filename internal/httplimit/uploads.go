package httplimit

import (
	"errors"
	"net/http"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is how a request gets the slot of another client's upload that has stalled.

// uploads is shared by all zones, since an upload can outlive a config.
var uploads body.Uploads

var errStalled = errors.New("the upload has stalled, and another client wants its slot")

var byAddress, _ = key.Parse(key.Default, key.Options{IPv4Prefix: key.DefaultIPv4Prefix, IPv6Prefix: key.DefaultIPv6Prefix})

// clientOf tells clients apart by their flow, which may be nil, or else by their address.
func clientOf(r *http.Request, flow *limiter.Flow) store.Key {
	if flow != nil {
		return flow.ID
	}
	k, _ := byAddress.Of(&key.Request{HTTP: r})
	return k.Digest
}

// interrupter returns the function that ends a read of the request's body.
func interrupter(w http.ResponseWriter) func() {
	return func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now()) } // failing that, the next read ends it
}

// take calls the limiter's Take. If the request lacks a slot, another client's stalled upload is cut off.
func (g *Group) take(r *http.Request, asked *limiter.Request) (decision.Decision, *limiter.Reservation) {
	if !asked.Limits.HasSlots || asked.Observing {
		return g.Limiter.Take(r.Context(), asked)
	}
	slots, onWait, stop := body.Slots{Zone: g.Name, Key: asked.Key}, asked.OnWait, func() {}
	if g.MaxWait > 0 {
		asked.OnWait = func() {
			if stop = uploads.Want(slots, clientOf(r, asked.Flow)); onWait != nil {
				onWait()
			}
		}
	}
	d, reserved := g.Limiter.Take(r.Context(), asked)
	if stop(); d.LacksSlot() && d.Waited == 0 && uploads.CutOff(slots, clientOf(r, asked.Flow)) {
		asked.OnWait = onWait
		return g.Limiter.Take(r.Context(), asked)
	}
	return d, reserved
}
