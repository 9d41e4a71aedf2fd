package limiter

import (
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// markLife is how many milliseconds a mark lasts in a shared store unless its node
	// renews it, or up to twice that with the counter. So the charges of a node that
	// dies come to count as settled. It is a size that a zone's own windows hardly have.
	markLife = 14_999

	renewEvery   = 5 * time.Second
	renewRetries = 20 // in the time between two renewals, while they fail

	// markSuffix makes a zone's name into one that no zone can have, and that a
	// right to the zone's keys still covers. Stored keys carry it.
	markSuffix = ":.open"
)

// markLimits returns the limits of a key's marks. They mirror the key's own, so that
// a mark leaves each window when its charge does. In a shared store one last window
// of markLife tells how much of that is still alive.
func markLimits(limits *store.Limits, shared bool) *store.Limits {
	if !shared {
		return limits
	}
	marks := *limits
	marks.Zone += markSuffix
	marks.Windows = make([]algorithms.Window, 0, len(limits.Windows)+1)
	for _, w := range limits.Windows {
		if w.Size != markLife {
			marks.Windows = append(marks.Windows, w)
		}
	}
	marks.Windows = append(marks.Windows, algorithms.Window{Limit: algorithms.MaxLimit, Size: markLife})
	return &marks
}

// mark is the store's record that a charge is open, which every node can read.
type mark struct {
	limiter *Limiter
	key     store.Key
	limits  *store.Limits // of the charge
	shared  bool

	// mu is held during a call, so that a renewal cannot outlive the release.
	mu      sync.Mutex
	amount  int64
	renewal *time.Timer

	// receipt leaves out what a failed call may have released, since releasing
	// that twice would take another request's mark. It is left to expire.
	receipt store.Receipt
}

// newMark takes over what a take has marked.
func (l *Limiter) newMark(c *call, amount int64) *mark {
	m := &mark{limiter: l, key: c.op.Key, limits: c.op.Limits, shared: c.shared}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note(c, amount)
	return m
}

// set reports whether there is anything to release. A nil mark has nothing.
func (m *mark) set() bool {
	if m == nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.amount > 0
}

// changeWith runs a correction, and in the same step changes the mark to amount.
func (m *mark) changeWith(c *call, amount int64) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	c.op.Marking = &store.Marking{Limits: markLimits(m.limits, m.shared), Release: m.amount, Receipt: new(m.receipt), Renew: amount}
	err := m.limiter.change(c)
	m.note(c, amount)
	return err
}

// note learns where a call has put the mark, and sees to its renewal.
func (m *mark) note(c *call, amount int64) {
	m.amount, m.receipt = amount, *c.result.Marks.Receipt()
	if m.renewal != nil {
		m.renewal.Stop()
	}
	if m.shared && amount > 0 {
		m.renewal = time.AfterFunc(m.limiter.renewEvery, m.renew)
	}
}

// renew dates the mark anew in the window of markLife.
func (m *mark) renew() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.amount == 0 {
		return
	}
	limits := markLimits(m.limits, true)
	last := len(limits.Windows) - 1
	limits.Windows = limits.Windows[last:]
	receipt := &store.Receipt{Generation: m.receipt.Generation}
	receipt.Stamps[0], m.receipt.Stamps[last] = m.receipt.Stamps[last], 0

	marking := &store.Marking{Limits: limits, Release: m.amount, Receipt: receipt, Renew: m.amount}
	c := newCall(store.Op{Kind: store.Take, Key: m.key, Limits: m.limits, Cost: 1, Marking: marking}, true)
	defer c.free()
	if m.limiter.do(c) != nil || len(c.result.Marks.Readings) == 0 {
		m.renewal.Reset(m.limiter.renewEvery / renewRetries)
		return
	}
	if generation := c.result.Marks.Generation; generation != m.receipt.Generation {
		m.receipt = store.Receipt{Generation: generation} // a reset has taken the rest
	}
	m.receipt.Stamps[last] = c.result.Marks.Readings[0].Stamp
	m.renewal.Reset(m.limiter.renewEvery)
}
