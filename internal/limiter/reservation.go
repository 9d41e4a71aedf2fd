package limiter

import (
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/lease"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Reservation is what a request has while it runs: its charge while that is pending, and its
// slot. The charge is settled once, and then never changes. The slot is held until End. A
// Reservation is not safe for concurrent use.
//
// A method that returns a Decision tells how the key stands afterwards, and reports false if
// the store was not asked or failed. A correction that fails is made once the store is back.
type Reservation struct {
	limiter *Limiter
	key     store.Key
	limits  *store.Limits
	address netip.Prefix

	// Cost is what the request was taken with, and Paid what it had been charged before that.
	// Settled is what has become of Cost.
	Cost, Paid, Settled int64

	// The charge is in backend, as part of a block if a lease has paid.
	charged int64
	block   *lease.Block
	backend backend.Backend
	receipt store.Receipt

	// uncounted is set under on_error allow. writeBack gets the final cost, if the store has not decided.
	settled, hasSlot, uncounted bool
	writeBack                   backend.WriteBack

	// record is in the charge's backend. In a shared zone, mirror has the slot in the other one,
	// so that both the store and the fallback know of it when an outage begins or ends.
	record, mirror *inflight.Record

	// waiter is set if the fair order is to hear of the request's end.
	waiter *queue.Waiter
}

// reserve takes over the charge and the slot of a request that passes. block and mirror may be nil.
func (l *Limiter) reserve(r *resolved, c *backend.Call, block *lease.Block, mirror *inflight.Record) *Reservation {
	res := &Reservation{
		limiter: l, key: r.Key, limits: r.Limits, address: r.Address, Cost: r.Cost, Paid: r.Paid, Settled: r.Cost,
		settled: len(r.Limits.Windows) == 0, writeBack: c.WriteBack, mirror: mirror,
	}
	switch {
	case block != nil:
		res.backend, res.block, res.charged = l.remote, block, c.Op.Amount
	case c.RanOn == nil:
		// It passes uncounted while the store fails, but may still be running when the store is back.
		if !r.takesSlot() && !c.WriteBack.IsNeeded() {
			return nil
		}
		res.backend, res.uncounted, res.charged, res.hasSlot = l.local, true, c.Op.Amount, r.takesSlot()
		if res.hasSlot {
			res.record = inflight.AddSlot(l.local, r.Key, r.Limits)
		}
	default:
		res.backend = c.RanOn
		if c.Result.OK {
			res.charged, res.receipt, res.hasSlot = c.Op.Amount, *c.Result.Receipt(), c.Op.ClaimsSlot()
		}
		if l.Settles() || c.Op.Tracking != nil {
			res.record = inflight.Adopt(c.RanOn, &c.Op, &c.Result)
		}
	}
	if res.hasSlot {
		l.state.running.Add(1)
		if res.backend.Source() == decision.FromFallback {
			res.mirror = inflight.AddSlot(l.remote, r.Key, r.Limits)
		}
	}
	return res
}

// HasSlot reports whether the request holds a slot. A nil Reservation has none.
func (r *Reservation) HasSlot() bool { return r != nil && r.hasSlot }

// Unconfirmed reports whether other requests see the charge as pending only because a
// later zone may give it back. A nil Reservation has no such charge.
func (r *Reservation) Unconfirmed() bool {
	return r != nil && !r.limiter.Settles() && r.record.HasCharge()
}

// Confirm has other requests see an Unconfirmed charge as settled. It can still be given back.
func (r *Reservation) Confirm() {
	if r.Unconfirmed() {
		r.correct(r.charged, false)
	}
}

// Settle corrects the charge to the request's true cost, even past the limit.
func (r *Reservation) Settle(cost int64) (decision.Decision, bool) { return r.settle(cost, false) }

// SettleMatch is Settle for a request whose status the zone counts. It begins a ban
// if settled usage is then at the limit.
func (r *Reservation) SettleMatch(cost int64) (decision.Decision, bool) { return r.settle(cost, true) }

// Close lets a pending charge stand.
func (r *Reservation) Close() { r.settle(r.charged, false) }

// End lets a pending charge stand, and frees the slot. It does nothing for a nil Reservation.
func (r *Reservation) End() {
	if r != nil {
		r.EndAt(r.charged, false)
	}
}

// Cancel gives back a pending charge, and frees the slot. It does nothing for a nil Reservation.
func (r *Reservation) Cancel() (d decision.Decision, known bool) {
	if r == nil {
		return d, false
	}
	return r.EndAt(0, false)
}

// EndAt is Settle, or SettleMatch if the status matched, and frees the slot.
func (r *Reservation) EndAt(cost int64, matched bool) (decision.Decision, bool) {
	if r.settled {
		cost = r.Settled
	}
	if r.waiter.Served(cost); r.hasSlot {
		r.hasSlot = false   // if settling calls the store, the slot goes in the same step
		r.mirror.FreeSlot() // first, or the store could admit a request that the node then has no slot for
		defer r.freeSlot()
	}
	return r.settle(cost, matched)
}

func (r *Reservation) freeSlot() {
	r.record.FreeSlot()
	r.limiter.state.running.Add(-1)
	r.limiter.Reconsider(r.key)
}

// Forgive gives back the charge, and clears the key's settled usage too, at most once in its longest window.
func (r *Reservation) Forgive() (d decision.Decision, known bool) {
	if r.settled {
		return d, false
	}
	if d, known = r.Settle(0); known && !d.HasUsage() || !r.backend.ClaimForgiveness(r.key, r.limits) {
		return d, known
	}
	defer r.limiter.Reconsider(r.key)
	c := backend.NewCall(store.Op{Kind: store.Forgive, Key: r.key, Limits: r.limits, Cost: 1, Tracking: new(store.Tracking)})
	defer c.Free()
	if c.Correct(r.backend) != nil || r.uncounted {
		return d, known
	}
	return c.Decision(decision.Allowed), true
}

func (r *Reservation) settle(cost int64, matched bool) (d decision.Decision, known bool) {
	if r.settled {
		return d, false
	}
	r.settled, r.Settled = true, cost
	r.writeBack.Charge(r.key, r.limits, cost)
	mayBan := matched && r.limiter.HasBans()
	if r.uncounted || cost == r.charged && !mayBan && !r.record.HasCharge() {
		return d, false
	}
	return r.correct(cost, mayBan)
}

// correct brings the charge to cost, where it was taken.
func (r *Reservation) correct(cost int64, mayBan bool) (d decision.Decision, known bool) {
	defer r.limiter.Reconsider(r.key) // last, so that waiters find the refund and any ban
	if r.block != nil {
		d, known, receipt := r.block.Refund(r.charged - cost)
		if receipt == nil {
			return d, known
		}
		r.receipt = *receipt
	}
	c := backend.NewCall(store.Op{Kind: store.Settle, Key: r.key, Limits: r.limits, Cost: 1, Amount: cost - r.charged})
	defer c.Free()
	if c.Op.Amount == 0 {
		c.Op.Kind = store.Take
	} else if c.Op.Amount < 0 {
		c.Op.Receipt = &r.receipt
	}
	remote := r.limiter.remote
	if r.run(c, mayBan || remote != nil && remote.RefundsMost && r.limits.HasLongWindow()) != nil {
		if mayBan {
			remote.MayBanLater(r.key, r.limits, r.address)
		}
		return d, false
	}
	d = c.Decision(decision.Allowed)
	if mayBan && !d.Banned() && d.Wait() > 0 {
		if r.backend.InDoubt(r.key) {
			remote.MayBanLater(r.key, r.limits, r.address)
		} else if next := c.Judge(); next.Outcome == decision.Refused {
			d = r.limiter.Bans.Start(c, next, r.address).WithOutcome(decision.Allowed)
		}
	}
	return d, true
}

// run sends a correction, together with the change to any record.
func (r *Reservation) run(c *backend.Call, readPending bool) error {
	if r.record == nil {
		return c.Correct(r.backend)
	}
	c.RanOn = r.backend
	return r.record.Settle(&c.Op, &c.Result, r.hasSlot, readPending)
}
