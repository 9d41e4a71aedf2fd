package backend

import (
	"errors"
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// This file is what goes into the journal.

// Correct implements Backend.
func (r *Remote) Correct(op *store.Op, result *store.Result) error {
	err := r.Do(op, result)
	if op.Kind == store.Forgive {
		r.lastReadings.keys.Delete(op.Key)
		_ = r.Fallback.Do(&store.Op{Kind: store.Forgive, Key: op.Key, Limits: op.Limits, Cost: 1, Tracking: new(store.Tracking)}, new(store.Result))
	}
	if err == nil && !result.Untracked {
		return nil
	}
	c := &change{Kind: store.Settle, limits: op.Limits}
	if op.Tracking != nil {
		c.InFlightID = op.Tracking.ID
	}
	if err != nil && !op.IsTake() {
		c.Kind, c.Amount, c.Doubt = op.Kind, op.Amount, r.doubtOf(op, err)
		if op.Receipt != nil {
			c.Receipt = new(*op.Receipt)
		}
	}
	switch {
	case c.isSpent():
		return err
	case c.Kind == store.Ban:
		c.Ban = &banTerms{op.BanTerms.RepeatEnds, op.BanTerms.Address}
	case c.Amount > 0 && r.OnError == OnErrorLocal:
		r.resume(op.Key, op.Limits, err)
		_ = r.Fallback.Do(&store.Op{Kind: store.Settle, Key: op.Key, Limits: op.Limits, Cost: 1, Amount: c.Amount}, new(store.Result))
	case c.Amount < 0:
		r.refundLocally(op.Key, op.Limits, -c.Amount, err)
	}
	r.keep(op.Key, c)
	return err
}

// refundLocally takes a refund that the store has missed off the usage that the fallback goes on from.
func (r *Remote) refundLocally(key store.Key, limits *store.Limits, amount int64, cause error) {
	// The readings of a zone that refunds most charges leave the pending ones out.
	if r.OnError == OnErrorLocal && !r.RefundsMost && limits.HasLongWindow() {
		r.resume(key, limits, cause)
		r.Fallback.Table.LowerUsage(key, limits, amount)
	}
}

// doubtOf returns nil if the operation has certainly not run.
func (r *Remote) doubtOf(op *store.Op, err error) *doubt {
	inDoubt, ok := errors.AsType[*store.InDoubt](err)
	if !ok || shared.NeverRan(err) {
		return nil
	}
	d := &doubt{Kind: op.Kind, Time: r.clock(), Carried: op.Terms.Carried, awaitTicket: inDoubt.Ticket}
	if op.IsTake() {
		d.Kind = store.Take
	}
	return d
}

// withdrawLater takes back the charge and the slot of a failed take, and reports whether it may have got any.
func (r *Remote) withdrawLater(take *store.Op, err error) bool {
	d := r.doubtOf(take, err)
	if d == nil || !take.Acquires() {
		return false
	}
	c := &change{Kind: store.Settle, limits: take.Limits, Amount: -take.Amount, Doubt: d}
	if take.Tracking != nil {
		c.InFlightID = take.Tracking.ID
	}
	r.keep(take.Key, c)
	return true
}

// WithdrawSlot takes back a take that the store has admitted, and refuses it for want of a slot.
func (r *Remote) WithdrawSlot(c *Call) decision.Decision {
	take, result := &c.Op, &c.Result
	withdrawal := change{Kind: store.Settle, limits: take.Limits, Amount: -take.Amount, Receipt: result.Receipt(), InFlightID: take.Tracking.ID}
	_ = r.Correct(new(withdrawal.op(take.Key, 0)), new(store.Result))
	result.OK, result.Running = false, take.Limits.Slots
	for i := range result.Readings {
		result.Readings[i].Current -= take.Amount
	}
	return c.Judge()
}

// ReturnLease gives back what is held of a lease whose renewal has failed. It reports
// false, and does nothing, if the renewal has certainly not run.
func (r *Remote) ReturnLease(renewal *store.Op, held int64, err error) bool {
	d := r.doubtOf(renewal, err)
	if d != nil {
		r.refundLocally(renewal.Key, renewal.Limits, held, err)
		r.keep(renewal.Key, &change{Kind: store.Settle, limits: renewal.Limits, Amount: -held, Receipt: renewal.Receipt, Doubt: d})
	}
	return d != nil
}

// MayBanLater has the key banned once the store is back, if its settled usage is at the limit then.
func (r *Remote) MayBanLater(key store.Key, limits *store.Limits, address netip.Prefix) {
	r.keep(key, &change{Kind: store.Settle, limits: limits, MayBan: true, Ban: &banTerms{Address: address}})
}

// LeaveBanToStore reports whether the fallback has refused a call by long windows alone, and
// then has the store decide on a ban. Their usage may have been reset or refunded on another node.
func (c *Call) LeaveBanToStore(address netip.Prefix) bool {
	fallback, isLocal := c.RanOn.(*Local)
	if !isLocal || fallback.behind == nil {
		return false
	}
	pending := c.Pending()
	for i, w := range c.Op.Limits.Windows {
		if !store.IsLong(w.Size) && pending.OverLimit(&c.Op, &c.Result, i) {
			return false
		}
	}
	fallback.behind.MayBanLater(c.Op.Key, c.Op.Limits, address)
	return true
}

// correctedLocally has the store follow a ban that the fallback has begun, or its forgiving.
func (r *Remote) correctedLocally(op *store.Op, result *store.Result) {
	switch {
	case op.Kind == store.Forgive:
		r.keep(op.Key, &change{Kind: store.Forgive, limits: op.Limits})
	case op.Kind == store.Ban && result.OK:
		c := &change{Kind: store.Ban, Local: true, limits: op.Limits, Amount: result.BannedUntil - result.Clock, Ban: &banTerms{Address: op.BanTerms.Address}}
		for _, end := range op.BanTerms.RepeatEnds {
			c.Ban.RepeatEnds = append(c.Ban.RepeatEnds, max(c.Amount, end-result.Clock))
		}
		r.keep(op.Key, c)
	}
}

// WriteBack is how the store learns the cost of a request that passes without it. The zero value does nothing.
type WriteBack struct {
	remote            *Remote
	longOnly, backlog bool
}

// IsNeeded reports whether Charge would do anything.
func (w WriteBack) IsNeeded() bool { return w.remote != nil }

// Charge takes the request's final cost.
func (w WriteBack) Charge(key store.Key, limits *store.Limits, cost int64) {
	if w.IsNeeded() && cost > 0 {
		w.remote.keep(key, &change{Kind: store.Settle, Local: true, LongOnly: w.longOnly, backlog: w.backlog, limits: limits, Amount: cost})
	}
}
