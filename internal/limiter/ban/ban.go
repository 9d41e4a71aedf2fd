// Package ban starts the automatic ban of a key that is over its limit.
package ban

import (
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Durations are the milliseconds of a key's first ban, its second, and so on. The last repeats.
type Durations []int64

// Start bans the key of a call that d refuses, in the backend that refused it, and returns
// d with the ban. The ban lasts for its duration, or until the key's settled usage leaves room,
// whichever is longer. If the store fails, d stands as it is, and the ban begins once it is back.
//
// The address may be the zero Prefix.
func (ds Durations) Start(refused *backend.Call, d decision.Decision, address netip.Prefix) decision.Decision {
	if refused.RanOn == nil || d.Outcome != decision.Refused || d.Banned() || d.Wait() == algorithms.Never {
		return d
	}
	take, result := &refused.Op, &refused.Result
	if refused.RanOn.InDoubt(take.Key) || refused.LeaveBanToStore(address) {
		return d
	}
	ends, roomAt := make([]int64, len(ds)), settledRoomAt(refused)
	for i, duration := range ds {
		ends[i] = max(result.Now+duration, roomAt)
	}
	c := backend.NewCall(store.Op{
		Kind: store.Ban, Key: take.Key, Limits: take.Limits, Cost: take.Cost, Receipt: result.Receipt(),
		Amount: ends[0], BanTerms: &store.BanTerms{RepeatEnds: ends[1:], Address: address},
	})
	defer c.Free()
	if c.Correct(refused.RanOn) != nil {
		if remote, shared := refused.RanOn.(*backend.Remote); shared {
			remote.ExpectBan(take.Key, ends[0]-result.Clock)
		}
		return d
	}
	d.BanBegan = c.Result.OK
	return d.WithBan(c.Result.BannedUntil, result.Clock)
}

// settledRoomAt returns when settled usage leaves the sliding windows room for a refused
// call, or 0 if that is unknown. A calendar window's wait could outlast an upgrade by weeks.
//
// With charges pending, it asks about limits raised by the pending amounts. This assumes that
// the pending charges are the newest. If they are not, the wait comes out short.
func settledRoomAt(refused *backend.Call) (at int64) {
	pending, settled := refused.Pending(), refused
	if pending != (inflight.Pending{}) {
		raised := *refused.Op.Limits
		raised.Windows = slices.Clone(raised.Windows)
		for i := range raised.Windows {
			raised.Windows[i].Limit += min(pending[i], refused.Result.Status(&refused.Op, i).Used)
		}
		settled = backend.NewCall(store.Op{Kind: store.Take, Key: refused.Op.Key, Limits: &raised, Cost: refused.Op.Cost})
		defer settled.Free()
		if settled.Run(refused.RanOn) != nil {
			return 0
		}
	}
	for i, w := range refused.Op.Limits.Windows {
		// A window that only pending charges fill may have got more of them since.
		if pending.OverLimit(&refused.Op, &refused.Result, i) && !calendar.IsSize(w.Size) {
			at = max(at, settled.Result.Clock+settled.Result.Status(&settled.Op, i).Wait)
		}
	}
	return at
}
