package replay

import "math"

// maxWaiting bounds the memory that ordering takes, however busy the log is.
const maxWaiting = 500_000

// arrival is a request as a zone sees it.
type arrival struct {
	at     int64 // Unix milliseconds
	client *client
}

// sorter puts requests, which are logged as they end, back in the order in
// which they began.
type sorter struct {
	horizon  int64 // milliseconds
	capacity int
	emit     func(arrival)

	waiting []arrival // a binary heap, the earliest first
	emitted int64     // the time of the last arrival passed on
}

// add takes a request that was logged at the given time. It reports false if
// the request is late: one that began after it has been passed on already.
func (s *sorter) add(a arrival, logged int64) (inTime bool) {
	inTime = a.at >= s.emitted
	if inTime {
		s.push(a)
	}
	s.emitUntil(logged - s.horizon)
	return inTime
}

func (s *sorter) flush() { s.emitUntil(math.MaxInt64) }

func (s *sorter) emitUntil(time int64) {
	for len(s.waiting) > s.capacity || len(s.waiting) > 0 && s.waiting[0].at <= time {
		a := s.pop()
		s.emitted = a.at
		s.emit(a)
	}
}

// push and pop are written out, as container/heap allocates for each element.
func (s *sorter) push(a arrival) {
	h := append(s.waiting, a)
	for i := len(h) - 1; i > 0 && h[i].at < h[(i-1)/2].at; i = (i - 1) / 2 {
		h[i], h[(i-1)/2] = h[(i-1)/2], h[i]
	}
	s.waiting = h
}

func (s *sorter) pop() arrival {
	earliest, last := s.waiting[0], len(s.waiting)-1
	s.waiting[0] = s.waiting[last]
	h := s.waiting[:last]
	for i, child := 0, 1; child < len(h); i, child = child, 2*child+1 {
		if child+1 < len(h) && h[child+1].at < h[child].at {
			child++
		}
		if h[i].at <= h[child].at {
			break
		}
		h[i], h[child] = h[child], h[i]
	}
	s.waiting = h
	return earliest
}
