package storetest

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (tl *timeline) claimWith(kind store.Kind, amount, pending int64) *outcome {
	tl.Helper()
	tracking := &store.Tracking{InFlight: store.InFlight{ID: rand.Uint64() | 1, Amount: pending, Slot: true}, Claim: true, Life: recordLife, Read: true}
	return tl.run(store.Op{Kind: kind, Key: tl.key, Limits: tl.limits, Cost: max(1, amount), Amount: amount, Tracking: tracking})
}

func (tl *timeline) claim(amount int64) *outcome {
	tl.Helper()
	return tl.claimWith(store.Take, amount, 0)
}

// keepSlot renews the outcome's in-flight record with only its slot.
func (o *outcome) keepSlot() *outcome {
	o.tl.Helper()
	return o.tl.track(store.Op{Kind: store.Take, Cost: 1}, store.InFlight{ID: o.op.Tracking.ID, Slot: true})
}

func (o *outcome) running(want int64) *outcome {
	o.tl.Helper()
	return o.expect("running", o.Running, want)
}

func slotTimelines(t *testing.T, h Harness) {
	story := func(name string, tell func(tl *timeline)) {
		h.story(t, name, bothAlgorithms, []string{"10/1h", "2/concurrent"}, tell)
	}

	story("a claim needs a slot and room, and takes both or neither", func(tl *timeline) {
		first := tl.claim(3).admitted().used(3).running(1)
		tl.claim(8).refused().used(3).running(1)
		tl.claim(0).admitted().used(3).running(2)
		tl.claim(1).refused().used(3).waits(0).running(2)
		tl.claimWith(store.Attempt, 8, 0).refused().used(3)
		tl.of("another").claim(1).admitted().running(1)
		first.close(0).used(3).running(1)
		tl.claimWith(store.Attempt, 8, 0).refused().used(11).running(1)
	})
	story("a pending charge is no slot, and a slot no pending charge", func(tl *timeline) {
		tl.takeTracked(store.Take, 1).admitted().running(0)
		both := tl.claimWith(store.Take, 4, 4).admitted().running(1)
		tl.claim(2).admitted()
		tl.peekPending().running(2).pending(5)
		both.keepSlot()
		tl.peekPending().running(2).pending(1)
	})
	story("a slot expires unless it is renewed, which is never refused", func(tl *timeline) {
		kept, lost := tl.claim(1), tl.claim(1)
		tl.at(recordLife - 1)
		kept.keepSlot().running(2)
		tl.claim(1).refused()
		tl.at(recordLife).claim(1).admitted().running(2)
		lost.keepSlot().running(3)
		kept.close(0)
		tl.claim(1).refused().running(2)
	})
	story("a reset frees no slot, and a ban gives none", func(tl *timeline) {
		tl.claim(1)
		tl.reset()
		second := tl.claim(1).admitted().used(1).running(2)
		second.close(0).ban(minute).admitted()
		tl.claim(1).refused().running(1)
	})
	story("plans share slots, and one without any holds none", func(tl *timeline) {
		tl.with("10/1h").take(1).admitted()
		tl.with("3/concurrent").claim(0).admitted()
		tl.claim(1).admitted().used(2).running(2)
		tl.with("3/concurrent").claim(0).admitted()
		tl.with("0/concurrent").claim(0).refused().running(3)
	})
	story("slots alone leave nothing behind", func(tl *timeline) {
		tl.with("1/concurrent").claim(0).admitted().close(0).running(0)
		if h.Dump(tl.T, tl.limits.Zone)+h.Dump(tl.T, tl.limits.Zone+store.InFlightSuffix) != "" {
			tl.Error("something is stored")
		}
	})

	for _, algorithm := range bothAlgorithms {
		t.Run("racing nodes never hold too many/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "1000/1h", "5/concurrent")
			var running, charged atomic.Int64
			parallel(24, func(worker int) {
				cost := int64(worker % 2)
				for range 15 {
					o := tl.claim(cost)
					if !o.OK {
						o.running(5)
						continue
					}
					charged.Add(cost)
					if n := running.Add(1); n > 5 || o.Running < 1 || o.Running > 5 {
						t.Errorf("%d are running, and the result is %+v", n, o.Result)
					}
					o.keepSlot()
					running.Add(-1)
					o.close(0)
				}
			})
			tl.peekPending().used(charged.Load()).running(0)
		})
		t.Run("racing nodes get every slot/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "20/concurrent")
			var seen atomic.Int64 // a bit for each count of running requests
			parallel(40, func(int) {
				if o := tl.claim(0); o.OK {
					seen.Add(1 << (o.Running - 1))
				}
			})
			if seen.Load() != 1<<20-1 {
				t.Errorf("the admitted saw %b", seen.Load())
			}
		})
	}
}
