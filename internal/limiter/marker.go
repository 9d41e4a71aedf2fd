package limiter

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// markLife is how many milliseconds a mark lasts in a shared store unless its node
	// renews it. So the charges of a node that dies come to count as settled.
	markLife = 15_000

	// localMarkLife is for good, since memory dies with its node.
	localMarkLife = 100 * algorithms.MaxSize
)

// markTimes are a limiter's times for the upkeep of marks.
type markTimes struct {
	renewEvery time.Duration
	retryAfter time.Duration // a renewal that has failed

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
func newMarking(m store.Mark, shared, read bool) *store.Marking {
	if shared {
		return &store.Marking{Mark: m, Life: markLife, Read: read}
	}
	return &store.Marking{Mark: m, Life: localMarkLife, Read: read}
}

func newMarkID() uint64 { return rand.Uint64() | 1 }

// marker keeps up the store's mark of one charge, which tells every node that it is open.
type marker struct {
	limiter *Limiter
	key     store.Key
	limits  *store.Limits
	shared  bool

	// mu is held during a call, so that no renewal is sent after the removal.
	mu      sync.Mutex
	mark    store.Mark
	renewal *time.Timer
}

// newMarker takes over the mark of a take that has charged so much.
func (l *Limiter) newMarker(c *call, charged int64) *marker {
	m := &marker{limiter: l, key: c.op.Key, limits: c.op.Limits, shared: c.shared}
	if charged > 0 {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.mark = c.op.Marking.Mark
		m.note(c, nil)
	}
	return m
}

// set reports whether there is a mark to remove. A nil marker has none.
func (m *marker) set() bool {
	if m == nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.mark.Amount > 0
}

// changeWith runs a correction, and in the same step changes the mark to amount.
func (m *marker) changeWith(c *call, amount int64, read bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.mark.ID == 0 && amount > 0 {
		m.mark.ID = newMarkID()
	}
	m.mark.Amount = amount
	if m.mark.ID != 0 || read {
		c.op.Marking = newMarking(m.mark, m.shared, read)
	}
	err := m.limiter.change(c)
	m.note(c, err)
	return err
}

// note learns what the store has filled in, and sees to the renewal.
func (m *marker) note(c *call, err error) {
	if c.op.Amount > 0 && err == nil {
		m.mark.Generation, m.mark.Time = c.result.Generation, c.result.Now
	}
	if m.renewal != nil {
		m.renewal.Stop()
	}
	if m.shared && m.mark.Amount > 0 {
		m.renewal = time.AfterFunc(m.untilRenewal(c, err), m.renew)
	}
}

func (m *marker) untilRenewal(last *call, err error) time.Duration {
	if err != nil || last.result.Unmarked {
		return m.limiter.retryAfter
	}
	return m.limiter.renewEvery
}

func (m *marker) renew() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.mark.Amount == 0 {
		return
	}
	c := newCall(store.Op{Kind: store.Take, Key: m.key, Limits: m.limits, Cost: 1, Marking: newMarking(m.mark, true, false)}, true)
	defer c.free()
	err := m.limiter.do(c)
	m.renewal.Reset(m.untilRenewal(c, err))
}
