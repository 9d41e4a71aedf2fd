// Package decision is a limiter's answer: what became of a request, and the numbers
// that its client may be told.
package decision

import (
	"math"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Outcome is what became of a request.
type Outcome uint8

const (
	// Allowed requests fit every window.
	Allowed Outcome = iota + 1

	// Refused requests are over a limit, or banned.
	Refused

	// Busy requests are held back only by others that are under way: by their pending
	// charges, or their slots. They are not over any window's limit.
	Busy

	// Unchecked is the outcome of on_error allow, and Unavailable that of on_error deny.
	Unchecked
	Unavailable

	// Keyless requests lack a key, or have a body that gives none, so no limiter was asked.
	Keyless

	// Unlimited requests are not counted at all.
	Unlimited
)

// Source is where a decision's numbers come from.
type Source uint8

const (
	// FromMemory is the count of a zone with no shared store.
	FromMemory Source = iota

	// FromFallback is whatever on_error does while the shared store fails.
	FromFallback

	// FromStore is the shared store's answer, or a refusal that repeats one.
	FromStore

	// FromLease is a lease that was at hand, and FromAwaitedLease one that had to be fetched first.
	FromLease
	FromAwaitedLease

	// FromOverride is this node's copy of operators' bans and grants.
	FromOverride
)

// BusyWait is the wait, in milliseconds, that is told for pending charges and for
// slots. When they will settle or be free is unknown.
const BusyWait = 1000

// Decision is a limiter's answer. It is a value, and is never changed once made:
// when a charge is corrected, that gives a new one.
type Decision struct {
	Outcome Outcome
	Source  Source

	// BanBegan is whether this request began the key's ban.
	BanBegan bool

	cause int8

	// Waited is how many milliseconds the request has spent in its key's queue.
	Waited int32

	// BanLeft is how many milliseconds of the key's ban are left.
	BanLeft int64

	// Limits are those that the request was held to. They are nil if it has none, or nothing decided.
	Limits *store.Limits

	// Most zones have one window, and then a decision allocates nothing.
	first  algorithms.Status
	others []algorithms.Status
}

// New asks statusOf about each rate.
func New(outcome Outcome, limits *store.Limits, statusOf func(i int) algorithms.Status) Decision {
	d := Decision{Outcome: outcome, Limits: limits}.withStatuses(statusOf)
	for i := range d.Rates() {
		if Tighter(d.Standing(i), d.Tightest()) {
			d.cause = int8(i)
		}
	}
	return d
}

// withStatuses returns a copy with other statuses, and the same cause.
func (d Decision) withStatuses(statusOf func(i int) algorithms.Status) Decision {
	d.first, d.others = statusOf(0), make([]algorithms.Status, d.Rates()-1)
	for i := range d.others {
		d.others[i] = statusOf(i + 1)
	}
	return d
}

// Passes reports whether the request may go on.
func (d Decision) Passes() bool {
	return d.Outcome == Allowed || d.Outcome == Unchecked || d.Outcome == Unlimited
}

// Banned reports whether the key is banned.
func (d Decision) Banned() bool { return d.BanLeft > 0 }

// Rates returns how many rates have a status. That is 0 without Limits.
func (d Decision) Rates() int {
	if d.Limits == nil {
		return 0
	}
	return d.Limits.Rates()
}

// Status returns the status of rate i. In a refusal, the rates that refuse are those with a Wait.
func (d Decision) Status(i int) algorithms.Status {
	if i == 0 {
		return d.first
	}
	return d.others[i-1]
}

// Standing is a status, and whether it is that of slots or of a window.
type Standing struct {
	algorithms.Status
	OfSlots bool
}

// Standing returns the standing of rate i.
func (d Decision) Standing(i int) Standing {
	return Standing{d.Status(i), d.Limits != nil && i == len(d.Limits.Windows)}
}

// Cause returns the rate that a refusal is owed to: the one with the longest
// wait, ban aside. Otherwise it is the window with the least remaining, or slots that stand alone.
func (d Decision) Cause() algorithms.Window { return d.Limits.Rate(int(d.cause)) }

// Tightest returns the standing of the rate that Cause returns.
func (d Decision) Tightest() Standing { return d.Standing(int(d.cause)) }

// Wait returns the milliseconds until a refused request would pass, or algorithms.Never.
func (d Decision) Wait() int64 { return d.Status(int(d.cause)).Wait }

// Remaining returns the largest cost that every window has room for.
func (d Decision) Remaining() int64 {
	least := int64(math.MaxInt64)
	for i := range d.Limits.Windows {
		least = min(least, d.Status(i).Remaining)
	}
	return least
}

// HasUsage reports whether any window has been used.
func (d Decision) HasUsage() bool {
	for i := range d.Limits.Windows {
		if d.Status(i).Used > 0 {
			return true
		}
	}
	return false
}

// Slots returns the status of the slots. Where there is no limit on them, all remain.
func (d Decision) Slots() algorithms.Status {
	if !d.Limits.HasSlots {
		return algorithms.Status{Remaining: math.MaxInt64}
	}
	return d.Status(len(d.Limits.Windows))
}

// LacksSlot reports whether the request is held back by the key's running requests.
func (d Decision) LacksSlot() bool { return d.Outcome == Busy && d.Slots().Wait > 0 }

// Tighter reports whether a holds a client back more than b does.
func Tighter(a, b Standing) bool {
	switch {
	case a.Wait != b.Wait:
		return a.Wait > b.Wait
	case a.OfSlots != b.OfSlots:
		return b.OfSlots // the next response frees a slot, so a window says more
	case a.Remaining != b.Remaining:
		return a.Remaining < b.Remaining
	}
	return a.Reset > b.Reset
}

// WithOutcome returns the same numbers under another outcome.
func (d Decision) WithOutcome(outcome Outcome) Decision {
	d.Outcome = outcome
	return d
}

// WithBan returns a copy in which no window has anything remaining until the ban
// ends. An until of 0 is no ban.
func (d Decision) WithBan(until, clock int64) Decision {
	if until == 0 {
		return d
	}
	d.BanLeft = until - clock
	return d.withStatuses(func(i int) algorithms.Status {
		s := d.Status(i)
		if s.Remaining > 0 {
			s.Remaining, s.Reset = 0, 0
		}
		s.Reset, s.Wait = max(s.Reset, d.BanLeft), max(s.Wait, d.BanLeft)
		return s
	})
}

// ForCost returns a refusal as it stands for a cost that may be too large ever to fit.
func (d Decision) ForCost(cost int64) Decision {
	tooLarge := slices.IndexFunc(d.Limits.Windows, func(w algorithms.Window) bool { return cost > w.Limit })
	if tooLarge < 0 {
		return d
	}
	d.cause = int8(tooLarge)
	return d.withStatuses(func(i int) algorithms.Status {
		s := d.Status(i)
		if i < len(d.Limits.Windows) && cost > d.Limits.Windows[i].Limit {
			s.Wait = algorithms.Never
		}
		return s
	})
}

// Aged returns a refusal as it stands so many milliseconds later.
func (d Decision) Aged(age int64) Decision {
	d.BanBegan, d.BanLeft = false, max(0, d.BanLeft-age)
	return d.withStatuses(func(i int) algorithms.Status {
		s := d.Status(i)
		if s.Reset > 0 {
			s.Reset = max(1, s.Reset-age)
		}
		if s.Wait != algorithms.Never {
			s.Wait = max(0, s.Wait-age)
		}
		return s
	})
}

// UnderBan returns the refusal of a key that an operator has banned for so many
// milliseconds. An automatic ban that is longer stands.
func (d Decision) UnderBan(left int64) Decision {
	return d.WithOutcome(Refused).WithBan(max(left, d.BanLeft), 0)
}

// Of returns the numbers in a store's result as they are.
func Of(outcome Outcome, op *store.Op, result *store.Result) Decision {
	return New(outcome, op.Limits, func(i int) algorithms.Status { return StatusOf(op, result, i) }).WithBan(result.BannedUntil, result.Clock)
}

// OfWindow returns the decision under limits that have one window and no slots.
func OfWindow(limits *store.Limits, s algorithms.Status) Decision {
	if s.Wait > 0 {
		return Decision{Outcome: Refused, Limits: limits, first: s}
	}
	return Decision{Outcome: Allowed, Limits: limits, first: s}
}

// OfBan returns the refusal of a banned key whose usage is unknown. The limits may be nil.
func OfBan(limits *store.Limits, left int64) Decision {
	if limits == nil {
		return Decision{Outcome: Refused, BanLeft: left, first: algorithms.Status{Wait: left}}
	}
	return New(Refused, limits, func(int) algorithms.Status { return algorithms.Status{} }).WithBan(left, 0)
}

// StatusOf returns the status of rate i in a store's result.
func StatusOf(op *store.Op, result *store.Result, i int) algorithms.Status {
	if i < len(op.Limits.Windows) {
		return result.Status(op, i)
	}
	// An admitted request has no Reset, since its own end frees a slot.
	s := algorithms.Status{Used: result.Running, Remaining: max(0, op.Limits.Slots-result.Running)}
	switch {
	case !result.LacksSlot(op):
	case op.Limits.Slots == 0:
		s.Wait = algorithms.Never
	default:
		s.Reset, s.Wait = BusyWait, BusyWait
	}
	return s
}
