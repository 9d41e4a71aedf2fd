package backend

import (
	"math"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
)

const (
	// The readings take up to one part in readingShare of max_size.
	readingShare = 8

	// A reading that is older when the store fails, in milliseconds, may have missed a reset on another node.
	readingLife = 10 * 60 * 1000
)

// lastReadings has what a shared store last said of each key's long windows. The fallback goes on from there.
type lastReadings struct {
	keys  keymap.Map[*reading]
	clock func() int64

	// failingSince is 0 while the store answers. No reading ages meanwhile, since no node can change a key.
	failingSince atomic.Int64
	hasAnswered  atomic.Bool // whether the store has answered since the node started
}

// reading is one key's usage of its long windows. Its times are on the node's clock.
type reading struct {
	time    int64
	windows []windowReading
}

type windowReading struct {
	size int64
	algorithms.Reading
}

func (r *reading) usage() (most int64) {
	for _, w := range r.windows {
		most = max(most, w.Current+w.Previous)
	}
	return most
}

// noteAnswer is told how each call has ended.
func (l *lastReadings) noteAnswer(err error) {
	switch failing := l.failingSince.Load() != 0; {
	case err != nil && !failing:
		l.failingSince.Store(l.clock())
	case err == nil && (failing || !l.hasAnswered.Load()):
		l.failingSince.Store(0)
		l.hasAnswered.Store(true)
	}
}

func (l *lastReadings) isStale(r *reading) bool {
	now := l.failingSince.Load()
	if now == 0 {
		now = l.clock()
	}
	return now-r.time > readingLife
}

// learn keeps a result's usage. Unless add is set, it only replaces an earlier reading.
func (l *lastReadings) learn(from *Remote, op *store.Op, result *store.Result, add bool) {
	// Pending logins would lock out a client that has never failed one.
	mayBePending := from.RefundsMost && result.Pending == nil
	if from.OnError == OnErrorDeny || len(result.Readings) == 0 || mayBePending || !op.Limits.HasLongWindow() {
		return
	}
	shard := l.keys.Lock(op.Key)
	r := shard.Get(op.Key)
	isNew := r == nil
	if isNew && !add {
		shard.Unlock()
		return
	}
	if isNew {
		r = new(reading)
	}
	room := cap(r.windows)
	r.set(op, result, l.clock(), from.RefundsMost)
	if cap(r.windows) != room {
		shard.Put(op.Key, r, int64(unsafe.Sizeof(*r))+int64(cap(r.windows))*int64(unsafe.Sizeof(windowReading{})))
	}
	shard.Unlock()
	if isNew {
		l.makeRoom(from.Fallback)
	}
}

func (r *reading) set(op *store.Op, result *store.Result, now int64, settledOnly bool) {
	r.time, r.windows = now, r.windows[:0]
	for i, w := range op.Limits.Windows {
		if !store.IsLong(w.Size) {
			continue
		}
		usage := result.Readings[i].Reading
		if usage.RiseEntry != 0 {
			usage.RiseEntry += now - result.Clock
		}
		if settledOnly {
			usage.Current = max(0, usage.Current-result.Pending[i])
		}
		r.windows = append(r.windows, windowReading{w.Size, usage})
	}
}

// makeRoom forgets the smallest usage of a sample, so that invented keys push out no customer.
func (l *lastReadings) makeRoom(within *Local) {
	for evicted := 0; l.keys.Budget.Used() > within.MaxBytes/readingShare && evicted < evictionSample; evicted++ {
		var victim store.Key
		least := int64(math.MaxInt64)
		l.keys.Sample(2*evictionSample, func(key store.Key, r *reading) {
			if usage := r.usage(); usage < least {
				victim, least = key, usage
			}
		})
		l.keys.Delete(victim)
	}
	within.MakeRoom()
}

// take removes a key's reading, and returns an element for each window. It returns none if there is no reading to trust.
func (l *lastReadings) take(key store.Key, limits *store.Limits) (readings []algorithms.Reading, at int64) {
	shard := l.keys.Lock(key)
	defer shard.Unlock()
	r := shard.Get(key)
	if shard.Delete(key); r == nil || l.isStale(r) {
		return nil, 0
	}
	readings = make([]algorithms.Reading, len(limits.Windows))
	for _, w := range r.windows {
		if i := slices.IndexFunc(limits.Windows, func(limit algorithms.Window) bool { return limit.Size == w.size }); i >= 0 {
			readings[i] = w.Reading
		}
	}
	return readings, r.time
}
