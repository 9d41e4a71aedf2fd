package shared

import (
	"testing"
	"testing/synctest"
	"time"
)

const ms = time.Millisecond

func (p *pace) see(times, load int, took time.Duration) {
	for range times {
		p.answered(load, load, took, took)
	}
}

func TestTheWindowIsWhatTheStoreAnswersInAQuarterOfTheSlack(t *testing.T) {
	p := newPace(250*ms, false)
	expect := func(when string, inFlight, want int) {
		t.Helper()
		if got := p.room(inFlight); got != want {
			t.Errorf("%s: room for %d; want %d", when, got, want)
		}
	}
	expect("at first", 0, 256)
	p.see(1, 1, 10*ms)
	p.see(1, 256, 11*ms)
	expect("after a quick batch", 0, 8*256)
	p.see(1, 2000, 10*ms+30*ms)
	expect("after one that took half the aim", 1000, 3000)
	p.see(1, 4000, 10*ms+120*ms)
	expect("after one that took twice the aim", 0, 2000)
	expect("with the window full", 2000, fewCalls)
	p.see(1, 3, 200*ms)
	expect("after a hiccup with next to no load", 0, 2000)
	p.answered(2000, 2000, time.Second, 10*ms+60*ms)
	expect("after the node was slow", 0, 2000)
	p.timedOut()
	expect("after a timeout", 0, fewCalls)
}

func TestTheWindowGrowsOnlyByWhatTheStoreHasShown(t *testing.T) {
	p := newPace(time.Second, false)
	p.see(1, 1, 0)
	p.see(1, 100, 250*ms)
	if p.answered(33, 197, 100*ms, 100*ms); p.window != 82 {
		t.Errorf("after a small batch beside a large one, the window is %d", p.window)
	}
	if p.answered(82, 82, 250*ms, 20*ms); p.window != 123 {
		t.Errorf("after a batch on a node that was late, the window is %d", p.window)
	}
}

func TestOnlyAFarStoreGetsSeveralBatchesInFlight(t *testing.T) {
	p := newPace(250*ms, false)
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
		if p.see(step.times, step.load, step.took); p.flights(8) != step.want {
			t.Errorf("step %d: %d flights; want %d", i, p.flights(8), step.want)
		}
	}
	far := newPace(250*ms, false)
	if far.see(1, 1, 130*ms); far.flights(8) != 8 {
		t.Error("a store that is far away for its timeout must be known at once")
	}
}

func TestANodesOwnDelayIsNotTakenForDistance(t *testing.T) {
	p := newPace(250*ms, false)
	p.answered(1, 1, 300*ms, 6*ms)
	if p.trip != 6*ms {
		t.Errorf("after a stall in the first batch, the trip is %s", p.trip)
	}
	p.see(1, 1, ms)
	for range 3 * tripSamples {
		p.answered(1, 1, 300*ms, 6*ms)
	}
	if p.trip != ms {
		t.Errorf("after many stalls, the trip is %s", p.trip)
	}
}

func TestTheCalmClockLeavesOutTheNodesOwnDelays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		clock := calmClock{lastBeat: time.Now()}
		for _, step := range []struct {
			beats        int
			each         time.Duration
			tick         func()
			want, stated string
		}{
			{10, 5 * ms, clock.beat, "50ms", "a calm node keeps real time"},
			{1, 26 * ms, clock.beat, "56ms", "a beat is 20 ms late"},
			{10, 4 * ms, clock.beat, "76ms", "the store gets those 20 ms"},
			{10, 4 * ms, clock.beat, "116ms", "and no more"},
			{1, time.Hour, clock.beat, "122ms", "the node was suspended"},
			{300, 4 * ms, clock.beat, "822ms", "the store gets 500 ms"},
			{1, time.Second, clock.beat, "828ms", "and again"},
			{1, time.Minute, clock.wake, "831ms", "but then it is idle"},
			{10, 4 * ms, clock.beat, "871ms", "so nothing is owed"},
		} {
			for range step.beats {
				time.Sleep(step.each)
				before := clock.now()
				if step.tick(); clock.now() != before {
					t.Errorf("%s: a beat took the clock from %s to %s", step.stated, before, clock.now())
				}
			}
			if clock.now().String() != step.want {
				t.Errorf("%s: %s; want %s", step.stated, clock.now(), step.want)
			}
		}
	})
}
