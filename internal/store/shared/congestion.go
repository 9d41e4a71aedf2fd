package shared

import "time"

const (
	// fewCalls is a load that any working store can bear, so a timeout under it
	// is a failure and not a backlog. Every batch has room for that many.
	fewCalls = 32

	// firstBatch is how many calls a batch may take until the store has shown its capacity.
	firstBatch = 256

	// maxGrowth bounds how much more is asked of a store than it has been seen to do.
	maxGrowth = 8

	// rttSamples batches make a period. The round trip is the least of the last one or two periods.
	rttSamples = 64

	// leastGap is the shortest time between batches in flight. Below it, large
	// batches save more than waiting for them costs.
	leastGap = time.Millisecond

	// leastLockingGap is the same for a database, whose connections are few and dear.
	leastLockingGap = 4 * time.Millisecond

	// handshakeRoundTrips is more round trips than a connection takes to make.
	handshakeRoundTrips = 10

	// fullBatch calls are worth sending while a near server works on the batch
	// before, so that the node and the server work at the same time.
	fullBatch = 20
)

// congestionWindow is what a pipeline has learned of its server: how far away it is, and
// how many calls it answers in good time. As in TCP Vegas, the time that a batch takes
// beyond a bare round trip is the server's work.
type congestionWindow struct {
	timeout, gap time.Duration

	// size is how many calls may be in flight.
	size int

	// leastRoom is for a batch that leaves while the window is full.
	leastRoom int

	// hadFullBatch is whether fullBatch calls have ever been in flight.
	hadFullBatch bool

	// rtt is the round-trip time of a batch with next to no work in it, and
	// periodRTT the least of the present period.
	rtt, periodRTT time.Duration
	samples        int
}

func newCongestionWindow(timeout time.Duration, locksKeys bool) congestionWindow {
	w := congestionWindow{timeout: timeout, gap: leastGap, leastRoom: firstBatch}
	if locksKeys {
		w.gap = leastLockingGap
	}
	return w
}

// slack is the part of the timeout that is left for queueing and work.
func (w *congestionWindow) slack() time.Duration { return max(0, w.timeout-w.rtt) }

// longestBatch is the most that a batch should take. A call that has to wait for
// a batch and then travels in the next is still answered in time.
func (w *congestionWindow) longestBatch() time.Duration { return w.rtt + w.slack()/3 }

// answered learns from a batch. own is the batch's calls, and load all the calls in flight
// when it left. took is by the wall clock, and netTook by the deadline clock.
func (w *congestionWindow) answered(own, load int, took, netTook time.Duration) {
	w.hadFullBatch = w.hadFullBatch || load >= fullBatch
	switch stalled := took > netTook+longestTick; {
	case load <= fewCalls && !stalled:
		w.measure(took)
	case w.samples > 0:
		w.rtt = min(w.rtt, took)
	case load <= fewCalls:
		w.rtt = netTook // too little, but better than the node's own delay
	}
	// A near server serves its connections round-robin, so a batch does not wait
	// for earlier batches.
	if w.near() {
		load = own
	}
	// What the store can bear lies between what the two clocks say. A node that is
	// always late would never see its window grow by the wall clock alone.
	atMost := w.bearable(load, netTook)
	atLeast := max(w.bearable(load, took), min(atMost, load*3/2))
	w.size = max(w.size, atLeast)
	if atMost < maxGrowth*load && load > 1 {
		w.leastRoom = fewCalls
	}
	if atMost < maxGrowth*load && load > fewCalls {
		w.size = min(w.size, atMost)
	}
}

// bearable returns how many calls the server answers in a quarter of the slack, if
// load calls take that long. Aiming below the longest batch leaves room for jitter.
func (w *congestionWindow) bearable(load int, took time.Duration) int {
	growth := float64(w.slack()/4) / float64(max(took-w.rtt, 1))
	return int(min(growth, maxGrowth) * float64(load))
}

func (w *congestionWindow) timedOut() { w.size, w.leastRoom = 0, fewCalls }

// room returns how many calls a batch may take, beside the calls in flight.
func (w *congestionWindow) room(inFlight int) int { return max(w.leastRoom, w.size-inFlight) }

func (w *congestionWindow) measure(took time.Duration) {
	if w.samples == 0 {
		w.rtt = took
	}
	if w.samples%rttSamples == 0 {
		w.periodRTT = took
	}
	w.rtt, w.periodRTT = min(w.rtt, took), min(w.periodRTT, took)
	w.samples++
	if w.samples%rttSamples == 0 {
		w.rtt = w.periodRTT
	}
}

// near reports whether a round trip has no room for a second gap.
func (w *congestionWindow) near() bool { return w.rtt < 2*w.gap }

// depth returns how many batches the distance calls for, up to most.
func (w *congestionWindow) depth(most int) int {
	// The first few batches can all be unlucky, but not by much of the timeout.
	if w.near() || w.samples < rttSamples/4 && w.rtt < w.timeout/16 {
		return 1
	}
	return max(1, min(int(w.rtt/w.gap), most))
}
