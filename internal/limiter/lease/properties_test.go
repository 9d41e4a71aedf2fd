package lease

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// admission is a request that passed and kept its charge, timed by the clients' clock.
type admission struct{ sent, answered, cost int64 }

// witness is the naive model. It keeps every admission, and adds them up afterwards.
type witness struct {
	mu              sync.Mutex
	admitted        []admission
	leased, refused int
}

// request sends one, and after refundAfter gives its charge back, unless that is negative.
func (w *witness) request(f *fleet, m *member, cost int64, refundAfter time.Duration) {
	sent := time.Now().UnixMilli()
	t := f.send(m, cost)
	answered := time.Now().UnixMilli()
	refunds := t.Outcome == decision.Allowed && refundAfter >= 0
	if refunds {
		time.Sleep(refundAfter)
		t.refund()
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if t.Outcome == decision.Refused {
		w.refused++
	}
	if t.Source == decision.FromLease {
		w.leased++
	}
	if t.Outcome == decision.Allowed && !refunds {
		w.admitted = append(w.admitted, admission{sent, answered, cost})
	}
}

// within adds up the admissions that certainly lie from one time to another.
func (w *witness) within(from, to int64) (total int64) {
	first, _ := slices.BinarySearchFunc(w.admitted, from, func(a admission, from int64) int { return cmp.Compare(a.sent, from) })
	for _, a := range w.admitted[first:] {
		if a.sent > to {
			break
		}
		if a.answered <= to {
			total += a.cost
		}
	}
	return total
}

// checkNeverOver holds a log to every span, and a counter to its estimate.
func (w *witness) checkNeverOver(f *fleet) {
	slices.SortFunc(w.admitted, func(a, b admission) int { return cmp.Compare(a.sent, b.sent) })
	for _, limit := range f.Limits.Windows {
		if w.within(0, algorithms.Never) <= limit.Limit {
			continue
		}
		for _, a := range w.admitted {
			now := a.answered
			usage := w.within(now-limit.Size+1, now)
			if f.Limits.Algorithm == algorithms.Counter {
				bucket := now - now%limit.Size
				usage = w.within(bucket, now) + w.within(bucket-limit.Size, bucket-1)*(bucket+limit.Size-now)/limit.Size
			}
			if usage > limit.Limit {
				f.Fatalf("at %d ms, %+v holds %d", now-f.Began.UnixMilli(), limit, usage)
			}
		}
	}
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// unsteady returns a network on which one call in ten is late by up to two lives.
func unsteady(seed uint64, life time.Duration, faulty bool) func(*store.Op) fleettest.Network {
	var mu sync.Mutex
	random := rand.New(rand.NewPCG(seed, 0))
	delay := func() time.Duration {
		if random.IntN(20) == 0 {
			return time.Duration(random.Int64N(int64(2 * life)))
		}
		return time.Duration(random.Int64N(int64(life / 20)))
	}
	return func(*store.Op) fleettest.Network {
		mu.Lock()
		defer mu.Unlock()
		p := fleettest.Network{There: delay(), Back: delay()}
		if faulty && random.IntN(60) == 0 {
			p.Lost = fleettest.ErrLost
		} else if faulty && random.IntN(60) == 0 {
			p.Unsent = shared.ErrDown
		}
		return p
	}
}

// randomTraffic has each node take bursts, trickles and pauses in turn, for some windows.
// If it is faulty, replies are lost and a node dies while it holds a lease.
func randomTraffic(f *fleet, w *witness, seed uint64, faulty bool) {
	short := f.Limits.Windows[0]
	window, life := time.Duration(short.Size)*time.Millisecond, time.Duration(lifeOf(f.Limits))*time.Millisecond
	var requests sync.WaitGroup
	for i, m := range f.members() {
		random := rand.New(rand.NewPCG(seed, uint64(i)))
		m.OverEach(unsteady(random.Uint64(), life, faulty))
		requests.Go(func() {
			for time.Since(f.Began) < 4*window {
				pause := window / time.Duration(short.Limit) * pick[time.Duration](random, 1, 3, 8, 20, 60) / 10
				for range arrivals(random, pause, pick(random, life/2, 2*life, 6*life)) {
					cost := pick[int64](random, 1, 1, 1, 1, 1, 1, 1, 0, 2, 5)
					refundAfter := pick(random, -1, -1, -1, -1, -1, -1, -1, -1, 0, life/2, 2*life)
					requests.Go(func() { w.request(f, m, cost, refundAfter) })
				}
				if faulty && m == f.c && time.Since(f.Began) > window && m.holds(f.Key) > 0 {
					m.Over(fleettest.Network{Unsent: fleettest.ErrLost})
					return
				}
				time.Sleep(pick(random, 0, 0, life/2, 3*life, window/4))
			}
		})
	}
	requests.Wait()
}

func TestLeasesNeverPassTheLimit(t *testing.T) {
	t.Parallel()
	for name, seeds := range map[string]uint64{"memory": 24, "redis": 2, "postgres": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := fleettest.Start(t, name)
			var leased, refused int
			for seed := range seeds {
				for _, algorithm := range bothAlgorithms {
					t.Run(fmt.Sprint(algorithm, "/seed ", seed), func(t *testing.T) {
						random, w, faulty := rand.New(rand.NewPCG(seed, 0)), new(witness), seed%2 == 1
						rates := append(per(pick[int64](random, 120, 200, 400), pick[int64](random, 1000, 5003, 60_000)), per(1e6, hour)...)
						inFleet(t, s, algorithm, rates, func(f *fleet) {
							f.Limits.MaxEntries = pick[int64](random, 10_000, 10_000, 10_000, 100, 1e7)
							randomTraffic(f, w, seed, faulty)
							w.checkNeverOver(f)

							// Without faults, nothing is forfeited either.
							time.Sleep(10 * time.Second)
							if used, kept := f.Used(), w.within(0, algorithms.Never); used < kept || !faulty && used != kept {
								f.Errorf("the store counts %d, and clients %d", used, kept)
							}
						})
						leased, refused = leased+w.leased, refused+w.refused
					})
				}
			}
			if leased < 100*int(seeds) || refused < 100*int(seeds) {
				t.Errorf("leases served only %d requests, and %d were refused", leased, refused)
			}
		})
	}
}

