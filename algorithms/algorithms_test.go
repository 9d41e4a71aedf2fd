package algorithms

import "testing"

// The stores' suite checks this package against a naive model. These cases are
// here to show what its numbers mean.

func TestStatus(t *testing.T) {
	const now = 90_000 // halfway through a minute
	tenAMinute := Window{Limit: 10, Size: 60_000}
	for name, c := range map[string]struct {
		algorithm   Algorithm
		reading     Reading
		cost, clock int64
		want        Status
	}{
		"an empty window cannot rise":           {Log, Reading{}, 1, now, Status{Remaining: 10}},
		"a log waits for the entry that fits":   {Log, Reading{Current: 9, RiseEntry: 40_000, FitEntry: 70_000}, 4, now, Status{9, 1, 10_000, 40_000}},
		"waits run from a clock that is behind": {Log, Reading{Current: 10, RiseEntry: 40_000, FitEntry: 40_000}, 1, now - 5000, Status{10, 0, 15_000, 15_000}},
		"a cost above the limit never fits":     {Log, Reading{}, 11, now, Status{Remaining: 10, Wait: Never}},
		"half a bucket is rounded up":           {Counter, Reading{Previous: 5, Current: 2}, 1, now, Status{5, 5, 6000, 0}},
		"the previous bucket fades":             {Counter, Reading{Previous: 10, Current: 5}, 2, now, Status{10, 0, 6000, 12_000}},
		"a full bucket must age":                {Counter, Reading{Current: 10}, 1, now, Status{10, 0, 36_000, 36_000}},
	} {
		if got := c.algorithm.Status(tenAMinute, c.reading, c.cost, now, c.clock); got != c.want {
			t.Errorf("%s: got %+v; want %+v", name, got, c.want)
		}
	}
}

// admitted runs a counter from start to end, with a client that takes all it can.
func admitted(w Window, start, end int64) (times []int64) {
	buckets := map[int64]int64{}
	for now := start; now < end; now++ {
		bucket := BucketStart(w.Size, now)
		for Counter.Fits(w, Reading{Current: buckets[bucket], Previous: buckets[bucket-w.Size]}, 1, now) {
			buckets[bucket]++
			times = append(times, now)
		}
	}
	return times
}

func TestTheCountersErrorIsAsDocumented(t *testing.T) {
	const size = 1000
	if burst := len(admitted(Window{10, size}, size-1, 2*size-1)); burst != 2*10-1 {
		t.Errorf("a crafted burst reaches %d in one window; want 19", burst)
	}
	if steady := len(admitted(Window{10, size}, 0, 9*size)) - len(admitted(Window{10, size}, 0, 8*size)); steady != 10-1 {
		t.Errorf("a steady client gets %d a window; want 9", steady)
	}
	if lone := len(admitted(Window{1, size}, 0, 8*size)); lone != 4 {
		t.Errorf("a limit of 1 admits %d in 8 windows; want 4", lone)
	}
}
