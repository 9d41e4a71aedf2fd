package storetest

import (
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const holdLife = 10 * second

// holding runs an operation together with what it does to the holds.
func (tl *timeline) holding(op store.Op, holding store.Holding) *outcome {
	tl.Helper()
	holding.Limits = &store.Limits{
		Zone: tl.limits.Zone + ":.open", Algorithm: tl.limits.Algorithm, MaxEntries: tl.limits.MaxEntries, NoBans: true,
		Windows: []algorithms.Window{{Limit: 1, Size: holdLife}},
	}
	op.Key, op.Limits, op.Holding = tl.key, tl.limits, &holding
	return tl.run(op)
}

func (tl *timeline) takeAndHold(cost int64) *outcome {
	tl.Helper()
	return tl.holding(store.Op{Kind: store.Take, Cost: cost, Amount: cost}, store.Holding{})
}

func (tl *timeline) peekAtHolds() *outcome {
	tl.Helper()
	return tl.holding(store.Op{Kind: store.Take, Cost: 1}, store.Holding{})
}

// close releases the outcome's hold, and corrects its charge by amount.
func (o *outcome) close(amount int64) *outcome {
	o.tl.Helper()
	op := store.Op{Kind: store.Settle, Cost: 1, Amount: amount, Receipt: o.Receipt()}
	if amount == 0 {
		op.Kind = store.Take
	}
	return o.tl.holding(op, store.Holding{Release: o.op.Held(&o.Result), Receipt: o.Holds.Receipt()})
}

func (o *outcome) renew() *outcome {
	o.tl.Helper()
	held := o.op.Held(&o.Result)
	return o.tl.holding(store.Op{Kind: store.Take, Cost: 1}, store.Holding{Release: held, Receipt: o.Holds.Receipt(), Renew: held})
}

func (o *outcome) open() (sum int64) {
	for _, r := range o.Holds.Readings {
		sum += r.Current + r.Previous
	}
	return sum
}

func (o *outcome) holds(want int64) *outcome { o.tl.Helper(); return o.expect("held", o.open(), want) }

func holdTimelines(t *testing.T, h Harness) {
	story := func(name string, tell func(tl *timeline)) { h.story(t, name, bothAlgorithms, []string{"10/1h"}, tell) }

	story("only what is admitted is held", func(tl *timeline) {
		tl.peekAtHolds().used(0).holds(0)
		tl.take(2).admitted()
		tl.takeAndHold(3).admitted().used(5).holds(3)
		tl.takeAndHold(4).admitted().used(9).holds(7)
		tl.takeAndHold(2).refused().used(9).holds(7)
		tl.holding(store.Op{Kind: store.Attempt, Cost: 2, Amount: 2}, store.Holding{}).refused().used(11).holds(7)
		tl.of("another").peekAtHolds().holds(0)
	})
	story("a hold goes with its charge's correction", func(tl *timeline) {
		a, b, c := tl.takeAndHold(3), tl.at(second).takeAndHold(3), tl.at(2*second).takeAndHold(3)
		b.close(-2).used(7).holds(6)
		a.close(0).used(7).holds(3)
		c.close(20).used(27).holds(0)
		if h.Dump(tl.T, tl.limits.Zone+":.open") != "" {
			tl.Error("the holds outlived their charges")
		}
	})
	story("a hold expires, and its charge stays", func(tl *timeline) {
		lost := tl.takeAndHold(3)
		tl.at(holdLife - 1).peekAtHolds().holds(3)
		tl.at(2 * holdLife).takeAndHold(1).used(4).holds(1)
		lost.close(-3).used(1).holds(1)
	})
	story("a renewal is never refused", func(tl *timeline) {
		hold := tl.takeAndHold(10)
		hold.ban(minute).admitted()
		for step := range int64(9) {
			tl.at(step * holdLife / 2)
			hold = hold.renew().used(10).holds(10)
		}
		hold.close(0).holds(0)
	})
	story("a reset forgets the holds", func(tl *timeline) {
		before := tl.takeAndHold(3)
		tl.holding(store.Op{Kind: store.Reset}, store.Holding{})
		tl.takeAndHold(1).used(1).holds(1)
		before.close(-3).used(1).holds(1)
	})

	for _, algorithm := range bothAlgorithms {
		t.Run("no reading takes an open charge for a settled one/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "30/1h")
			tl.take(5)
			var admitted atomic.Int64
			check := func(o *outcome) *outcome {
				o.expect("settled", o.summary().Used-o.open(), 5)
				return o
			}
			parallel(24, func(worker int) {
				cost := int64(1 + worker%2)
				for range 15 {
					tl.clock.Add(1)
					if o := check(tl.takeAndHold(cost)); o.OK {
						admitted.Add(1)
						o.Holds = o.renew().Holds
						check(o.close(-cost))
					}
				}
			})
			tl.peekAtHolds().used(5).holds(0)
			if admitted.Load() < 15 {
				t.Errorf("only %d were admitted", admitted.Load())
			}
		})
	}
}
