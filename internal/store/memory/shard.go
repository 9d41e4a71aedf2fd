package memory

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

// shard is a chained hash table. A Go map would cost several times the bytes
// for each key, never shrink, and offer no way to resume a sweep. It fills one
// cache line, so no two locks share one.
type shard struct {
	mu      sync.Mutex
	buckets []*record // its length is a power of two
	records int32
	shrinks uint32 // counts the times that buckets has become shorter
	ticks   uint64 // counts visits and removals, to tell of changes

	offset     int64 // how far the system's clock is ahead; calendar windows are dated by it
	offsetSeen int64 // when offset was last confirmed
}

type record struct {
	key         store.Key
	next        *record
	seen        uint64 // its stamp from the table's recency, or 0
	sparedUntil int64  // while out of quota or banned; otherwise 0
	ledger      ledger.Ledger
}

const (
	recordBytes = int64(unsafe.Sizeof(record{}))
	bucketBytes = int64(unsafe.Sizeof((*record)(nil)))
)

func (r *record) bytes() int64 { return recordBytes + r.ledger.HeapBytes() }

func (s *shard) bucket(hash uint64) **record {
	return &s.buckets[hash/shardCount&uint64(len(s.buckets)-1)]
}

// find returns the pointer that leads to the key's record, or nil.
func (s *shard) find(hash uint64, key store.Key) **record {
	if s.records == 0 {
		return nil
	}
	for link := s.bucket(hash); *link != nil; link = &(*link).next {
		if (*link).key == key {
			return link
		}
	}
	return nil
}

func (t *Table) insert(s *shard, hash uint64, r record) *record {
	if 2*int(s.records) >= 3*len(s.buckets) {
		t.resize(s, max(1, 2*len(s.buckets)))
	}
	bucket := s.bucket(hash)
	r.next, *bucket = *bucket, &r
	s.records++
	t.keys.Add(1)
	t.Budget.Add(r.bytes())
	return &r
}

func (t *Table) remove(s *shard, link **record) {
	r := *link
	*link = r.next
	s.records--
	s.ticks++
	t.spare(r, 0)
	t.keys.Add(-1)
	t.Budget.Add(-r.bytes())
	t.bans.Delete(r.key)
}

// shrink gives back the buckets of a shard that has lost most of its keys.
func (t *Table) shrink(s *shard) {
	if records := int(s.records); 4*records < len(s.buckets) {
		t.resize(s, min(2*records, 1<<bits.Len(uint(records))))
	}
}

func (t *Table) resize(s *shard, size int) {
	old := s.buckets
	if size < len(old) {
		s.shrinks++
	}
	s.buckets = make([]*record, size)
	t.Budget.Add(int64(size-len(old)) * bucketBytes)
	for _, r := range old {
		for r != nil {
			next, bucket := r.next, s.bucket(t.hash(r.key))
			r.next, *bucket = *bucket, r
			r = next
		}
	}
}
