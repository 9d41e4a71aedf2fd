package storetest

import (
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const markLife = 10 * second

// marking runs an operation together with what it does to the marks.
func (tl *timeline) marking(op store.Op, marking store.Marking) *outcome {
	tl.Helper()
	marking.Limits = &store.Limits{
		Zone: tl.limits.Zone + ":.open", Algorithm: tl.limits.Algorithm, MaxEntries: tl.limits.MaxEntries, NoBans: true,
		Windows: []algorithms.Window{{Limit: 1, Size: markLife}},
	}
	op.Key, op.Limits, op.Marking = tl.key, tl.limits, &marking
	return tl.run(op)
}

func (tl *timeline) takeAndMark(cost int64) *outcome {
	tl.Helper()
	return tl.marking(store.Op{Kind: store.Take, Cost: cost, Amount: cost}, store.Marking{})
}

func (tl *timeline) peekAtMarks() *outcome {
	tl.Helper()
	return tl.marking(store.Op{Kind: store.Take, Cost: 1}, store.Marking{})
}

// close releases the outcome's mark, and corrects its charge by amount.
func (o *outcome) close(amount int64) *outcome {
	o.tl.Helper()
	op := store.Op{Kind: store.Settle, Cost: 1, Amount: amount, Receipt: o.Receipt()}
	if amount == 0 {
		op.Kind = store.Take
	}
	return o.tl.marking(op, store.Marking{Release: o.op.Marked(&o.Result), Receipt: o.Marks.Receipt()})
}

func (o *outcome) renew() *outcome {
	o.tl.Helper()
	marked := o.op.Marked(&o.Result)
	return o.tl.marking(store.Op{Kind: store.Take, Cost: 1}, store.Marking{Release: marked, Receipt: o.Marks.Receipt(), Renew: marked})
}

func (o *outcome) open() (sum int64) {
	for _, r := range o.Marks.Readings {
		sum += r.Current + r.Previous
	}
	return sum
}

func (o *outcome) marked(want int64) *outcome {
	o.tl.Helper()
	return o.expect("marked", o.open(), want)
}

func markTimelines(t *testing.T, h Harness) {
	story := func(name string, tell func(tl *timeline)) { h.story(t, name, bothAlgorithms, []string{"10/1h"}, tell) }

	story("only what is admitted is marked", func(tl *timeline) {
		tl.peekAtMarks().used(0).marked(0)
		tl.take(2).admitted()
		tl.takeAndMark(3).admitted().used(5).marked(3)
		tl.takeAndMark(4).admitted().used(9).marked(7)
		tl.takeAndMark(2).refused().used(9).marked(7)
		tl.marking(store.Op{Kind: store.Attempt, Cost: 2, Amount: 2}, store.Marking{}).refused().used(11).marked(7)
		tl.of("another").peekAtMarks().marked(0)
	})
	story("a mark goes with its charge's correction", func(tl *timeline) {
		a, b, c := tl.takeAndMark(3), tl.at(second).takeAndMark(3), tl.at(2*second).takeAndMark(3)
		b.close(-2).used(7).marked(6)
		a.close(0).used(7).marked(3)
		c.close(20).used(27).marked(0)
		if h.Dump(tl.T, tl.limits.Zone+":.open") != "" {
			tl.Error("the marks outlived their charges")
		}
	})
	story("a mark expires, and its charge stays", func(tl *timeline) {
		lost := tl.takeAndMark(3)
		tl.at(markLife - 1).peekAtMarks().marked(3)
		tl.at(2 * markLife).takeAndMark(1).used(4).marked(1)
		lost.close(-3).used(1).marked(1)
	})
	story("a renewal is never refused", func(tl *timeline) {
		mark := tl.takeAndMark(10)
		mark.ban(minute).admitted()
		for step := range int64(9) {
			tl.at(step * markLife / 2)
			mark = mark.renew().used(10).marked(10)
		}
		mark.close(0).marked(0)
	})
	story("a reset forgets the marks", func(tl *timeline) {
		before := tl.takeAndMark(3)
		tl.marking(store.Op{Kind: store.Reset}, store.Marking{})
		tl.takeAndMark(1).used(1).marked(1)
		before.close(-3).used(1).marked(1)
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
					if o := check(tl.takeAndMark(cost)); o.OK {
						admitted.Add(1)
						o.Marks = o.renew().Marks
						check(o.close(-cost))
					}
				}
			})
			tl.peekAtMarks().used(5).marked(0)
			if admitted.Load() < 15 {
				t.Errorf("only %d were admitted", admitted.Load())
			}
		})
	}
}
