package limiter

import (
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// markLife is how many milliseconds a mark lasts in a shared store unless its node
	// renews it. So the charges of a node that dies come to count as settled, and
	// its slots are free again.
	markLife = 15_000

	// localMarkLife is for good, since memory dies with its node.
	localMarkLife = 100 * algorithms.MaxSize

	// A slot's removal is tried for about a minute while the store cannot be reached. Its
	// mark would expire unaided, but a store that has hung may set it only when it wakes.
	// Few of the tries may reach the store, or a key that always fails would flood it.
	slotRemovals, sentSlotRemovals = 240, 3

	// Renewals fall due at this many moments of their period.
	renewalBeats = 10
)

// markTimes are a limiter's times for the upkeep of marks.
type markTimes struct {
	renewEvery time.Duration
	retryAfter time.Duration // a call that has failed

	// An outage that lasts longOutage can let the marks of running requests expire.
	// Nodes then have renewWithin to set them again, before any ban starts.
	longOutage, renewWithin time.Duration
}

var usualMarkTimes = markTimes{renewEvery: 5 * time.Second, retryAfter: 250 * time.Millisecond, longOutage: 7 * time.Second, renewWithin: time.Second}

// marksInDoubt reports whether a key's open charges may lack their marks in the shared store.
func (l *Limiter) marksInDoubt(key store.Key) bool {
	lasted, ago := l.Shared.LastOutage(key)
	return lasted >= l.longOutage && ago < l.renewWithin
}

// newMarking returns what sets a mark, in the shared store or in memory.
func newMarking(m store.InFlight, shared, read bool) *store.Tracking {
	if shared {
		return &store.Tracking{InFlight: m, Life: markLife, Read: read}
	}
	return &store.Tracking{InFlight: m, Life: localMarkLife, Read: read}
}

func newMarkID() uint64 { return rand.Uint64() | 1 }

// marker keeps up one request's mark in one store. The mark tells every node that the
// request's charge is open, or that it holds a slot.
type marker struct {
	limiter *Limiter
	key     store.Key
	limits  *store.Limits
	shared  bool

	// mu is held during a call, so that no renewal is sent after the removal.
	mu     sync.Mutex
	mark   store.InFlight
	stored bool // the store may have the mark
	timer  *time.Timer

	// Only the removal of a slot is tried again. These count the tries that have failed.
	hadSlot                bool
	removals, sentRemovals int
}

func (l *Limiter) newMarker(key store.Key, limits *store.Limits, shared bool, mark store.InFlight) *marker {
	return &marker{limiter: l, key: key, limits: limits, shared: shared, mark: mark, hadSlot: mark.Slot}
}

// markerOf takes over the mark that a take has set, if it has.
func (l *Limiter) markerOf(c *call) *marker {
	if !c.result.OK || c.op.Tracking == nil {
		return l.newMarker(c.op.Key, c.op.Limits, c.shared, store.InFlight{})
	}
	m := l.newMarker(c.op.Key, c.op.Limits, c.shared, c.op.Tracking.InFlight)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note(c, nil)
	return m
}

// marksCharge reports whether the mark shows a charge as open. A nil marker has none.
func (m *marker) marksCharge() bool {
	if m == nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.mark.Amount > 0
}

// changeWith runs a correction, and in the same step changes the mark.
func (m *marker) changeWith(c *call, amount int64, slot, read bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.mark.ID == 0 && amount > 0 {
		m.mark.ID = newMarkID()
	}
	m.mark.Amount, m.mark.Slot = amount, slot
	if m.mark.ID != 0 || read || m.limits.HasSlots {
		c.op.Tracking = newMarking(m.mark, m.shared, read)
	}
	err := m.limiter.change(c)
	m.note(c, err)
	return err
}

// dropSlot removes a mark that still holds a slot, and nothing else.
func (m *marker) dropSlot() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.mark.Slot {
		m.mark.Slot = false
		m.write()
	}
}

// writeAfter has the mark written or removed in the background.
func (m *marker) writeAfter(wait time.Duration) { m.timer = time.AfterFunc(wait, m.renew) }

func (m *marker) renew() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.write()
}

// write sets, renews or removes the mark. It needs the lock, as writeAfter and note do.
func (m *marker) write() {
	if m.mark.Empty() && !m.stored {
		m.stopTimer()
		return
	}
	c := newCall(store.Op{Kind: store.Take, Key: m.key, Limits: m.limits, Cost: 1, Tracking: newMarking(m.mark, m.shared, false)}, m.shared)
	defer c.free()
	m.note(c, m.limiter.do(c))
}

// note learns what a call has done to the mark, and sees to the next.
func (m *marker) note(c *call, err error) {
	if c.op.Amount > 0 && err == nil {
		m.mark.Generation, m.mark.Time = c.result.Generation, c.result.Now
	}
	m.stopTimer()
	done := err == nil && !c.result.Untracked
	switch {
	case !m.mark.Empty():
		m.stored = m.stored || !shared.NeverRan(err)
		if m.shared {
			m.writeAfter(m.limiter.untilRenewal(done))
		}
	case done || errors.Is(err, shared.ErrBusy) && !shared.NeverRan(err):
		m.stored = false // a removal that a backlog has made late still runs
	case m.hadSlot:
		m.removals++
		if err != nil && !shared.NeverRan(err) {
			m.sentRemovals++
		}
		if m.removals < slotRemovals && m.sentRemovals < sentSlotRemovals {
			m.writeAfter(m.limiter.retryAfter)
		}
	}
}

func (m *marker) stopTimer() {
	if m.timer != nil {
		m.timer.Stop()
	}
}

// untilRenewal has renewals fall due together, so that a key's marks are rewritten once for many.
func (t markTimes) untilRenewal(lastWorked bool) time.Duration {
	if !lastWorked {
		return t.retryAfter
	}
	return t.renewEvery - time.Duration(time.Now().UnixNano())%(t.renewEvery/renewalBeats)
}
