package storetest

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const recordLife = 10 * second

func (tl *timeline) track(op store.Op, record store.InFlight) *outcome {
	tl.Helper()
	op.Key, op.Limits, op.Tracking = tl.key, tl.limits, &store.Tracking{InFlight: record, Life: recordLife, Read: true}
	return tl.run(op)
}

func (tl *timeline) takeTracked(kind store.Kind, cost int64) *outcome {
	tl.Helper()
	return tl.track(store.Op{Kind: kind, Cost: cost, Amount: cost}, store.InFlight{ID: rand.Uint64() | 1, Amount: cost})
}

// peekPending asks for more than can fit, since only a refusal reads the records.
func (tl *timeline) peekPending() *outcome {
	tl.Helper()
	return tl.track(store.Op{Kind: store.Take, Cost: algorithms.MaxUsage}, store.InFlight{})
}

// correct changes the outcome's charge by amount, and sets its in-flight record to pending.
func (o *outcome) correct(amount, pending int64) *outcome {
	o.tl.Helper()
	op := store.Op{Kind: store.Settle, Cost: algorithms.MaxUsage, Amount: amount, Receipt: o.Receipt()}
	if amount == 0 {
		op.Kind = store.Take
	}
	return o.tl.track(op, store.InFlight{ID: o.op.Tracking.ID, Amount: pending, Generation: o.Generation, Time: o.Now})
}

func (o *outcome) close(amount int64) *outcome { o.tl.Helper(); return o.correct(amount, 0) }

func (o *outcome) renew() *outcome { o.tl.Helper(); return o.correct(0, o.op.Amount) }

// pending checks what is pending in each window.
func (o *outcome) pending(want ...int64) {
	o.tl.Helper()
	if !slices.Equal(o.Pending, want) {
		o.tl.Errorf("at %d ms, %v is pending; want %v", o.Clock-epoch, o.Pending, want)
	}
}

func inFlightTimelines(t *testing.T, h Harness) {
	story := func(name string, tell func(tl *timeline)) { h.story(t, name, bothAlgorithms, []string{"10/1h"}, tell) }

	story("only what is admitted is tracked", func(tl *timeline) {
		tl.peekPending().used(0).pending(0)
		tl.take(2).admitted()
		tl.takeTracked(store.Take, 3).admitted().used(5)
		tl.takeTracked(store.Attempt, 4).admitted().used(9)
		tl.takeTracked(store.Take, 2).refused().used(9).pending(7)
		tl.takeTracked(store.Attempt, 2).refused().used(11).pending(7)
		tl.of("another").peekPending().pending(0)
	})
	story("an in-flight record goes with its charge's correction", func(tl *timeline) {
		a, b, c := tl.takeTracked(store.Take, 3), tl.at(second).takeTracked(store.Take, 3), tl.takeTracked(store.Take, 3)
		b.close(-2).used(7).pending(6)
		a.close(0).used(7).pending(3)
		a.close(0).pending(3)
		c.correct(10, 13).used(17).pending(13)
		c.close(10).used(27).pending(0)
		if h.Dump(tl.T, tl.limits.Zone+store.InFlightSuffix) != "" {
			tl.Error("the records outlived their charges")
		}
	})
	story("an in-flight record expires, and its charge stays", func(tl *timeline) {
		lost := tl.takeTracked(store.Take, 3)
		tl.at(recordLife - 1).peekPending().pending(3)
		tl.at(recordLife).peekPending().used(3).pending(0)
		tl.takeTracked(store.Take, 1).close(0).used(4).pending(0)
		if h.Dump(tl.T, tl.limits.Zone+store.InFlightSuffix) != "" {
			tl.Error("the record is still stored")
		}
		lost.renew().pending(3)
	})
	story("a renewal is never refused", func(tl *timeline) {
		running := tl.takeTracked(store.Take, 10)
		running.ban(minute).admitted()
		for step := range int64(9) {
			tl.at(step * recordLife / 2)
			running.renew().used(10).pending(10)
		}
		running.close(0).pending(0)
	})
	story("an in-flight record from before a reset does not count", func(tl *timeline) {
		before := tl.takeTracked(store.Take, 3)
		tl.reset()
		tl.takeTracked(store.Take, 1)
		tl.peekPending().pending(1)
		before.renew().used(1).pending(1)
	})
	h.story(t, "an in-flight record leaves each window with its charge", []algorithms.Algorithm{algorithms.Log}, []string{"10/1s", "10/1h"}, func(tl *timeline) {
		tl.takeTracked(store.Take, 4)
		tl.at(second-1).peekPending().pending(4, 4)
		tl.at(second).peekPending().pending(0, 4)
	})
	h.story(t, "even a charge whose time was rounded up", []algorithms.Algorithm{algorithms.Log}, []string{"10/1s"}, func(tl *timeline) {
		tl.limits.MaxEntries = 2
		tl.at(1).takeTracked(store.Take, 4)
		tl.at(1499).peekPending().used(4).pending(4)
		tl.at(1500).peekPending().used(0).pending(0)
	})
	h.story(t, "and fades with it", []algorithms.Algorithm{algorithms.Counter}, []string{"10/1s", "10/1h"}, func(tl *timeline) {
		tl.at(second-1).takeTracked(store.Take, 4)
		tl.at(1500).peekPending().pending(2, 4)
		tl.at(2000).peekPending().pending(0, 4)
	})

	for _, algorithm := range bothAlgorithms {
		t.Run("no reading takes a pending charge for settled/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "30/1h")
			tl.take(5)
			// A store may count the records of takes that ran in the same step, just after the reading.
			check := func(o *outcome) {
				if len(o.Pending) != 1 || o.summary().Used-o.Pending[0] > 5 {
					t.Errorf("5 have settled, but the result is %+v", o.Result)
				}
			}
			parallel(24, func(worker int) {
				cost := int64(1 + worker%2)
				for range 15 {
					tl.clock.Add(1)
					if o := tl.takeTracked(store.Take, cost); o.OK {
						check(o.renew())
						check(o.close(-cost))
					} else {
						check(o)
					}
				}
			})
			tl.peekPending().used(5).pending(0)
		})
	}
}
