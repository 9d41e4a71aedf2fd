package queue

import (
	"container/heap"
	"container/list"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is fair queueing among flows, on a virtual clock. It has no locks and reads no time.

// maxIdleFlows bounds the flows of one set that are kept only for the service that they have had.
const maxIdleFlows = 10_000

// flow is the waiters with one value, or a class of such flows.
type flow struct {
	id    store.Key
	in    *flowSet
	class *flow // nil for a class

	members *flowSet  // of a class
	waiters list.List // of any other flow, oldest first

	weight float64
	served float64 // service ÷ weight, on its set's clock
	guess  float64 // of its next request's service; 0 if that is unknown

	waiting, underWay int
	began, newest     uint64 // the numbers of the arrivals that began its backlog, and that came last
	places            [2]int // in its set's heaps
}

// flowSet is the flows that share some service.
type flowSet struct {
	byID map[store.Key]*flow

	// clock is the service that each flow is due for its weight. It moves with all service that
	// is given. A clock that followed the last flow served would stand still while new flows keep coming.
	clock, weight float64

	// A flow with waiters is in backlogged and in longest. One with no request at all is in idle.
	backlogged, idle, longest flowHeap
}

func newFlowSet() *flowSet {
	leastServed := func(a, b *flow) bool { return a.served < b.served || a.served == b.served && a.began < b.began }
	return &flowSet{
		byID: map[store.Key]*flow{}, backlogged: flowHeap{less: leastServed}, idle: flowHeap{less: leastServed},
		longest: flowHeap{place: 1, less: func(a, b *flow) bool {
			ofA, ofB := float64(a.waiting)*b.weight, float64(b.waiting)*a.weight
			return ofA > ofB || ofA == ofB && a.newest > b.newest
		}},
	}
}

// arrive returns the flow of a request that is about to wait in it.
func (s *flowSet) arrive(id store.Key, weight int, number uint64) *flow {
	f := s.byID[id]
	switch {
	case f == nil:
		f = &flow{id: id, in: s}
		s.byID[id] = f
	case f.isIdle():
		s.idle.remove(f)
	}
	if f.waiting == 0 {
		f.served, f.began = max(f.served, s.clock), number // idleness banks nothing
	}
	s.weight += float64(weight) - f.weight
	f.weight, f.newest = float64(weight), number
	return f
}

func (f *flow) isIdle() bool { return f.waiting+f.underWay == 0 }

// count changes how many requests a flow and its class have that wait, and that are under way.
func (f *flow) count(waiting, underWay int) {
	for ; f != nil; f = f.class {
		s, was := f.in, f.waiting
		f.waiting, f.underWay = f.waiting+waiting, f.underWay+underWay
		switch {
		case was == 0 && f.waiting > 0:
			heap.Push(&s.backlogged, f)
			heap.Push(&s.longest, f)
		case was > 0 && f.waiting == 0:
			s.backlogged.remove(f)
			s.longest.remove(f)
		case was > 0:
			s.longest.fix(f)
		}
		if f.isIdle() {
			heap.Push(&s.idle, f)
		}
		s.pruneIdle()
	}
}

// pruneIdle drops the idle flows that the others have caught up with.
func (s *flowSet) pruneIdle() {
	for s.idle.Len() > maxIdleFlows || s.idle.Len() > 0 && s.idle.first().served <= s.clock {
		f := s.idle.first()
		s.idle.remove(f)
		s.weight -= f.weight
		delete(s.byID, f.id)
	}
}

// charge adds to the service of a flow that has a request under way, and to that of its class.
func (f *flow) charge(service float64) {
	for ; f != nil; f = f.class {
		if f.served += service / f.weight; f.waiting > 0 {
			f.in.backlogged.fix(f)
		}
	}
}

// moveClocks is for service that has been given, and not only set aside. No clock gets more
// than a usual request ahead of those who wait, or the end of a long one would put every newcomer far behind them.
func (f *flow) moveClocks(service, usual float64) {
	for ; f != nil; f = f.class {
		s := f.in
		if s.clock += service / s.weight; s.backlogged.Len() > 0 {
			s.clock = min(s.clock, s.backlogged.first().served+usual)
		}
	}
}

// flowHeap is a heap from which any flow can be removed.
type flowHeap struct {
	flows []*flow
	less  func(a, b *flow) bool
	place int // which of a flow's places is its index here
}

func (h *flowHeap) first() *flow   { return h.flows[0] }
func (h *flowHeap) fix(f *flow)    { heap.Fix(h, f.places[h.place]) }
func (h *flowHeap) remove(f *flow) { heap.Remove(h, f.places[h.place]) }

func (h *flowHeap) Len() int           { return len(h.flows) }
func (h *flowHeap) Less(i, j int) bool { return h.less(h.flows[i], h.flows[j]) }

func (h *flowHeap) Swap(i, j int) {
	h.flows[i], h.flows[j] = h.flows[j], h.flows[i]
	h.flows[i].places[h.place], h.flows[j].places[h.place] = i, j
}

func (h *flowHeap) Push(item any) {
	f := item.(*flow)
	f.places[h.place], h.flows = len(h.flows), append(h.flows, f)
}

func (h *flowHeap) Pop() any {
	last := len(h.flows) - 1
	h.flows[last], h.flows = nil, h.flows[:last]
	return nil
}
