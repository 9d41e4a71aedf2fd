package storetest

import (
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// lateTimelines are the operations by which a node writes back what it has decided alone.
func lateTimelines(t *testing.T, h Harness) {
	charge := func(tl *timeline, amount, age int64) *outcome {
		tl.Helper()
		return tl.run(store.Op{Kind: store.Settle, Key: tl.key, Limits: tl.limits, Cost: 1, Amount: amount, Terms: store.Terms{Life: -age}})
	}
	log := []algorithms.Algorithm{algorithms.Log}
	h.story(t, "a charge that is dated back expires as if it had come then", log, rates("10/1h"), func(tl *timeline) {
		charge(tl.at(30*minute), 12, 20*minute).used(12)
		tl.at(70*minute - 1).peek().used(12)
		tl.at(70 * minute).peek().used(0)
	})
	h.story(t, "a charge goes no further back than the newest entry", log, rates("10/1h"), func(tl *timeline) {
		tl.at(25 * minute).take(1)
		charge(tl.at(30*minute), 3, 20*minute).used(4)
		tl.at(85*minute - 1).peek().used(4)
		tl.at(85 * minute).peek().used(0)
	})
	h.story(t, "a ban with no receipt counts from now, and escalates", bothAlgorithms, rates("1/1s"), func(tl *timeline) {
		ban := func() *outcome {
			return tl.run(store.Op{Kind: store.Ban, Key: tl.key, Limits: tl.limits, Cost: 1, Amount: minute, BanTerms: &store.BanTerms{RepeatEnds: []int64{2 * minute}}})
		}
		tl.at(5 * minute)
		ban().lasts(minute)
		ban().refused()
		tl.take(1).refused()
		tl.at(10 * minute)
		ban().lasts(2 * minute)
	})
	h.story(t, "an admission tells what is pending if it is asked to", bothAlgorithms, rates("10/1h"), func(tl *timeline) {
		tl.takeTracked(store.Take, 3).admitted().pending()
		always := &store.Tracking{InFlight: store.InFlight{ID: 1, Amount: 2}, Life: recordLife, ReadAlways: true}
		tl.run(store.Op{Key: tl.key, Limits: tl.limits, Cost: 2, Amount: 2, Tracking: always}).admitted().used(5).pending(5)
	})
}
