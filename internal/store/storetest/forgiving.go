package storetest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (tl *timeline) forgive() *outcome {
	tl.Helper()
	return tl.track(store.Op{Kind: store.Forgive, Cost: 1}, store.InFlight{})
}

func forgivingTimelines(t *testing.T, h Harness) {
	h.story(t, "a key with nothing pending is forgotten", bothAlgorithms, rates("5/1m", "9/1h"), func(tl *timeline) {
		tl.forgive().used(0)
		tl.passes(4, 4)
		tl.at(second).forgive().used(0)
		if dump := h.Dump(tl.T, tl.limits.Zone); dump != "" {
			tl.Errorf("the store keeps %q", dump)
		}
		tl.passes(5, 6)
	})
	h.story(t, "lifting a ban leaves the usage", bothAlgorithms, rates("5/1m"), func(tl *timeline) {
		unban := func() bool { return tl.do(store.Unban, 1, 0, nil).OK }
		tl.take(3).ban(hour)
		if !unban() || unban() {
			tl.Error("the ban was not lifted just once")
		}
		tl.passes(2, 3)
		tl.peek().ban(hour)
		if tl.at(3 * minute); !unban() || h.Dump(tl.T, tl.limits.Zone) != "" {
			tl.Error("a key with nothing but its ban is not forgotten")
		}
	})
	h.story(t, "a ban stays", bothAlgorithms, rates("5/1m"), func(tl *timeline) {
		tl.take(5).ban(hour)
		tl.forgive().used(0)
		tl.surveys("[] 3600000")
	})
	h.story(t, "an in-flight record that has expired or is from before a reset spares nothing", bothAlgorithms, rates("9/1h"), func(tl *timeline) {
		tl.takeTracked(store.Take, 2)
		tl.reset()
		tl.takeTracked(store.Take, 3)
		tl.at(recordLife).take(4)
		tl.forgive().used(0)
	})
	h.story(t, "a pending charge stays in a calendar window", logOnly, rates("9/calendar-day"), func(tl *timeline) {
		tl.at(hour).take(4)
		pending := tl.takeTracked(store.Take, 2)
		tl.forgive().used(2)
		pending.close(-2).used(0)
	})
	h.story(t, "a pending charge stays in a counter's last bucket", []algorithms.Algorithm{algorithms.Counter}, rates("99/1m"), func(tl *timeline) {
		tl.at(59 * second).take(30)
		pending := tl.takeTracked(store.Take, 6)
		tl.at(minute).take(7)
		tl.forgive().used(6)
		pending.close(-6).used(0)
	})
	h.story(t, "pending charges stay wherever they are, and can be given back", bothAlgorithms, rates("9999/1m", "9999/1h"), func(tl *timeline) {
		random := rand.New(rand.NewPCG(7, 7))
		var pending []*outcome
		var now, settled, stillPending int64
		for range 600 {
			now += random.Int64N(3) * 8
			tl.at(now)
			switch cost, step := 1+random.Int64N(4), random.IntN(40); {
			case step == 0:
				settled = 0
				tl.forgive()
			case step < 20:
				settled += tl.take(cost).op.Amount
			case step < 30 || len(pending) == 0:
				pending, stillPending = append(pending, tl.takeTracked(store.Take, cost)), stillPending+cost
			default:
				i := random.IntN(len(pending))
				stillPending -= pending[i].op.Amount
				pending[i].close(-pending[i].op.Amount)
				pending = slices.Delete(pending, i, i+1)
			}
			tl.peek().used(settled + stillPending)
		}
	})
	h.story(t, "a charge that is made beside it is spared", bothAlgorithms, rates("999/1h"), func(tl *timeline) {
		parallel(16, func(worker int) {
			for range 5 {
				if worker%2 == 0 {
					tl.takeTracked(store.Take, 1)
				} else {
					tl.forgive()
				}
			}
		})
		tl.peek().used(40)
	})
}
