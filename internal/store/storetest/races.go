package storetest

import (
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
)

// parallel runs work on that many goroutines and waits for them.
func parallel(workers int, work func(worker int)) {
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() { work(worker) })
	}
	wg.Wait()
}

// flood sends requests in parallel, and returns how many passed.
func (tl *timeline) flood(workers, each int) int64 {
	var passed atomic.Int64
	parallel(workers, func(int) {
		for range each {
			if tl.take(1).OK {
				passed.Add(1)
			}
		}
	})
	return passed.Load()
}

func races(t *testing.T, h Harness) {
	for _, algorithm := range bothAlgorithms {
		t.Run("three nodes admit exactly the limit/"+algorithm.String(), func(t *testing.T) {
			if passed := h.start(t, 3, algorithm, "100/1m").flood(100, 10); passed != 100 {
				t.Errorf("%d passed; want 100", passed)
			}
		})

		t.Run("first requests of many keys in any order/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "2/1m", "5/1h")
			var passed [53]atomic.Int64 // a prime, so that every stride visits every key
			parallel(24, func(worker int) {
				for i := range passed {
					key := i * (worker + 1) % len(passed)
					if tl.of(strconv.Itoa(key)).take(1).OK {
						passed[key].Add(1)
					}
				}
			})
			for key := range passed {
				if n := passed[key].Load(); n != 2 {
					t.Errorf("key %d passed %d times; want 2", key, n)
				}
			}
		})

		t.Run("refunds among takes leave what was kept/"+algorithm.String(), func(t *testing.T) {
			tl := h.start(t, 3, algorithm, "100000/1h")
			parallel(30, func(worker int) {
				for range 20 {
					tl.clock.Add(1)
					tl.take(int64(worker + 1)).admitted().settle(-int64(worker | 1))
				}
			})
			tl.peek().used(15 * 20) // odd workers kept 1 each time, even ones nothing
		})
	}
}
