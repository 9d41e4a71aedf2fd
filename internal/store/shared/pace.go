package shared

import "time"

const (
	// fewCalls is a load that any working store can bear, so a timeout under it
	// is a failure and not a backlog. Every batch has room for that many.
	fewCalls = 32

	// firstBatch is what a batch has room for, until the store has shown its bounds.
	firstBatch = 256

	// maxGrowth bounds how much more is asked of a store than it has been seen to do.
	maxGrowth = 8

	// tripSamples batches make a period. The round trip is the least of one or two.
	tripSamples = 64

	// leastGap is the shortest time between batches in flight. Below it, large
	// batches save more than waiting for them costs.
	leastGap = time.Millisecond

	// leastLockingGap is the same for a database, whose connections are few and dear.
	leastLockingGap = 4 * time.Millisecond

	// handshakeTrips is more round trips than a connection takes to make.
	handshakeTrips = 10

	// fullBatch calls are worth sending while a near server works on the batch
	// before, so that the node and the server do not wait for each other in turn.
	fullBatch = 20
)

// pace is what a lane has learned of its server: how far away it is, and how many
// calls it answers in good time. As in TCP Vegas, the time that a batch takes
// beyond a bare round trip is the server's work.
type pace struct {
	timeout, gap time.Duration

	// window is how many calls may be in flight.
	window int

	// leastRoom is for a batch that leaves while the window is full.
	leastRoom int

	// hadFullBatch is whether the lane has ever had one.
	hadFullBatch bool

	// trip is the time of a batch with next to no work in it, and nextTrip the
	// least of the present period.
	trip, nextTrip time.Duration
	samples        int
}

func newPace(timeout time.Duration, locksKeys bool) pace {
	p := pace{timeout: timeout, gap: leastGap, leastRoom: firstBatch}
	if locksKeys {
		p.gap = leastLockingGap
	}
	return p
}

// slack is the part of the timeout that is left for queueing and work.
func (p *pace) slack() time.Duration { return max(0, p.timeout-p.trip) }

// longestBatch is the most that a batch should take. A call that has to wait for
// one and then travels in the next is still answered in time.
func (p *pace) longestBatch() time.Duration { return p.trip + p.slack()/3 }

// answered learns from a batch of own calls, which left with load calls in flight
// in all. It took so long by the wall clock, and so long by the calm one.
func (p *pace) answered(own, load int, took, calmTook time.Duration) {
	p.hadFullBatch = p.hadFullBatch || load >= fullBatch
	switch stalled := took > calmTook+longestBeat; {
	case load <= fewCalls && !stalled:
		p.measure(took)
	case p.samples > 0:
		p.trip = min(p.trip, took)
	case load <= fewCalls:
		p.trip = calmTook // too little, but better than the node's own delay
	}
	// A near server takes turns among its connections, so a batch does not wait for
	// those that left before it.
	if p.near() {
		load = own
	}
	// What the store can bear lies between what the two clocks say. A node that is
	// always late would never see its window grow by the wall clock alone.
	atMost := p.bearable(load, calmTook)
	atLeast := max(p.bearable(load, took), min(atMost, load*3/2))
	p.window = max(p.window, atLeast)
	if atMost < maxGrowth*load && load > 1 {
		p.leastRoom = fewCalls
	}
	if atMost < maxGrowth*load && load > fewCalls {
		p.window = min(p.window, atMost)
	}
}

// bearable returns how many calls the server answers in a quarter of the slack, if
// load calls take so long. Aiming below the longest batch leaves room for jitter.
func (p *pace) bearable(load int, took time.Duration) int {
	growth := float64(p.slack()/4) / float64(max(took-p.trip, 1))
	return int(min(growth, maxGrowth) * float64(load))
}

func (p *pace) timedOut() { p.window, p.leastRoom = 0, fewCalls }

// room returns how many calls a batch may take, with so many in flight already.
func (p *pace) room(inFlight int) int { return max(p.leastRoom, p.window-inFlight) }

func (p *pace) measure(took time.Duration) {
	if p.samples == 0 {
		p.trip = took
	}
	if p.samples%tripSamples == 0 {
		p.nextTrip = took
	}
	p.trip, p.nextTrip = min(p.trip, took), min(p.nextTrip, took)
	p.samples++
	if p.samples%tripSamples == 0 {
		p.trip = p.nextTrip
	}
}

// near reports whether a round trip has no room for a second gap.
func (p *pace) near() bool { return p.trip < 2*p.gap }

// flights returns how many batches the distance calls for, up to most.
func (p *pace) flights(most int) int {
	// The first few batches can all be unlucky, but not by much of the timeout.
	if p.near() || p.samples < tripSamples/4 && p.trip < p.timeout/16 {
		return 1
	}
	return max(1, min(int(p.trip/p.gap), most))
}
