package keymap

import (
	"runtime"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func keyOf(n int) store.Key { return store.Key{byte(n), byte(n >> 8), byte(n >> 16)} }

func put[V any](m *Map[V], n int, value V, heapBytes int64) {
	s := m.Lock(keyOf(n))
	defer s.Unlock()
	s.Put(keyOf(n), value, heapBytes)
}

func TestBytesCountInThePartAndInTheWhole(t *testing.T) {
	whole := new(Budget)
	a, b := &Map[int]{Budget: whole.Part()}, &Map[int]{Budget: whole.Part()}
	put(a, 1, 7, 0)
	entry := whole.Used()
	put(a, 1, 8, 1000)
	put(b, 1, 9, 0)
	if a.Budget.Used() != entry+1000 || whole.Used() != 2*entry+1000 || a.Load(keyOf(1)) != 8 || a.Load(keyOf(2)) != 0 {
		t.Errorf("an entry takes %d bytes, the part %d and the whole %d", entry, a.Budget.Used(), whole.Used())
	}
	a.Delete(keyOf(1))
	a.Delete(keyOf(1))
	if a.Budget.Used() != 0 || whole.Used() != entry {
		t.Errorf("the part is left with %d bytes, and the whole with %d", a.Budget.Used(), whole.Used())
	}
}

func TestAMapHoldsNoMoreThanItCountsAndGivesItBack(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	m, before := &Map[int]{Budget: new(Budget)}, heap()
	for n := range 100_000 {
		put(m, n, n, 0)
	}
	if held := heap() - before; held > m.Budget.Used() || held < m.Budget.Used()/3 {
		t.Errorf("it holds %d bytes, and counts %d", held, m.Budget.Used())
	}
	m.Sweep(func(n int) bool { return n != 5 })
	if m.Load(keyOf(5)) != 5 || m.Load(keyOf(6)) != 0 {
		t.Error("the sweep dropped the wrong keys")
	}
	m.Sweep(func(int) bool { return true })
	if held := heap() - before; held > 64<<10 || m.Budget.Used() != 0 {
		t.Errorf("empty, it holds %d bytes, and counts %d", held, m.Budget.Used())
	}
}
