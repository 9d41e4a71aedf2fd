package telemetry

import (
	"cmp"
	"hash/maphash"
	"slices"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

const (
	topSets, topWays = 256, 8

	// "Lately" is this period, in milliseconds, and the one before it.
	topPeriod = 5 * 60 * 1000

	// A key that goes unrefused for this long past its wait has stopped being
	// refused. Without it, one that rides its limit would start over all the time.
	quietPeriod = 10 * 1000
)

var topSeed = maphash.MakeSeed()

// top counts the refusals of a fixed number of keys.
//
// A key can sit only in one set, where a newcomer replaces the least refused.
// A flood of distinct keys therefore churns through the last places and leaves
// the leaders alone. Counts are never too high.
type top [topSets]struct {
	mu      sync.Mutex
	entries *[topWays]topEntry // made on first use
}

type topEntry struct {
	key               key.Key
	size              int64 // of the window that last refused it
	last              int64
	current, previous int64 // refusals in the period of last, and the one before
	announcedUntil    int64
}

func (e *topEntry) counts(now int64) (current, previous int64) {
	switch now/topPeriod - e.last/topPeriod {
	case 0:
		return e.current, e.previous
	case 1:
		return 0, e.current
	}
	return 0, 0
}

func (e *topEntry) refusals(now int64) int64 {
	current, previous := e.counts(now)
	return current + previous
}

// record counts a refusal, and reports whether to announce it: whether the key has just started being
// refused and the throttle allows a line. If the throttle does not, the key's next refusal asks again.
// With a nil throttle, nothing is announced.
func (t *top) record(k *key.Key, size, wait, now int64, lines *throttle) (announce bool) {
	set := &t[maphash.Comparable(topSeed, k.Digest)%topSets]
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.entries == nil {
		set.entries = new([topWays]topEntry)
	}

	e := &set.entries[0]
	for i := range set.entries {
		other := &set.entries[i]
		if other.key.Digest == k.Digest {
			e = other
			break
		}
		if cmp.Or(cmp.Compare(other.refusals(now), e.refusals(now)), cmp.Compare(other.last, e.last)) < 0 {
			e = other
		}
	}
	if e.key.Digest != k.Digest {
		*e = topEntry{}
	}
	now = max(now, e.last)
	e.current, e.previous = e.counts(now)
	e.current++
	e.key, e.size, e.last = *k, size, now
	if lines == nil {
		return false
	}

	announced := now < e.announcedUntil
	announce = !announced && lines.allow()
	if announced || announce {
		if wait == algorithms.Never {
			wait = 0
		}
		e.announcedUntil = now + wait + quietPeriod
	}
	return announce
}

// TopKey is a key that was refused lately.
type TopKey struct {
	Key      key.Key
	Refusals int64
	Window   string // that last refused it, or "ban"
	Ago      int64  // milliseconds since then
}

func (t *top) list(n int, now int64) []TopKey {
	var keys []TopKey
	for i := range t {
		set := &t[i]
		set.mu.Lock()
		if set.entries != nil {
			for _, e := range set.entries {
				if refusals := e.refusals(max(now, e.last)); refusals > 0 {
					keys = append(keys, TopKey{Key: e.key, Refusals: refusals, Window: windowName(e.size), Ago: max(0, now-e.last)})
				}
			}
		}
		set.mu.Unlock()
	}
	slices.SortFunc(keys, func(a, b TopKey) int {
		return cmp.Or(cmp.Compare(b.Refusals, a.Refusals), cmp.Compare(a.Ago, b.Ago), slices.Compare(a.Key.Digest[:], b.Key.Digest[:]))
	})
	return keys[:min(n, len(keys))]
}
