package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-chi/httprate"
	"github.com/sethvargo/go-limiter/memorystore"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

const (
	hour  = 3_600_000
	epoch = 1_744_934_400_000
)

var bothAlgorithms = []algorithms.Algorithm{algorithms.Log, algorithms.Counter}

func limitsOf(zone string, algorithm algorithms.Algorithm, limit, size int64) *store.Limits {
	return &store.Limits{Zone: zone, Algorithm: algorithm, MaxEntries: rate.DefaultMaxEntries, Windows: []algorithms.Window{{Limit: limit, Size: size}}}
}

func digests(n int) []store.Key {
	keys := make([]store.Key, n)
	for i := range keys {
		sum := sha256.Sum256([]byte(strconv.Itoa(i)))
		keys[i] = store.Key(sum[:16])
	}
	return keys
}

// taker returns a function for one goroutine that takes 1 from a key.
func taker(s *memory.Store, limits *store.Limits) func(store.Key) bool {
	op, result := &store.Op{Limits: limits, Cost: 1, Amount: 1}, new(store.Result)
	return func(k store.Key) bool {
		if status, usual := s.TakeFast(k, limits, 1, 1); usual {
			return status.Wait == 0
		}
		op.Key = k
		_ = s.Do(op, result) // memory never fails
		return result.OK
	}
}

func newMemory(clock func() int64, maxBytes int64) *memory.Store {
	return &memory.Store{Table: memory.NewTable(clock), MaxBytes: maxBytes}
}

func memorySuite(s *session) {
	memoryDecisions(s)
	memoryGrowth(s)
	memoryBytes()
	memorySlots()
	heading("The longest decision with a million keys, while sweeping", "Phase", "Collector", "ms", "Worst round")
	memoryStalls("off", -1)
	memoryStalls("on", 100)
}

// memorySlots frees a key's oldest slot and takes another, while it holds few or many.
func memorySlots() {
	const each = 200_000
	held, limits := []int{10, 10_000}, store.Limits{}.WithRates([]algorithms.Window{{Limit: algorithms.MaxLimit, Size: store.Concurrent}})
	nanos := make([]series, len(held))
	interleave(len(held), func(i int) {
		s, result := newMemory(clock.Monotonic, 1<<30), new(store.Result)
		set := func(id int, slot bool) {
			tracking := &store.Tracking{InFlight: store.InFlight{ID: uint64(id + 1), Slot: slot}, Claim: slot, Life: hour}
			_ = s.Do(&store.Op{Limits: limits, Cost: 1, Tracking: tracking}, result) // memory never fails
		}
		for id := range held[i] {
			set(id, true)
		}
		began := time.Now()
		for id := range each {
			set(id, false)
			set(id+held[i], true)
		}
		nanos[i] = append(nanos[i], float64(time.Since(began))/each)
	})
	heading("Taking and freeing a slot", "Slots held", "ns", "÷ the first")
	for i := range held {
		row(strconv.Itoa(held[i]), nanos[i].spread(0), nanos[i].over(nanos[0]).spread(2))
	}
}

// limiter makes a fresh store, and then a deciding function for each thread.
type limiter func() (thread func() (decide func(key int) bool))

func memoryDecisions(s *session) {
	const keys, limit, each = 10_000, 1000, 1_000_000
	names, digested := make([]string, keys), digests(keys)
	for i := range names {
		names[i] = fmt.Sprint("key-", i)
	}
	template, err := key.Parse("{header.X-Key}", key.Options{})
	s.check(err)

	titles := []string{"sethvargo/go-limiter", "go-chi/httprate, without its headers"}
	limiters := []limiter{
		func() func() func(int) bool {
			theirs, err := memorystore.New(&memorystore.Config{Tokens: limit, Interval: time.Minute})
			s.check(err)
			return func() func(int) bool {
				return func(k int) bool { _, _, _, ok, _ := theirs.Take(context.Background(), names[k]); return ok }
			}
		},
		func() func() func(int) bool {
			theirs := httprate.NewRateLimiter(limit, time.Minute, httprate.WithResponseHeaders(httprate.ResponseHeaders{}))
			return func() func(int) bool {
				w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
				return func(k int) bool { return !theirs.OnLimit(w, r, names[k]) }
			}
		},
	}
	for _, algorithm := range bothAlgorithms {
		limits := limitsOf("", algorithm, limit, 60_000)
		titles = append(titles, algorithm.String(), algorithm.String()+", with the digest")
		limiters = append(limiters, func() func() func(int) bool {
			ours := newMemory(clock.Monotonic, 1<<30)
			return func() func(int) bool {
				take := taker(ours, limits)
				return func(k int) bool { return take(digested[k]) }
			}
		}, func() func() func(int) bool {
			ours := newMemory(clock.Monotonic, 1<<30)
			return func() func(int) bool {
				take, value := taker(ours, limits), []string{""}
				request := &key.Request{HTTP: &http.Request{Header: http.Header{"X-Key": value}}}
				return func(k int) bool {
					value[0] = names[k]
					found, _ := template.Of(request)
					return take(found.Digest)
				}
			}
		})
	}

	nanos, allocations := make([]series, len(limiters)), make([]series, len(limiters))
	interleave(len(limiters), func(i int) {
		thread := limiters[i]()
		run := func(n int) {
			var wg sync.WaitGroup
			for _, stride := range []int{7919, 3571} {
				wg.Go(func() {
					decide := thread()
					for j := range n {
						if !decide(j * stride % keys) {
							s.Fatalf("%s refused", titles[i])
						}
					}
				})
			}
			wg.Wait()
		}
		run(keys)
		_, before := heap()
		began := time.Now()
		run(each)
		nanos[i] = append(nanos[i], float64(time.Since(began))/(2*each))
		_, after := heap()
		allocations[i] = append(allocations[i], float64(after-before)/(2*each))
	})
	heading("A decision in memory: 10,000 keys, two threads", "Limiter", "ns", "Speed ÷ go-limiter's", "Speed ÷ httprate's", "Allocations")
	for i, title := range titles {
		row(title, nanos[i].spread(0), nanos[0].over(nanos[i]).spread(2), nanos[1].over(nanos[i]).spread(2), fmt.Sprintf("%.3f", allocations[i].median()))
	}
}