func TestLeasesAdmitNearlyWhatExactCountingDoes(t *testing.T) {
	t.Parallel()
	s := fleettest.Start(t, "memory")
	for _, algorithm := range bothAlgorithms {
		for _, percent := range []time.Duration{50, 100, 110, 200} {
			t.Run(fmt.Sprintf("%s/%d percent of the limit", algorithm, percent), func(t *testing.T) {
				// No window has longer leases for its size than this one.
				const limit, window = 500, 10 * time.Second
				inFleet(t, s, algorithm, per(limit, window.Milliseconds()), func(f *fleet) {
					compareWithExact(f, window/limit*100/percent, 20*window)
				})
			})
		}
	}
}

func compareWithExact(f *fleet, pause, lasting time.Duration) {
	for _, m := range f.members() {
		m.Over(fleettest.Network{There: time.Millisecond / 2, Back: time.Millisecond / 2})
	}
	exact := memory.Store{Table: memory.NewTable(f.a.clock), MaxBytes: 1 << 20}
	random, w, exactly := rand.New(rand.NewPCG(1, 2)), new(witness), 0
	var requests sync.WaitGroup
	for range arrivals(random, pause, lasting) {
		var result store.Result
		if exact.Do(&store.Op{Key: f.Key, Limits: f.Limits, Cost: 1, Amount: 1}, &result) == nil && result.OK {
			exactly++
		}
		m := pick(random, f.members()...)
		requests.Go(func() { w.request(f, m, 1, -1) })
	}
	requests.Wait()
	if 100*len(w.admitted) < 99*exactly || w.leased == 0 {
		f.Errorf("%d passed, %d of them from leases; exact counting admits %d", len(w.admitted), w.leased, exactly)
	}
	w.checkNeverOver(f)
}
