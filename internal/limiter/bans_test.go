package limiter

import (
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

func TestChargesThatALaterZoneMayGiveBackStartNoBanOnAnyNode(t *testing.T) {
	inEveryStore(t, map[string]story{"": {Policy{Ban: hour}, per(2, 24*hour), func(p pair) {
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
