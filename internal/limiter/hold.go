package limiter

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Hold is what a request has while it runs: its charge while that is open, and its slot.
// The charge can be adjusted any number of times, and is closed once: after that it never
// changes. The slot is held until End. A Hold is not safe for concurrent use.
//
// Each method that returns a Decision tells how the key stands afterwards. That is
// Undecided if the store was not asked, or failed. A correction that fails is not
// tried again, since it may have been made.
type Hold struct {
	limiter *Limiter
	request Request
	shared  bool // the shared store took the charge, not this node's memory
	closed  bool
	free    bool // no window counts the request, whatever it turns out to cost
	slot    bool

	charges []charge // oldest first
	one     [1]charge

	// Other requests learn that the charge is open from one of these, or not at all.
	marker *marker

	// In a zone with a shared store, twin marks the slot where marker does not: in this
	// node's memory or in that store. So both know of it when an outage begins or ends.
	twin *marker

	// These are set if a lease has paid, and not the store.
	lease  *lease
	paidBy *block
}

// charge is an amount, and where the store put it.
type charge struct {
	amount  int64
	receipt store.Receipt
}

// newHold takes over what a take has got. It returns nil if that can never change.
func (l *Limiter) newHold(r Request, c *call, charged int64) *Hold {
	slot := c.result.OK && c.op.ClaimsSlot()
	if !l.Settles() && !r.Refundable && !slot {
		return nil
	}
	h := &Hold{limiter: l, request: r, shared: c.shared, free: len(r.Limits.Windows) == 0}
	h.charges = h.one[:0]
	if charged > 0 {
		h.charges = append(h.charges, charge{charged, *c.result.Receipt()})
	}
	if l.Settles() || c.op.Tracking != nil {
		h.marker = l.markerOf(c)
	}
	if slot {
		h.keepSlot()
	}
	return h
}

// newLeasedHold takes over what a lease has paid from its present block.
func (l *Limiter) newLeasedHold(r Request, s *lease) *Hold {
	h := &Hold{limiter: l, request: r, shared: true, lease: s, paidBy: s.block}
	h.charges = append(h.one[:0], charge{amount: r.Cost})
	return h
}

// Cost returns the cost that the request was taken with.
func (h *Hold) Cost() int64 { return h.request.Cost }

// Paid returns what the request had been charged before that.
func (h *Hold) Paid() int64 { return h.request.Paid }

// HasSlot reports whether the request holds one.
func (h *Hold) HasSlot() bool { return h.slot }

// Unconfirmed reports whether other requests see the charge as open only because a
// later zone may give it back.
func (h *Hold) Unconfirmed() bool { return !h.limiter.Settles() && h.marker.marksCharge() }

// Confirm has them see such a charge as settled. It can still be corrected.
func (h *Hold) Confirm() {
	if h.Unconfirmed() {
		if c := h.correct(h.charged(), 0, false); c != nil {
			c.free()
		}
	}
}

// charged returns what the request has been charged so far.
func (h *Hold) charged() (sum int64) {
	for _, c := range h.charges {
		sum += c.amount
	}
	return sum
}

// Close lets the charge stand.
func (h *Hold) Close() { h.Settle(h.charged()) }

// End lets an open charge stand, and frees the slot.
func (h *Hold) End() { h.EndAt(h.charged(), false) }

// Cancel gives back an open charge, and frees the slot.
func (h *Hold) Cancel() decision.Decision { return h.EndAt(0, false) }

// EndAt is Settle, or SettleMatch if the status matched, and frees the slot.
func (h *Hold) EndAt(cost int64, matched bool) decision.Decision {
	if h.slot {
		h.slot = false // if settling calls the store, the slot goes in the same step
		defer h.freeSlot()
	}
	return h.close(cost, matched && h.limiter.Ban > 0)
}

// Settle corrects the charge to the request's true cost, and closes it.
func (h *Hold) Settle(cost int64) decision.Decision { return h.close(cost, false) }

