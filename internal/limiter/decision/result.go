package decision

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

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

// StatusOf returns that of rate i in a store's result.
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
