package limiter

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// In a shared store a mark lasts for holdLife, or up to twice that with the counter,
// unless its node renews it. So the charges of a node that dies come to count as settled.
const (
	holdLife   = 15_000 // milliseconds
	renewEvery = 5 * time.Second

	// holdSuffix makes a zone's name into one that no zone can have, and that a
	// right to the zone's keys still covers. Stored keys carry it.
	holdSuffix = ":.open"
)

// holdLimits returns the limits of a key's holds. A hold should leave each window
// when its charge does, so in memory they are the key's own. In a shared store that
// goes for the short windows. One last window of holdLife stands for all the others.
func holdLimits(limits *store.Limits, shared bool) *store.Limits {
	if !shared {
		return limits
	}
	holds := *limits
	holds.Zone += holdSuffix
	holds.Windows = slices.DeleteFunc(slices.Clone(limits.Windows), func(w algorithms.Window) bool { return w.Size >= holdLife })
	if len(holds.Windows) < len(limits.Windows) {
		holds.Windows = append(holds.Windows, algorithms.Window{Limit: algorithms.MaxLimit, Size: holdLife})
	}
	return &holds
}

// mark is a hold in the store, which tells every node that a charge is open.
type mark struct {
	limiter *Limiter
	key     store.Key
	limits  *store.Limits // of the charge
	shared  bool

	// mu is held during a call, so that a renewal cannot outlive the release.
	mu      sync.Mutex
	amount  int64
	receipt *store.Receipt // nil if the hold is not known to be there, and then it is left to expire
	needed  int64          // the time by which the charge has left every window
	renewal *time.Timer
}

// newMark takes over what a take has held.
func (l *Limiter) newMark(c *call, held int64) *mark {
	m := &mark{limiter: l, key: c.op.Key, limits: c.op.Limits, shared: c.shared}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note(c, held, nil)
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
	c.op.Holding = &store.Holding{Limits: holdLimits(m.limits, m.shared), Renew: amount}
	if m.receipt != nil {
		c.op.Holding.Release, c.op.Holding.Receipt = m.amount, m.receipt
	}
	err := m.limiter.change(c)
	m.note(c, amount, err)
	return err
}

// note learns what a call has held, and sees to its renewal.
func (m *mark) note(c *call, amount int64, err error) {
	m.amount, m.receipt = amount, nil
	if m.renewal != nil {
		m.renewal.Stop()
	}
	if amount == 0 {
		return
	}
	if err == nil && len(c.result.Holds.Readings) > 0 {
		m.receipt = c.result.Holds.Receipt()
	}
	longest := slices.MaxFunc(m.limits.Windows, func(a, b algorithms.Window) int { return cmp.Compare(a.Size, b.Size) }).Size
	if m.shared && longest >= holdLife {
		if m.limits.Algorithm == algorithms.Counter {
			longest *= 2 // a charge counts in its bucket and the next
		}
		m.needed = m.limiter.state.clock() + longest
		m.renewal = time.AfterFunc(m.limiter.renewEvery, m.renew)
	}
}

// renew dates the hold anew in its last window, or releases it there once the
// charge counts no more.
func (m *mark) renew() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.amount == 0 {
		return
	}
	limits := holdLimits(m.limits, true)
	last := len(limits.Windows) - 1
	limits.Windows = limits.Windows[last:]
	holding := &store.Holding{Limits: limits}
	if m.receipt != nil {
		holding.Release, holding.Receipt = m.amount, &store.Receipt{Generation: m.receipt.Generation}
		holding.Receipt.Stamps[0] = m.receipt.Stamps[last]
	}
	if m.limiter.state.clock() >= m.needed {
		m.amount = 0
	}
	holding.Renew = m.amount

	c := newCall(store.Op{Kind: store.Take, Key: m.key, Limits: m.limits, Cost: 1, Holding: holding}, true)
	defer c.free()
	before := m.receipt
	m.receipt = nil
	if m.limiter.do(c) == nil && len(c.result.Holds.Readings) > 0 && m.amount > 0 {
		m.receipt = &store.Receipt{Generation: c.result.Holds.Generation}
		if before != nil && before.Generation == m.receipt.Generation {
			m.receipt.Stamps = before.Stamps
		}
		m.receipt.Stamps[last] = c.result.Holds.Readings[0].Stamp
	}
	if m.amount > 0 {
		m.renewal.Reset(m.limiter.renewEvery)
	}
}
