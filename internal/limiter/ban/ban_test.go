package ban

import (
	"net/netip"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

const minute, hour = 60_000, fleettest.Hour

// offender is one key in memory, on a clock that the test sets.
type offender struct {
	backend.Local
	now    int64
	limits *store.Limits
}

func newOffender(rates ...algorithms.Window) *offender {
	o := &offender{now: 1_744_934_400_000, limits: store.Limits{MaxEntries: 100}.WithRates(rates)}
	o.Heavy = new(backend.HeavyKeys)
	o.Store = memory.Store{Table: memory.NewTable(func() int64 { return o.now }), MaxBytes: 1 << 20}
	return o
}

var address = netip.MustParsePrefix("192.0.2.1/32")

// send leaves the charge pending if asked to, and bans the key if it is refused.
func (o *offender) send(ds Durations, cost int64, pending bool) decision.Decision {
	c := backend.NewCall(store.Op{Limits: o.limits, Cost: cost, Amount: cost})
	c.Op.Tracking = inflight.Track(o, map[bool]int64{true: cost}[pending], false, true)
	return ds.Start(c, o.Take(c), address)
}

func TestHowLongABanLasts(t *testing.T) {
	for name, c := range map[string]struct {
		rate algorithms.Window
		cost int64
		want int64
	}{
		"its duration":                        {algorithms.Window{Limit: 1, Size: 1000}, 1, minute},
		"or a sliding window's longer wait":   {algorithms.Window{Limit: 1, Size: hour}, 1, hour},
		"but not a calendar window's":         {algorithms.Window{Limit: 1, Size: calendar.Day}, 1, minute},
		"and none for a cost that never fits": {algorithms.Window{Limit: 1, Size: 1000}, 2, 0},
	} {
		o := newOffender(c.rate)
		o.send(Durations{minute}, 1, false)
		d := o.send(Durations{minute}, c.cost, false)
		if kept := o.Address(store.Key{}, o.limits) == address; d.BanLeft != c.want || d.BanBegan != (c.want > 0) || kept != d.BanBegan {
			t.Errorf("%s: got %+v, with the address kept: %t", name, d, kept)
		}
	}
}

func TestPendingChargesNeitherStartABanNorLengthenIt(t *testing.T) {
	o, ds := newOffender(algorithms.Window{Limit: 4, Size: hour}), Durations{1000}
	o.send(ds, 2, false)
	o.now += 10 * minute
	o.send(ds, 2, true)
	if d := o.send(ds, 2, false); d.Outcome != decision.Busy || d.Banned() {
		t.Errorf("a cost that fits without them: %+v", d)
	}
	if d := o.send(ds, 3, false); d.BanLeft != 50*minute {
		t.Errorf("one that must wait for the settled charge: %+v", d)
	}
}
