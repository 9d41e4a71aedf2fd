package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// series has one figure from each round.
type series []float64

func (s series) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(s))[int(q*float64(len(s)-1)+0.5)]
}

func (s series) median() float64 { return s.quantile(0.5) }

// over divides round by round, which cancels the machine's drift.
func (s series) over(base series) series {
	ratios := make(series, len(s))
	for i := range s {
		ratios[i] = s[i] / base[i]
	}
	return ratios
}

// spread gives the median and the quartiles.
func (s series) spread(decimals int) string {
	return fmt.Sprintf("%.*f (%.*f–%.*f)", decimals, s.median(), decimals, s.quantile(0.25), decimals, s.quantile(0.75))
}

// interleave measures every case in each round, back and forth, so that no case
// always runs after the same other.
func interleave(cases int, measure func(i int)) {
	for round := range *rounds {
		for i := range cases {
			if round%2 == 1 {
				i = cases - 1 - i
			}
			measure(i)
		}
	}
}

func heading(title string, columns ...string) {
	fmt.Printf("\n## %s\n\n", title)
	row(columns...)
	fmt.Println("|" + strings.Repeat("---|", len(columns)))
}

func row(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }

// cpuTime returns the CPU time that a process's threads have used.
func cpuTime(pid int) (total time.Duration) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	for _, thread := range threads {
		text, _ := os.ReadFile(thread)
		var used time.Duration
		_, _ = fmt.Sscan(string(text), &used)
		total += used
	}
	return total
}

func microsEach(total time.Duration, n int64) float64 { return total.Seconds() * 1e6 / float64(n) }

// callers makes calls from 64 goroutines until done says so. Each call gets the
// next number from count. It returns how many calls were made.
func callers(count *atomic.Int64, done func(n int64) bool, call func(n int64)) int64 {
	before := count.Load()
	var wg sync.WaitGroup
	for range 64 {
		wg.Go(func() {
			for !done(count.Load()) {
				call(count.Add(1))
			}
		})
	}
	wg.Wait()
	return count.Load() - before
}

func afterRound() func(int64) bool {
	over := new(atomic.Bool)
	time.AfterFunc(*roundTime, func() { over.Store(true) })
	return func(int64) bool { return over.Load() }
}
