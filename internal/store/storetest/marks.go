package storetest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const markLife = 10 * second

func (tl *timeline) marking(op store.Op, mark store.InFlight) *outcome {
	tl.Helper()
	op.Key, op.Limits, op.Tracking = tl.key, tl.limits, &store.Tracking{InFlight: mark, Life: markLife, Read: true}
	return tl.run(op)
}

func (tl *timeline) takeAndMark(kind store.Kind, cost int64) *outcome {
	tl.Helper()
	return tl.marking(store.Op{Kind: kind, Cost: cost, Amount: cost}, store.InFlight{ID: rand.Uint64() | 1, Amount: cost})
}

// peekAtMarks asks for more than can fit, since only a refusal reads them.
func (tl *timeline) peekAtMarks() *outcome {
	tl.Helper()
	return tl.marking(store.Op{Kind: store.Take, Cost: algorithms.MaxUsage}, store.InFlight{})
}

// correct changes the outcome's charge by amount, and leaves open of it marked.
func (o *outcome) correct(amount, open int64) *outcome {
	o.tl.Helper()
	op := store.Op{Kind: store.Settle, Cost: algorithms.MaxUsage, Amount: amount, Receipt: o.Receipt()}
	if amount == 0 {
		op.Kind = store.Take
	}
	return o.tl.marking(op, store.InFlight{ID: o.op.Tracking.ID, Amount: open, Generation: o.Generation, Time: o.Now})
}

func (o *outcome) close(amount int64) *outcome { o.tl.Helper(); return o.correct(amount, 0) }

func (o *outcome) renew() *outcome { o.tl.Helper(); return o.correct(0, o.op.Amount) }

// marked checks what is open in each window.
func (o *outcome) marked(want ...int64) {
	o.tl.Helper()
	if !slices.Equal(o.Pending, want) {
		o.tl.Errorf("at %d ms, %v is open; want %v", o.Clock-epoch, o.Pending, want)
	}
}

func markTimelines(t *testing.T, h Harness) {
	story := func(name string, tell func(tl *timeline)) { h.story(t, name, bothAlgorithms, []string{"10/1h"}, tell) }

	story("only what is admitted is marked", func(tl *timeline) {
		tl.peekAtMarks().used(0).marked(0)
		tl.take(2).admitted()
		tl.takeAndMark(store.Take, 3).admitted().used(5)
		tl.takeAndMark(store.Attempt, 4).admitted().used(9)
		tl.takeAndMark(store.Take, 2).refused().used(9).marked(7)
		tl.takeAndMark(store.Attempt, 2).refused().used(11).marked(7)
		tl.of("another").peekAtMarks().marked(0)
	})
	story("a mark goes with its charge's correction", func(tl *timeline) {
		a, b, c := tl.takeAndMark(store.Take, 3), tl.at(second).takeAndMark(store.Take, 3), tl.takeAndMark(store.Take, 3)
		b.close(-2).used(7).marked(6)
		a.close(0).used(7).marked(3)
		a.close(0).marked(3)
		c.correct(10, 13).used(17).marked(13)
		c.close(10).used(27).marked(0)
		if h.Dump(tl.T, tl.limits.Zone+store.InFlightSuffix) != "" {
			tl.Error("the marks outlived their charges")
		}
	})
	story("a mark expires, and its charge stays", func(tl *timeline) {
		lost := tl.takeAndMark(store.Take, 3)
		tl.at(markLife - 1).peekAtMarks().marked(3)
		tl.at(markLife).peekAtMarks().used(3).marked(0)
		tl.takeAndMark(store.Take, 1).close(0).used(4).marked(0)
		if h.Dump(tl.T, tl.limits.Zone+store.InFlightSuffix) != "" {
			tl.Error("the mark is still stored")
		}
		lost.renew().marked(3)
	})
	story("a renewal is never refused", func(tl *timeline) {
		open := tl.takeAndMark(store.Take, 10)
		open.ban(minute).admitted()
		for step := range int64(9) {
			tl.at(step * markLife / 2)
			open.renew().used(10).marked(10)
		}
		open.close(0).marked(0)
	})
	story("a mark from before a reset does not count", func(tl *timeline) {
		before := tl.takeAndMark(store.Take, 3)
		tl.reset()
		tl.takeAndMark(store.Take, 1)
		tl.peekAtMarks().marked(1)
		before.renew().used(1).marked(1)
	})
	h.story(t, "a mark leaves each window with its charge", []algorithms.Algorithm{algorithms.Log}, []string{"10/1s", "10/1h"}, func(tl *timeline) {
		tl.takeAndMark(store.Take, 4)
		tl.at(second-1).peekAtMarks().marked(4, 4)
		tl.at(second).peekAtMarks().marked(0, 4)
	})
	h.story(t, "even one whose time was rounded up", []algorithms.Algorithm{algorithms.Log}, []string{"10/1s"}, func(tl *timeline) {
		tl.limits.MaxEntries = 2
		tl.at(1).takeAndMark(store.Take, 4)
		tl.at(1499).peekAtMarks().used(4).marked(4)
		tl.at(1500).peekAtMarks().used(0).marked(0)
	})
	h.story(t, "and fades with it", []algorithms.Algorithm{algorithms.Counter}, []string{"10/1s", "10/1h"}, func(tl *timeline) {
		tl.at(second-1).takeAndMark(store.Take, 4)
		tl.at(1500).peekAtMarks().marked(2, 4)
		tl.at(2000).peekAtMarks().marked(0, 4)
	})

	for _, algorithm := range bothAlgorithms {
		t.Run("no reading takes an open charge for a settled one/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "30/1h")
			tl.take(5)
			// A store may count the marks of takes that ran in the same step, just after the reading.
			check := func(o *outcome) {
				if len(o.Pending) != 1 || o.summary().Used-o.Pending[0] > 5 {
					t.Errorf("5 have settled, but the result is %+v", o.Result)
				}
			}
			parallel(24, func(worker int) {
				cost := int64(1 + worker%2)
				for range 15 {
					tl.clock.Add(1)
					if o := tl.takeAndMark(store.Take, cost); o.OK {
						check(o.renew())
						check(o.close(-cost))
					} else {
						check(o)
					}
				}
			})
			tl.peekAtMarks().used(5).marked(0)
		})
	}
}
