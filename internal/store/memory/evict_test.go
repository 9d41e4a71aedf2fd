package memory

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

var ceilings = []int64{4 << 10, 64 << 10, 1 << 20}

// keysIn returns about how many keys of one entry fit under a ceiling.
func keysIn(ceiling int64) int { return int(ceiling / (recordBytes + 2*bucketBytes)) }

func (f *fixture) takeTimes(key, times int) {
	for range times {
		f.take(key)
	}
}

// flood has each of n keys, numbered from first, make so many requests.
func (f *fixture) flood(first, n, times int) {
	for key := range n {
		f.takeTimes(first+key, times)
	}
}

// holds reports whether the table has a key, and does not count as seeing it.
func (f *fixture) holds(key int) bool {
	return run(&f.Store, store.Op{Kind: store.Survey, Key: numbered(key), Limits: f.op.Limits}).Generation != 0
}

func (f *fixture) held(first, n int) (count int) {
	for key := range n {
		if f.holds(first + key) {
			count++
		}
	}
	return count
}

func (f *fixture) ban(key int, until int64) {
	f.take(key)
	run(&f.Store, store.Op{Kind: store.Ban, Key: numbered(key), Limits: f.op.Limits, Cost: 1, Amount: until, Receipt: f.result.Receipt()})
}

func TestInventedKeysPushOutNoCustomer(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		for _, ceiling := range ceilings {
			for _, customers := range []int{1, keysIn(ceiling) / 2} {
				f := newFixture(algorithm, 100, hour, ceiling)
				f.flood(0, customers, 2)
				f.flood(customers, max(5000, 5*keysIn(ceiling)), 1)
				if held, stats := f.held(0, customers), f.Table.Stats(); held != customers || stats.Bytes > ceiling {
					t.Errorf("%s under %d: %d of %d customers are left, in %+v", algorithm, ceiling, held, customers, stats)
				}
			}
		}
	}
}

func TestAKeyIsWorthItsLargestUsage(t *testing.T) {
	f := newFixture(algorithms.Log, 100, 1000, 4<<10)
	f.op.Limits.Windows = append(f.op.Limits.Windows, algorithms.Window{Limit: 100, Size: hour})
	f.takeTimes(0, 3)
	f.now += 1000
	f.flood(1, 1000, 2)
	if !f.holds(0) {
		t.Error("a key was forgotten because its short window was empty")
	}
}

func TestOfEqualKeysTheLeastRecentlySeenGo(t *testing.T) {
	const ceiling = 1 << 20
	f, n := newFixture(algorithms.Log, 100, hour, ceiling), keysIn(ceiling)
	for key := range n + n/4 {
		f.now++
		f.take(key)
	}
	if oldest, later := f.held(0, n/8), f.held(n/3, n/8); oldest > later/2 {
		t.Errorf("%d of the oldest keys are left, and %d of as many later ones", oldest, later)
	}
}

func TestANewKeyIsStoppedInATableOfLargerOnes(t *testing.T) {
	for _, ceiling := range ceilings {
		f, n := newFixture(algorithms.Log, 5, hour, ceiling), keysIn(ceiling)
		f.flood(1, 2*n, 2)
		passed := 0
		for guess := range 20 {
			if f.take(0) {
				passed++
			}
			f.flood((2+guess)*n+1, n/8, 2)
		}
		if passed != 5 {
			t.Errorf("under %d, %d guesses passed; want 5", ceiling, passed)
		}
	}
}

func TestBusyKeysDoNotAgeANewOne(t *testing.T) {
	const ceiling = 64 << 10
	f, n := newFixture(algorithms.Log, 1_000_000, hour, ceiling), keysIn(ceiling)
	f.flood(1, 2*n, 2)
	f.take(0)
	for range 10 * n {
		f.flood(1, 3, 1)
	}
	f.flood(3*n, n/8, 2)
	if !f.holds(0) {
		t.Error("the new key was forgotten")
	}
}

func TestABanOutlastsAFloodWhenMostKeysAreBanned(t *testing.T) {
	const ceiling = 64 << 10
	f, n := newFixture(algorithms.Log, 5, 1000, ceiling), keysIn(ceiling)
	banned := n * 6 / 10
	for key := range banned {
		f.ban(key, f.now+hour)
	}
	f.now += 1000
	f.flood(banned, 5*n, 1)
	if held := f.held(0, banned); held != banned {
		t.Errorf("%d of %d bans are left", held, banned)
	}
}

func TestAKeyAtItsLimitIsSparedAfterARestart(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		before, after := newFixture(algorithm, 3, hour, 4<<10), newFixture(algorithm, 100, hour, 4<<10)
		before.takeTimes(0, 3)
		before.takeTimes(1, 2)
		rates := []algorithms.Window{{Limit: 3, Size: hour}, {Limit: 0, Size: store.Concurrent}}
		if err := load(&after.Store, snapshotOf(t, &before.Store, algorithm), algorithm, rates...); err != nil {
			t.Fatal(err)
		}
		after.flood(2, 1000, 4)
		if !after.holds(0) || after.holds(1) {
			t.Errorf("%s: the limited key is held: %t; the other: %t", algorithm, after.holds(0), after.holds(1))
		}
	}
}

func TestEvictedHearsOfLiveKeysOnly(t *testing.T) {
	f, calls := newFixture(algorithms.Log, 5, 1000, 4<<10), 0
	f.Evicted = func() {
		calls++
		f.Table.Sweep() // takes every lock
	}
	for key := range 200 {
		f.now += 1000
		f.take(key)
	}
	if calls != 0 {
		t.Fatalf("%d calls for idle keys", calls)
	}
	for key := range 200 {
		before, evictions := calls, f.Table.Stats().Evictions
		f.take(1000 + key)
		if want := min(1, int(f.Table.Stats().Evictions-evictions)); calls-before != want {
			t.Fatalf("%d calls; want %d", calls-before, want)
		}
	}
	if calls == 0 {
		t.Error("nothing was evicted")
	}
}

func TestAKeyLargerThanTheCeilingIsStillCounted(t *testing.T) {
	f := newFixture(algorithms.Log, 5000, hour, 4<<10)
	for range 5000 {
		f.now++
		f.take(0)
	}
	if f.take(0) {
		t.Error("the key passed its limit")
	}
}

func TestConcurrentFloodsKeepTheCustomerAndTheAccounts(t *testing.T) {
	f := newFixture(algorithms.Log, 100, hour, 64<<10)
	var calls atomic.Int64
	f.Evicted = func() { calls.Add(1) }
	f.takeTimes(0, 2)
	var floods sync.WaitGroup
	for flood := range 4 {
		floods.Go(func() {
			for n := range 3000 {
				run(&f.Store, store.Op{Key: numbered(1 + 4*n + flood), Limits: f.op.Limits, Cost: 1, Amount: 1})
			}
		})
	}
	floods.Wait()
	stats := f.Table.Stats()
	if got := fmt.Sprint(f.holds(0), stats.Keys+stats.Evictions, stats.Bytes <= f.MaxBytes, calls.Load() > 0); got != "true 12001 true true" {
		t.Errorf("got %s, and %+v", got, stats)
	}
}
