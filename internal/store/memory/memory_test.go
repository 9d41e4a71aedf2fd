package memory

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/storetest"
)

func TestConformance(t *testing.T) {
	var table *Table
	storetest.Run(t, storetest.Harness{
		Local: true,
		Open: func(_ *testing.T, _ int, clock func() int64) []store.Store {
			table = NewTable(clock)
			return []store.Store{&Store{Table: table, MaxBytes: 1 << 30}}
		},
		Dump: func(_ *testing.T, zone string) string {
			var dump []byte
			if strings.HasSuffix(zone, store.InFlightSuffix) {
				table.inFlight.Sweep(func(list ledger.InFlightList) bool {
					dump = fmt.Append(dump, list)
					return false
				})
				return string(dump)
			}
			for i := range table.shards {
				for _, r := range table.shards[i].buckets {
					for ; r != nil; r = r.next {
						dump = r.ledger.Encode(dump)
					}
				}
			}
			return string(dump)
		},
	})
}

// fixture is a store with one rate, on a clock that the test moves.
type fixture struct {
	Store
	now    int64
	op     store.Op
	result store.Result
}

func newFixture(algorithm algorithms.Algorithm, limit, size, maxBytes int64) *fixture {
	f := &fixture{now: 1_744_934_400_000}
	f.Store = Store{Table: NewTable(func() int64 { return f.now }), MaxBytes: maxBytes}
	f.op = store.Op{Cost: 1, Amount: 1, Limits: &store.Limits{
		Algorithm: algorithm, MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: limit, Size: size}},
	}}
	return f
}

func (f *fixture) take(key int) bool {
	binary.LittleEndian.PutUint64(f.op.Key[:], uint64(key))
	_ = f.Do(&f.op, &f.result)
	return f.result.OK
}

// heapGrowth returns the live heap that fill adds.
func heapGrowth(f *fixture, fill func()) int64 {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&before)
	fill()
	runtime.GC()
	runtime.ReadMemStats(&after)
	runtime.KeepAlive(f)
	return int64(after.HeapAlloc) - int64(before.HeapAlloc)
}

const hour = 3_600_000

func TestAKeyWithOneRequestIsSmallAtAnyLimit(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		// 50,000 keys lie just past a doubling of the buckets, the worst case.
		for _, keys := range []int{1000, 50_000} {
			f := newFixture(algorithm, 1_000_000, 60_000, 1<<30)
			grown := heapGrowth(f, func() {
				for key := range keys {
					f.take(key)
				}
			})
			if perKey := grown / int64(keys); perKey > 128 {
				t.Errorf("%s: each of %d keys holds %d bytes; want at most 128", algorithm, keys, perKey)
			}
		}
	}
}

func TestALogOfAThousandIsCompact(t *testing.T) {
	for _, size := range []int64{60_000, hour, 24 * hour} {
		f := newFixture(algorithms.Log, 1000, size, 1<<30)
		grown := heapGrowth(f, func() {
			for range 1000 {
				f.now += size / 1001
				for key := range 100 {
					f.take(key)
				}
			}
		})
		if grown/100 > 4500 || f.result.Readings[0].Current != 1000 {
			t.Errorf("a log of %d over %d ms holds %d bytes; want at most 4500", f.result.Readings[0].Current, size, grown/100)
		}
	}
}

func TestForcedChargesKeepALogBounded(t *testing.T) {
	f := newFixture(algorithms.Log, 5, hour, 1<<30)
	f.op.Kind, f.op.Limits.MaxEntries = store.Attempt, 100
	for range 100_000 {
		f.now += 30
		f.take(1)
	}
	if bytes := f.Table.Stats().Bytes; bytes > 2000 {
		t.Errorf("the key holds %d bytes", bytes)
	}
}

func TestADecisionForAKnownKeyAllocatesNothing(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		f := newFixture(algorithm, 100, 1000, 1<<30)
		thousand := func() {
			for range 1000 {
				f.now += 7
				f.take(1)
			}
		}
		if allocations := testing.AllocsPerRun(5, thousand); allocations != 0 {
			t.Errorf("%s: %v allocations in 1000 decisions", algorithm, allocations)
		}
	}
}

func TestSweepFreesIdleKeysOnly(t *testing.T) {
	f := newFixture(algorithms.Log, 1, 1000, 1<<30)
	for key := range 100_000 {
		f.take(key)
	}
	f.now += 999
	f.take(-1)
	f.Table.Sweep()
	if keys := f.Table.Stats().Keys; keys != 100_001 {
		t.Fatalf("%d keys before any is idle; want 100001", keys)
	}
	f.now++
	f.Table.Sweep()
	if f.take(-1) {
		t.Error("the sweep forgave a live key")
	}
	f.now += 1000
	f.Table.Sweep()
	if stats := f.Table.Stats(); stats != (Stats{}) || f.Table.sparedBytes.Load() != 0 {
		t.Errorf("an idle table has %+v, with %d bytes spared", stats, f.Table.sparedBytes.Load())
	}
}

func TestAFloodOfKeysForgivesNoLimitedKey(t *testing.T) {
	const ceiling, limited, newcomer = 1 << 20, -1, -2
	f := newFixture(algorithms.Log, 3, hour, ceiling)
	for range 3 {
		f.take(limited)
	}
	passed := 0
	grown := heapGrowth(f, func() {
		for key := range 10 * ceiling / int(recordBytes) {
			f.take(key)
			if key > 30_000 && key%1000 == 0 && f.take(newcomer) {
				passed++
			}
		}
	})
	if f.take(limited) || passed != 3 {
		t.Errorf("the limited key passed: %t; the newcomer passed %d times, want 3", f.result.OK, passed)
	}
	if grown > ceiling*11/10 || grown < ceiling*9/10 || f.Table.Stats().Evictions == 0 {
		t.Errorf("the heap grew by %d under a ceiling of %d: %+v", grown, ceiling, f.Table.Stats())
	}
}

func TestAFloodOfLimitedKeysLeavesRoomForNewcomers(t *testing.T) {
	const ceiling = 1 << 20
	f := newFixture(algorithms.Counter, 3, hour, ceiling)
	passed := 0
	for key := range 50_000 {
		for range 3 {
			f.take(key)
		}
		if key > 30_000 && key%200 == 0 && f.take(-1) {
			passed++
		}
	}
	if stats := f.Table.Stats(); passed != 3 || stats.Bytes > ceiling {
		t.Errorf("the newcomer passed %d times, want 3; the table has %+v", passed, stats)
	}
}