// memoryGrowth keeps logs at a steady length: each decision expires one entry.
func memoryGrowth(s *session) {
	const each = 1_000_000
	keys, lengths := digests(100), []int64{100, 10_000}
	nanos, allocations, runs := make([]series, 2), make([]series, 2), make([]func(), 2)
	for i, length := range lengths {
		var n int64
		take := taker(newMemory(func() int64 { return epoch + n*hour/(100*length) }, 1<<30), limitsOf("", algorithms.Log, length, hour))
		runs[i] = func() {
			for end := n + each; n < end; n++ {
				if !take(keys[n%100]) {
					s.Fatal("a steady log refused")
				}
			}
		}
		runs[i]()
	}
	interleave(2, func(i int) {
		_, before := heap()
		began := time.Now()
		runs[i]()
		nanos[i] = append(nanos[i], float64(time.Since(began))/each)
		_, after := heap()
		allocations[i] = append(allocations[i], float64(after-before)/each)
	})
	heading("A decision in memory by the log's length: 100 keys, one thread", "Entries", "ns", "÷ at 100", "Allocations")
	for i, length := range lengths {
		row(fmt.Sprint(length), nanos[i].spread(0), nanos[i].over(nanos[0]).spread(2), fmt.Sprintf("%.3f", allocations[i].median()))
	}
}

func heap() (liveBytes, allocations uint64) {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc, stats.Mallocs
}

func memoryBytes() {
	heading("Live heap, window of 1h", "Keys", "Requests each", "Limit", "Log, bytes a key", "Counter, bytes a key")
	for _, c := range [][3]int64{{100_000, 1, 100}, {100_000, 1, algorithms.MaxLimit}, {1_000_000, 1, 100}, {10_000, 100, 100}, {1000, 1000, 1000}} {
		keys, cells := digests(int(c[0])), []string{fmt.Sprint(c[0]), fmt.Sprint(c[1]), fmt.Sprint(c[2])}
		for _, algorithm := range bothAlgorithms {
			now := int64(epoch)
			before, _ := heap()
			take := taker(newMemory(func() int64 { return now }, 1<<40), limitsOf("", algorithm, c[2], hour))
			for range c[1] {
				now += 3000
				for _, k := range keys {
					take(k)
				}
			}
			after, _ := heap()
			runtime.KeepAlive(take)
			cells = append(cells, fmt.Sprintf("%.0f", float64(after-before)/float64(c[0])))
		}
		runtime.KeepAlive(keys)
		row(cells...)
	}
}

// memoryStalls times every decision while another thread sweeps without pause.
// It can hold Go's collector back, whose pauses are otherwise part of the figure.
func memoryStalls(collector string, gcPercent int) {
	defer debug.SetGCPercent(debug.SetGCPercent(gcPercent))
	keys := digests(2_000_000)
	var filling, evicting, expiring series
	interleave(1, func(int) {
		runtime.GC()
		var now atomic.Int64
		now.Store(epoch)
		s := newMemory(now.Load, 120_000_000) // about a million keys
		take := taker(s, limitsOf("", algorithms.Log, 100, hour))
		var done atomic.Bool
		var sweeper sync.WaitGroup
		sweeper.Go(func() {
			for !done.Load() {
				s.Table.Sweep()
			}
		})
		longest := func(keys []store.Key) (millis float64) {
			for _, k := range keys {
				began := time.Now()
				take(k)
				millis = max(millis, time.Since(began).Seconds()*1000)
			}
			return millis
		}
		filling, evicting = append(filling, longest(keys[:1_000_000])), append(evicting, longest(keys[1_000_000:]))
		now.Add(hour)
		expiring = append(expiring, longest(keys[:500_000]))
		done.Store(true)
		sweeper.Wait()
	})
	for i, phase := range []series{filling, evicting, expiring} {
		row([]string{"Filling", "Evicting a million", "All expiring at once"}[i], collector, phase.spread(1), fmt.Sprintf("%.1f", phase.quantile(1)))
	}
}
