package shared

import (
	"testing"
	"testing/synctest"
	"time"
)

const ms = time.Millisecond

func (w *congestionWindow) see(times, load int, took time.Duration) {
	for range times {
		w.answered(load, load, took, took)
	}
}

func TestTheWindowIsWhatTheStoreAnswersInAQuarterOfTheSlack(t *testing.T) {
	w := newCongestionWindow(250*ms, false)
	expect := func(when string, inFlight, want int) {
		t.Helper()
		if got := w.room(inFlight); got != want {
			t.Errorf("%s: room for %d; want %d", when, got, want)
		}
	}
	expect("at first", 0, 256)
	w.see(1, 1, 10*ms)
	w.see(1, 256, 11*ms)
	expect("after a quick batch", 0, 8*256)
	w.see(1, 2000, 10*ms+30*ms)
	expect("after one that took half the aim", 1000, 3000)
	w.see(1, 4000, 10*ms+120*ms)
	expect("after one that took twice the aim", 0, 2000)
	expect("with the window full", 2000, fewCalls)
	w.see(1, 3, 200*ms)
	expect("after a slow batch with next to no load", 0, 2000)
	w.answered(2000, 2000, time.Second, 10*ms+60*ms)
	expect("after the node was slow", 0, 2000)
	w.timedOut()
	expect("after a timeout", 0, fewCalls)
}

func TestTheWindowGrowsOnlyByWhatTheStoreHasShown(t *testing.T) {
	w := newCongestionWindow(time.Second, false)
	w.see(1, 1, 0)
	w.see(1, 100, 250*ms)
	if w.answered(33, 197, 100*ms, 100*ms); w.size != 82 {
		t.Errorf("after a small batch beside a large one, the window is %d", w.size)
	}
	if w.answered(82, 82, 250*ms, 20*ms); w.size != 123 {
		t.Errorf("after a batch on a node that was late, the window is %d", w.size)
	}
}

func TestOnlyAFarStoreGetsSeveralBatchesInFlight(t *testing.T) {
	w := newCongestionWindow(250*ms, false)
	for i, step := range []struct {
		times, load int
		took        time.Duration
		want        int
	}{
		{3, 1, 5 * ms, 1},      // too few to tell
		{1, 1, ms / 10, 1},     // near
		{60, 20, 9 * ms, 1},    // near, on a busy node
		{999, 500, 60 * ms, 1}, // large batches say nothing of distance
		{64, 1, 3 * ms, 3},     // moved away
		{64, 1, 30 * ms, 8},
		{1, 1, ms, 1}, // moved back
	} {
		if w.see(step.times, step.load, step.took); w.depth(8) != step.want {
			t.Errorf("step %d: %d batches in flight; want %d", i, w.depth(8), step.want)
		}
	}
	far := newCongestionWindow(250*ms, false)
	if far.see(1, 1, 130*ms); far.depth(8) != 8 {
		t.Error("a store that is far away for its timeout must be known at once")
	}
}

func TestANodesOwnDelayIsNotTakenForDistance(t *testing.T) {
	w := newCongestionWindow(250*ms, false)
	w.answered(1, 1, 300*ms, 6*ms)
	if w.rtt != 6*ms {
		t.Errorf("after a stall in the first batch, the round trip is %s", w.rtt)
	}
	w.see(1, 1, ms)
	for range 3 * rttSamples {
		w.answered(1, 1, 300*ms, 6*ms)
	}
	if w.rtt != ms {
		t.Errorf("after many stalls, the round trip is %s", w.rtt)
	}
}

func TestTheDeadlineClockLeavesOutTheNodesOwnDelays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := deadlineClock{lastTick: time.Now()}
		for _, step := range []struct {
			ticks        int
			each         time.Duration
			advance      func()
			want, stated string
		}{
			{10, 5 * ms, clock.tick, "50ms", "a node with CPU to spare keeps real time"},
			{1, 26 * ms, clock.tick, "56ms", "a tick is 20 ms late"},
			{10, 4 * ms, clock.tick, "76ms", "the store gets those 20 ms"},
			{10, 4 * ms, clock.tick, "116ms", "and no more"},
			{1, time.Hour, clock.tick, "122ms", "the node was suspended"},
			{300, 4 * ms, clock.tick, "822ms", "the store gets 500 ms"},
			{1, time.Second, clock.tick, "828ms", "and again"},
			{1, time.Minute, clock.wake, "831ms", "but then it is idle"},
			{10, 4 * ms, clock.tick, "871ms", "so no debt is left"},
		} {
			for range step.ticks {
				time.Sleep(step.each)
				before := clock.now()
				if step.advance(); clock.now() != before {
					t.Errorf("%s: a tick took the clock from %s to %s", step.stated, before, clock.now())
				}
			}
			if clock.now().String() != step.want {
				t.Errorf("%s: %s; want %s", step.stated, clock.now(), step.want)
			}
		}
	})
}
