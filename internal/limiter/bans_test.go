package limiter

import (
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

func TestARepeatBanIsLongerWhicheverCallIsLate(t *testing.T) {
	stories := map[string]queueStory{}
	for late := range int64(4) {
		for fate, p := range map[string]fleettest.Network{"is lost": {Lost: fleettest.ErrLost}, "is never sent": {Unsent: shared.Unsent{Cause: shared.ErrBusy}}} {
			stories[fmt.Sprint("call ", late+1, " ", fate)] = queueStory{Policy{Bans: []int64{60_000, hour, 24 * hour}}, per(1, 1000), func(w *waitingRoom) {
				expect(w.T, w.passes(w.a, 1, 2), decision.Refused, 60_000)
				for _, lasting := range []int64{hour, 24 * hour} {
					time.Sleep(2 * time.Hour)
					w.passes(w.a, 1, 1)
					var calls atomic.Int64
					w.a.OverEach(func(*store.Op) fleettest.Network {
						return map[bool]fleettest.Network{true: p}[calls.Add(1) == late+1]
					})
					w.passes(w.a, 0, 1)
					w.a.Over(fleettest.Network{})
					expect(w.T, w.send(w.b, 1), decision.Refused, lasting)
				}
			}}
		}
	}
	tellOfQueues(t, []string{"redis", "postgres"}, stories)
}

func TestChargesThatALaterZoneMayGiveBackStartNoBanOnAnyNode(t *testing.T) {
	inEveryStore(t, map[string]story{"": {Policy{Bans: []int64{hour}}, per(2, 24*hour), func(p pair) {
		p.a.refundable, p.b.refundable = true, true
		first, second := p.a.take(1), p.a.take(1)
		expect(p.T, p.b.take(1), decision.Busy, 1000)
		first.Cancel()
		second.Close()
		p.standing(1, 0)
		p.b.take(1).Close()
		if d := p.a.take(1); !d.BanBegan {
			p.Errorf("once they stand: %+v", d.Decision)
		}
	}}})
}
