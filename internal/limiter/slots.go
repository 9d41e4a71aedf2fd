package limiter

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A slot is a mark in the store, which a take claims together with its charge, and
// which its Hold keeps up until the response has ended.

func (c *call) lacksSlot() bool {
	return c.op.ClaimsSlot() && !c.result.OK && c.result.Running >= c.op.Limits.Slots
}

// slotStatus has no Reset for an admitted request, whose own end frees a slot.
func (c *call) slotStatus() algorithms.Status {
	s := algorithms.Status{Used: c.result.Running, Remaining: max(0, c.op.Limits.Slots-c.result.Running)}
	switch {
	case !c.lacksSlot():
	case c.op.Limits.Slots == 0:
		s.Wait = algorithms.Never
	default:
		s.Reset, s.Wait = decision.BusyWait, decision.BusyWait
	}
	return s
}

// keepSlot begins the upkeep of the slot that h.marker has.
func (h *Hold) keepSlot() {
	h.slot = true
	h.limiter.state.running.Add(1)
	if h.limiter.Shared != nil {
		h.twin = h.markSlot(!h.shared)
	}
}

// markSlot sets a slot that is never refused. In memory it does so at once. In the shared
// store, which has just failed this request, it does so only if the request goes on for a while.
func (h *Hold) markSlot(inShared bool) *marker {
	m := h.limiter.newMarker(h.request.Key, h.request.Limits, inShared, store.InFlight{ID: newMarkID(), Slot: true})
	m.mu.Lock()
	defer m.mu.Unlock()
	if inShared {
		m.writeAfter(h.limiter.retryAfter)
	} else {
		m.write()
	}
	return m
}

// freeSlot waits for the store, so that a client which sends one request after another
// never finds its own last one in the way.
func (h *Hold) freeSlot() {
	h.marker.dropSlot()
	if h.twin != nil {
		h.twin.dropSlot()
	}
	h.limiter.state.running.Add(-1)
	h.limiter.state.queue.wakeFirst(h.request.Key)
}

// newUncheckedHold gives a slot to a request that passes while the store fails, since it
// may still be running when the store is back. It returns nil for any other.
func (l *Limiter) newUncheckedHold(r Request, standIn decision.Decision) *Hold {
	if standIn.Outcome != decision.Unchecked || !r.Limits.HasSlots || r.NoSlot {
		return nil
	}
	h := &Hold{limiter: l, request: r, free: true}
	h.marker = h.markSlot(false)
	h.keepSlot()
	return h
}

// withdrawClaim frees the slot that a call with no answer may have got.
func (l *Limiter) withdrawClaim(c *call) {
	m := l.newMarker(c.op.Key, c.op.Limits, true, c.op.Tracking.InFlight)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mark, m.stored = store.InFlight{ID: m.mark.ID}, true
	m.writeAfter(0)
}

// holdsEverySlot reports whether this node's own requests fill the key's slots. It then
// hears of the first that ends, and need not ask the store before that.
func (l *Limiter) holdsEverySlot(r Request) bool {
	c := newCall(store.Op{Kind: store.Take, Key: r.Key, Limits: r.Limits, Cost: 1, Tracking: new(store.Tracking)}, false)
	defer c.free()
	_ = l.do(c) // memory never fails
	return c.result.Running >= r.Limits.Slots
}

// Running returns how many of the zone's requests hold a slot on this node.
func (l *Limiter) Running() int64 { return l.state.running.Load() }
