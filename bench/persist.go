package main

import (
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/persist"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// persistSuite saves and loads a zone's file, while another thread decides without pause.
func persistSuite(s *session) {
	heading("Saving and loading", "Keys", "Requests each", "File, MB", "Saving, s", "Loading, s", "Longest decision while saving, ms", "Worst round", "While the other thread only spins", "Worst round")
	for _, c := range []struct {
		algorithm  algorithms.Algorithm
		keys, each int
	}{{algorithms.Log, 1_000_000, 1}, {algorithms.Counter, 1_000_000, 1}, {algorithms.Log, 1_000_000, 10}, {algorithms.Log, 1000, 10_000}} {
		const ceiling = 1 << 30
		now, keys, directory := int64(epoch), digests(c.keys), persist.OpenDirectory(testserver.Dir(s))
		clock := func() int64 { return now }
		full := newMemory(clock, ceiling)
		file, limits := directory.CountsFile("bench", c.algorithm), limitsOf("", c.algorithm, 10_000, hour)
		take := taker(full, limits)
		for range c.each {
			now += 100
			for _, k := range keys {
				take(k)
			}
		}

		var saving, loading, longest, unsaved series
		interleave(1, func(int) {
			var took time.Duration
			longest = append(longest, longestDecision(take, keys, func() {
				began := time.Now()
				s.check(file.Save(persist.Counts{Store: *full, Limits: limits}))
				took = time.Since(began)
			}))
			saving = append(saving, took.Seconds())
			// The machine stalls decisions by itself, whenever both its cores are busy.
			unsaved = append(unsaved, longestDecision(take, keys, func() {
				for began := time.Now(); time.Since(began) < took; {
					runtime.Gosched()
				}
			}))

			began, empty := time.Now(), newMemory(clock, ceiling)
			file.Load(persist.Counts{Store: *empty, Limits: limits})
			loading = append(loading, time.Since(began).Seconds())
			if loaded := empty.Table.Stats().Keys; loaded != int64(c.keys) {
				s.Fatalf("%d keys were loaded", loaded)
			}
		})
		info, err := os.Stat(file.Path())
		s.check(err)
		row(fmt.Sprint(c.keys, ", ", c.algorithm), fmt.Sprint(c.each), fmt.Sprint(info.Size()/1e6), saving.spread(2), loading.spread(2),
			longest.spread(1), fmt.Sprintf("%.1f", longest.quantile(1)), unsaved.spread(1), fmt.Sprintf("%.1f", unsaved.quantile(1)))
	}
}

// longestDecision decides for as long as meanwhile runs, and returns milliseconds.
func longestDecision(take func(store.Key) bool, keys []store.Key, meanwhile func()) (longest float64) {
	runtime.GC()
	var done atomic.Bool
	go func() {
		meanwhile()
		done.Store(true)
	}()
	for i := 0; !done.Load(); i++ {
		began := time.Now()
		take(keys[i*7919%len(keys)])
		longest = max(longest, time.Since(began).Seconds()*1000)
	}
	return longest
}
