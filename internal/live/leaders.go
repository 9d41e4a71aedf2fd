package live

import (
	"hash/maphash"
	"math"
	"slices"
	"sync"
)

const sets, ways = 128, 8

var seed = maphash.MakeSeed()

type count struct{ requests, refused int64 }

// over returns r with the count's rates. A request may have arrived before the sample in which it is refused.
func (c count) over(seconds float64, r Rate) Rate {
	perSecond := func(n int64) float64 { return math.Round(10*float64(n)/seconds) / 10 }
	r.Requests, r.Refused = perSecond(max(c.requests, c.refused)), perSecond(c.refused)
	return r
}

// leaders counts a fixed number of values, in a set-associative table. A value hashes to one set,
// where a newcomer replaces the least counted entry, or the oldest in a tie. So a flood of distinct
// values does not evict the heaviest.
type leaders[T comparable] struct {
	keep func(T) T // copies a value that would hold on to its request; nil if none does

	sets [sets]struct {
		sync.Mutex
		hashes [ways]uint64
		counts [ways]count
		values [ways]T
		last   int // the way that was replaced last
	}
}

func (l *leaders[T]) add(value T, c count) {
	hash := maphash.Comparable(seed, value)
	set := &l.sets[hash%sets]
	set.Lock()
	defer set.Unlock()
	way := slices.Index(set.hashes[:], hash)
	if way < 0 {
		way = (set.last + 1) % ways
		for i := 2; i <= ways; i++ {
			if other := (set.last + i) % ways; set.counts[other].requests < set.counts[way].requests {
				way = other
			}
		}
		if l.keep != nil {
			value = l.keep(value)
		}
		set.hashes[way], set.counts[way], set.values[way], set.last = hash, count{}, value, way
	}
	set.counts[way].requests += c.requests
	set.counts[way].refused += c.refused
}

func (l *leaders[T]) rates(seconds float64, name func(T) Rate) (rates []Rate) {
	for i := range l.sets {
		set := &l.sets[i]
		set.Lock()
		for way, c := range set.counts {
			if c != (count{}) {
				rates = append(rates, c.over(seconds, name(set.values[way])))
			}
		}
		set.Unlock()
	}
	return rates
}
