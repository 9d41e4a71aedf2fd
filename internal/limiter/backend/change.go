package backend

import (
	"net/netip"
	"slices"
	"unsafe"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// Usage is merged within one part in stepsPerWindow of each window, so it can expire that much too early.
	stepsPerWindow = 60

	// Every change is kept for at least this many milliseconds, since a store that hangs writes a record when it wakes.
	minRetention = 60_000
)

// change is one thing that a shared store has yet to be told of a key. Its JSON is a stored format.
type change struct {
	// Kind is Settle, Ban or Forgive. A Settle may have no Amount.
	Kind store.Kind `json:"kind"`

	// Local is set for what the node has decided alone. The fallback forgets that once it is written.
	Local bool `json:"local,omitempty"`

	// LongOnly keeps a charge to the long windows.
	LongOnly bool `json:"long_only,omitempty"`

	// MayBan has the key banned if its settled usage is at the limit.
	MayBan bool `json:"may_ban,omitempty"`

	backlog  bool // the store was only too busy to decide
	sending  bool
	failures uint8 // the tries that the store has answered with an error

	limits *store.Limits
	Time   int64 `json:"time"` // on the node's clock

	// Amount, Receipt and Ban are as in a store.Op. Without a Receipt, a ban's ends count from Time.
	Amount  int64          `json:"amount,omitempty"`
	Receipt *store.Receipt `json:"receipt,omitempty"`
	Ban     *banTerms      `json:"ban,omitempty"`

	// InFlightID names an in-flight record that is removed in the same step.
	InFlightID uint64 `json:"in_flight_id,omitempty"`

	// Doubt is resolved before anything is sent.
	Doubt *doubt `json:"doubt,omitempty"`
}

type banTerms struct {
	RepeatEnds []int64      `json:"repeat_ends,omitempty"`
	Address    netip.Prefix `json:"address,omitzero"`
}

// doubt is an operation that may have run. It is a take that the change withdraws, the
// renewal of a lease that it gives back, or else the change itself.
type doubt struct {
	Kind    store.Kind    `json:"kind"`
	Time    int64         `json:"time"`
	Carried int64         `json:"carried,omitempty"` // by the renewal
	Ticket  *store.Ticket `json:"ticket,omitempty"`

	awaitTicket func() *store.Ticket // nil once Ticket is set
}

func (d *doubt) ticket() *store.Ticket {
	if d.awaitTicket != nil {
		return d.awaitTicket()
	}
	return d.Ticket
}

func (c *change) bytes() int64 {
	const pointer, receiptAndDoubt = 8, 768 // a doubt holds on to its call
	if c.isUsage() {
		return int64(unsafe.Sizeof(*c)) + 2*pointer
	}
	return int64(unsafe.Sizeof(*c)) + receiptAndDoubt
}

func (c *change) isUsage() bool { return c.Local && c.Kind == store.Settle && c.Doubt == nil }

// commutes reports whether it makes no difference when the change is written, among others that commute.
func (c *change) commutes() bool { return c.Kind == store.Settle && !c.Local && !c.MayBan }

func (c *change) lowers() bool { return c.Amount < 0 || c.Kind == store.Forgive }

// isSpent reports whether nothing is left to send.
func (c *change) isSpent() bool {
	return c.Kind == store.Settle && c.Amount == 0 && c.InFlightID == 0 && c.Doubt == nil && !c.MayBan
}

func (c *change) matters(now int64) bool {
	lasts := max(2*c.limits.LongestWindow(), minRetention)
	if c.Kind == store.Ban {
		lasts = algorithms.MaxSize
	}
	return now-c.Time < lasts
}

// absorb adds a later change to c, if one operation can make both.
func (c *change) absorb(later *change) bool {
	switch {
	case c.sending || !c.limits.Equal(later.limits):
		return false
	case c.MayBan && later.MayBan:
		return true
	case c.Kind == store.Forgive && later.Kind == store.Forgive && later.Doubt == nil:
		return c.Doubt == nil
	case !c.isUsage() || !later.isUsage():
		return false
	case c.Amount == 0:
		c.Time, c.LongOnly = later.Time, later.LongOnly
	case later.Amount > 0 && (c.LongOnly != later.LongOnly || !c.sharesStepWith(later.Time)):
		return false
	}
	c.Amount, c.backlog = min(c.Amount+later.Amount, algorithms.MaxUsage), later.backlog
	return true
}

func (c *change) sharesStepWith(later int64) bool {
	return !slices.ContainsFunc(c.limits.Windows, func(w algorithms.Window) bool {
		switch {
		case c.LongOnly && !store.IsLong(w.Size):
			return false
		case calendar.IsSize(w.Size):
			return !c.counts(w, later)
		}
		return later-c.Time >= w.Size/stepsPerWindow
	})
}

// counts reports whether a charge belongs in the window, and has yet to expire from it.
func (c *change) counts(w algorithms.Window, now int64) bool {
	if calendar.IsSize(w.Size) {
		return now < c.limits.Calendar.Shifted(clock.Offset()).End(w.Size, c.Time)
	}
	return now-c.Time < w.Size && (!c.LongOnly || store.IsLong(w.Size))
}

// op returns the operation that makes the change now. One with nothing else to do is a peek.
func (c *change) op(key store.Key, now int64) store.Op {
	op := store.Op{Kind: c.Kind, Key: key, Limits: c.limits, Cost: 1, Amount: c.Amount, Receipt: c.Receipt}
	age := max(0, now-c.Time)
	switch {
	case c.Kind == store.Ban:
		op.BanTerms = &store.BanTerms{RepeatEnds: slices.Clone(c.Ban.RepeatEnds), Address: c.Ban.Address}
		if c.Receipt == nil {
			op.Amount -= age
			for i := range op.BanTerms.RepeatEnds {
				op.BanTerms.RepeatEnds[i] -= age
			}
		}
		return op
	case c.Amount > 0:
		windows := slices.DeleteFunc(slices.Clone(c.limits.Windows), func(w algorithms.Window) bool { return !c.counts(w, now) })
		if len(windows) == 0 {
			op.Amount = 0
		} else {
			op.Limits, op.Terms.Life = c.limits.WithRates(windows), -age
		}
	}
	if op.Kind == store.Settle && op.Amount == 0 {
		op.Kind = store.Take
	}
	if c.InFlightID != 0 || c.Kind == store.Forgive || c.MayBan {
		op.Tracking = &store.Tracking{InFlight: store.InFlight{ID: c.InFlightID}, Life: inflight.Life.Milliseconds(), Read: c.MayBan}
	}
	return op
}

// resolve leaves what is still to be done after the outcome of its doubt.
func (c *change) resolve(o store.Outcome) {
	switch d := c.Doubt; {
	case d.Kind == store.Lease:
		if o.OK {
			c.Amount, c.Receipt = c.Amount-o.Granted+d.Carried, &o.Receipt
		}
	case d.Kind == store.Take && o.OK:
		c.Receipt = &o.Receipt
	case d.Kind == store.Take:
		c.Amount, c.InFlightID = 0, 0
	case o.Ran:
		c.Kind, c.Amount = store.Settle, 0
	}
	c.Doubt = nil
}