// SettleMatch is Settle for a request whose status the zone counts. It begins a ban
// if settled usage is then at the limit.
func (h *Hold) SettleMatch(cost int64) decision.Decision { return h.close(cost, h.limiter.Ban > 0) }

// Forgive gives back the charge, and clears the key's settled usage too.
func (h *Hold) Forgive() decision.Decision {
	if h.closed || h.free {
		return h.Settle(0)
	}
	d := h.Settle(0)
	if d.Outcome != decision.Undecided && !d.HasUsage() {
		return d
	}
	defer h.tellOthers()
	c := newCall(store.Op{Kind: store.Forgive, Key: h.request.Key, Limits: h.request.Limits, Cost: 1, Tracking: new(store.Tracking)}, h.shared)
	defer c.free()
	if h.limiter.change(c) != nil {
		return d
	}
	return c.decision(decision.Allowed)
}

func (h *Hold) close(cost int64, mayBan bool) decision.Decision {
	if h.closed {
		return decision.Decision{}
	}
	h.closed = true
	if h.free || cost == h.charged() && !mayBan && !h.marker.marksCharge() {
		return decision.Decision{}
	}
	defer h.tellOthers()

	if h.lease != nil {
		d, receipt := h.lease.refund(h.paidBy, h.charged()-cost)
		if receipt == nil {
			return d
		}
		h.charges[0].receipt = *receipt
	}

	l := h.limiter
	c := h.correct(cost, 0, mayBan)
	if c == nil {
		return decision.Decision{}
	}
	defer c.free()
	d := c.decision(decision.Allowed)
	if mayBan && !d.Banned() && d.Wait() > 0 {
		open := c.openCharges()
		if next := c.refusal(open); next.Outcome == decision.Refused {
			d = l.ban(c, next, open, h.request.Address).WithOutcome(decision.Allowed)
		}
	}
	if h.shared && d.Banned() {
		// The fallback is to refuse the key's next request, though this one has passed.
		l.remember(c, d.WithOutcome(decision.Refused), l.state.refusals.memo(c.op.Key, l.state.clock()), false)
	}
	return d
}

// tellOthers comes after any refund and ban, so that those who are told find them.
func (h *Hold) tellOthers() {
	if l := h.limiter; l.Queues() {
		l.state.queue.wakeFirst(h.request.Key)
	}
}

// correct brings the charge to cost, in the store that took it, and leaves open of
// it marked. It returns its last call, or nil if that failed.
func (h *Hold) correct(cost, open int64, readMarks bool) *call {
	for {
		c := newCall(h.nextCorrection(cost), h.shared)
		last := h.charged() == cost
		var err error
		if last && h.marker != nil {
			err = h.marker.changeWith(c, open, h.slot, readMarks)
		} else {
			err = h.limiter.change(c)
		}
		if c.op.Amount > 0 && err == nil {
			h.charges[len(h.charges)-1].receipt = *c.result.Receipt()
		}
		if last && err == nil {
			return c
		}
		c.free()
		if last {
			return nil
		}
	}
}

// nextCorrection returns the next operation on the way to cost, and counts it as
// made. Extra cost is a new charge. A refund goes to the newest one.
func (h *Hold) nextCorrection(cost int64) store.Op {
	op := store.Op{Kind: store.Settle, Key: h.request.Key, Limits: h.request.Limits, Cost: 1, Amount: cost - h.charged()}
	switch {
	case op.Amount == 0:
		op.Kind = store.Take
	case op.Amount > 0:
		h.charges = append(h.charges, charge{amount: op.Amount})
	default:
		newest := &h.charges[len(h.charges)-1]
		op.Amount, op.Receipt = max(op.Amount, -newest.amount), new(newest.receipt)
		newest.amount += op.Amount
		if newest.amount == 0 {
			h.charges = h.charges[:len(h.charges)-1]
		}
	}
	return op
}
