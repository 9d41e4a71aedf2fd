// Package keymap is the table in which a node keeps anything for a key beside its usage.
// Its bytes count against the zone's max_size.
package keymap

import (
	"hash/maphash"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Shards is how many locks a Map has.
const Shards = 32

const (
	// smallMap entries fit into the smallest Go map, which is kept when it empties.
	smallMap = 8

	// sweepStep entries are swept under one hold of a lock.
	sweepStep = 1024
)

// Budget counts bytes. It has no ceiling, since a Budget outlives the config that sets the ceiling.
type Budget struct {
	whole *Budget
	bytes atomic.Int64
}

// Part returns a budget whose bytes count in b too.
func (b *Budget) Part() *Budget { return &Budget{whole: b} }

// Add counts bytes, or gives them back.
func (b *Budget) Add(bytes int64) {
	for ; b != nil && bytes != 0; b = b.whole {
		b.bytes.Add(bytes)
	}
}

// Used returns the bytes that are counted.
func (b *Budget) Used() int64 { return b.bytes.Load() }

// Map has a value for some keys. It takes next to no memory until it is first used.
type Map[V any] struct {
	Budget *Budget
	shards atomic.Pointer[[Shards]Shard[V]]
}

// Shard is some of a Map's keys. Its methods need its lock.
type Shard[V any] struct {
	sync.Mutex
	budget  *Budget
	entries map[store.Key]entry[V]
	grown   bool
}

type entry[V any] struct {
	value V
	bytes int64
}

// Clients can choose digests, but not their shard.
var seed = maphash.MakeSeed()

// Lock returns the key's shard, which the caller must unlock.
func (m *Map[V]) Lock(key store.Key) *Shard[V] {
	if m.shards.Load() == nil {
		shards := new([Shards]Shard[V])
		for i := range shards {
			shards[i].budget = m.Budget
		}
		m.shards.CompareAndSwap(nil, shards)
	}
	s := &m.shards.Load()[maphash.Comparable(seed, key)%Shards]
	s.Lock()
	return s
}

// Load returns the key's value, or the zero value.
func (m *Map[V]) Load(key store.Key) (value V) {
	if m.shards.Load() == nil {
		return value
	}
	s := m.Lock(key)
	defer s.Unlock()
	return s.Get(key)
}

// Delete removes the key's value, if it has one.
func (m *Map[V]) Delete(key store.Key) {
	if m.shards.Load() != nil {
		s := m.Lock(key)
		defer s.Unlock()
		s.Delete(key)
	}
}

// Sample calls visit for at most n entries, from a random place, each under its shard's lock.
func (m *Map[V]) Sample(n int, visit func(store.Key, V)) {
	shards, first := m.shards.Load(), rand.IntN(Shards)
	for i := 0; shards != nil && i < Shards && n > 0; i++ {
		s := &shards[(first+i)%Shards]
		s.Lock()
		for key, e := range s.entries {
			visit(key, e.value)
			if n--; n == 0 {
				break
			}
		}
		s.Unlock()
	}
}

// Sweep removes the values for which drop returns true. It calls drop under the shard's lock.
func (m *Map[V]) Sweep(drop func(V) bool) {
	if shards := m.shards.Load(); shards != nil {
		for i := range shards {
			shards[i].sweep(drop)
		}
	}
}

func (s *Shard[V]) sweep(drop func(V) bool) {
	s.Lock()
	defer s.Unlock()
	seen := 0
	for key := range s.entries {
		// The entry is read anew, as the shard may have replaced its map while it was unlocked.
		if e, found := s.entries[key]; found && drop(e.value) {
			s.Delete(key)
		}
		seen++
		if seen%sweepStep == 0 {
			s.Unlock() // lets requests in
			s.Lock()
		}
	}
}

// Get returns the key's value, or the zero value.
func (s *Shard[V]) Get(key store.Key) V { return s.entries[key].value }

// Put sets the key's value, which holds heapBytes outside itself.
func (s *Shard[V]) Put(key store.Key, value V, heapBytes int64) {
	if s.entries == nil {
		s.entries = map[store.Key]entry[V]{}
	}
	// A map that has just doubled uses 7 of 16 slots, and each slot has a control byte.
	e := entry[V]{value, heapBytes + int64(unsafe.Sizeof(key)+unsafe.Sizeof(entry[V]{})+1)*16/7}
	s.budget.Add(e.bytes - s.entries[key].bytes)
	s.entries[key] = e
	s.grown = s.grown || len(s.entries) > smallMap
}

// Delete removes the key's value, if it has one.
func (s *Shard[V]) Delete(key store.Key) {
	s.budget.Add(-s.entries[key].bytes)
	delete(s.entries, key)
	if s.grown && len(s.entries) == 0 {
		s.entries, s.grown = nil, false // a Go map never shrinks
	}
}
