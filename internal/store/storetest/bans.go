package storetest

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// escalate bans the outcome's key for a minute, or for two and then three if it has been banned before.
func (o *outcome) escalate(address netip.Prefix) *outcome {
	o.tl.Helper()
	return o.tl.run(store.Op{
		Kind: store.Ban, Key: o.tl.key, Limits: o.tl.limits, Cost: 1, Amount: o.Now + minute, Receipt: o.Receipt(),
		BanTerms: &store.BanTerms{RepeatEnds: []int64{o.Now + 2*minute, o.Now + 3*minute}, Address: address},
	})
}

func (o *outcome) lasts(want int64) {
	o.tl.Helper()
	o.admitted().expect("the ban", o.BannedUntil-o.Now, want)
}

func repeatBanTimelines(t *testing.T, h Harness) {
	var noAddress netip.Prefix
	h.story(t, "each ban is longer, until the history is a week old", bothAlgorithms, rates("1/1s"), func(tl *timeline) {
		for i, lasting := range []int64{minute, 2 * minute, 3 * minute, 3 * minute} {
			taken := tl.at(int64(i) * 10 * minute).take(1)
			taken.escalate(noAddress).lasts(lasting)
			taken.escalate(noAddress).refused()
		}
		tl.of("another").take(1).escalate(noAddress).lasts(minute)
		tl.at(33*minute + store.HistoryLasts - 1).take(1).escalate(noAddress).lasts(3 * minute)
		tl.at(36*minute + 2*store.HistoryLasts - 1).take(1).escalate(noAddress).lasts(minute)
	})
	h.story(t, "a ban from before a reset counts for nothing", bothAlgorithms, rates("1/1s"), func(tl *timeline) {
		before := tl.take(1)
		tl.reset()
		after := tl.take(1)
		before.escalate(noAddress).refused()
		after.escalate(noAddress).lasts(minute)
	})
	t.Run("of bans from three nodes one begins and is counted", func(t *testing.T) {
		tl := h.start(t, 3, algorithms.Log, "1/1s")
		var began atomic.Int64
		taken := tl.take(1)
		parallel(24, func(int) {
			if tl.take(1); taken.escalate(netip.MustParsePrefix("192.0.2.1/32")).OK {
				began.Add(1)
			}
		})
		taken.expect("the bans that began", began.Load(), 1)
		if !h.Local {
			tl.reads(fmt.Sprintf(`["192.0.2.1/32" "v1 1 %d"]`, epoch+minute+store.HistoryLasts), store.AddressName, store.HistoryName)
		}
		tl.at(minute).take(1).escalate(noAddress).lasts(2 * minute)
	})
}
