package limiter

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file works out a newcomer's turn behind those who wait.

// turnedAwayFor is how many milliseconds a line repeats the store's reason to turn
// newcomers away, so that a flood of them barely reaches it.
const turnedAwayFor = 100

// foresees reports whether a request's turn can be known ahead. In a zone that settles
// it cannot, since any charge before it may be given back.
func (l *Limiter) foresees(r Request) bool {
	neverFits := slices.ContainsFunc(r.Limits.Windows, func(w algorithms.Window) bool { return r.need() > w.Limit })
	return !l.Settles() && len(r.Limits.Windows) > 0 && !neverFits
}

// lookBehind decides a request as if those ahead had been admitted first, and takes nothing.
func (l *Limiter) lookBehind(r Request, ahead load) (d decision.Decision) {
	need := load{cost: ahead.cost + r.need()}
	if l.MaxWait > 0 && !r.NoSlot {
		need.requests = ahead.requests + 1
	}
	r.NoSlot = true
	if l.foresees(r) {
		d = l.foresee(r, need.cost)
	}
	// While every slot is taken, those ahead may well give up before they are charged.
	if d.Outcome == decision.Undecided || d.Outcome == decision.Refused && d.Slots().Remaining == 0 {
		d, _ = l.decide(store.Take, r, 0) // a hold of nothing needs no ending
	}
	if d.Outcome == decision.Allowed && (d.Remaining() < need.cost || d.Slots().Remaining < need.requests) {
		return crowdedOut(d, need)
	}
	return d
}

// crowdedOut turns an admission into the refusal of a request that needs more room.
func crowdedOut(d decision.Decision, need load) decision.Decision {
	crowded := decision.New(decision.Busy, d.Limits, func(i int) algorithms.Status {
		s := d.Standing(i)
		if s.OfSlots && s.Remaining < need.requests || !s.OfSlots && s.Remaining < need.cost {
			s.Remaining, s.Reset, s.Wait = 0, decision.BusyWait, decision.BusyWait
		}
		return s.Status
	})
	crowded.Source = d.Source
	return crowded
}

// foresee asks how soon each window can have admitted a total cost, in small parts. Other
// nodes and other windows can only make that later.
//
// In a log, what is admitted leaves a window later. So each whole limit in the total adds one
// window to the wait for the rest: a total of 23 under 10 is two windows after there is room
// for 3. Room for 3 under 10 is room for 1 under 8, so one reading serves every window.
func (l *Limiter) foresee(r Request, total int64) decision.Decision {
	limits, lowered := r.Limits, *r.Limits
	lowered.Windows = slices.Clone(limits.Windows)
	for i, w := range limits.Windows {
		lowered.Windows[i].Limit -= (total - 1) % w.Limit
	}
	r.Limits, r.Cost = &lowered, 1
	c := l.newTake(store.Take, r, 0)
	defer c.free()
	if standIn := l.ask(c, nil); standIn.Outcome != decision.Undecided {
		if standIn.Limits != nil {
			standIn.Limits = limits
		}
		return standIn
	}

	outcome, statuses := decision.Allowed, make([]algorithms.Status, limits.Rates())
	for i := range statuses {
		s := c.status(i)
		if i < len(limits.Windows) {
			s.Remaining, s.Wait = max(0, limits.Windows[i].Limit-s.Used), c.turnIn(i, limits.Windows[i], total)
		}
		if s.Wait > 0 {
			s.Remaining, s.Reset = 0, s.Wait
		}
		if s.Wait > 0 || c.result.BannedUntil != 0 {
			outcome = decision.Refused
		}
		statuses[i] = s
	}
	c.op.Limits = limits
	return c.decisionWith(outcome, func(i int) algorithms.Status { return statuses[i] })
}

// turnIn returns the milliseconds until window i, whose true limit is w's, has admitted total.
func (c *call) turnIn(i int, w algorithms.Window, total int64) int64 {
	if calendar.IsSize(w.Size) {
		return c.turnInPeriods(i, w, total)
	}
	if c.op.Limits.Algorithm == algorithms.Log {
		return c.status(i).Wait + min((total-1)/w.Limit, algorithms.MaxSize/w.Size)*w.Size
	}
	// A counter fills its present bucket up to the limit, and after that admits at an even pace.
	reading, now, clock := c.result.Readings[i].Reading, c.result.Now, c.result.Clock
	beyond := min(reading.Current, w.Limit) + total - w.Limit
	if beyond <= 0 {
		return algorithms.Counter.Status(w, reading, total, now, clock).Wait
	}
	paced := min(float64(beyond)/float64(w.Limit)*float64(w.Size), algorithms.MaxSize)
	return algorithms.BucketStart(w.Size, now) + w.Size - clock + int64(paced)
}

// turnInPeriods is turnIn for a calendar window, which admits a whole limit as each period begins.
func (c *call) turnInPeriods(i int, w algorithms.Window, total int64) int64 {
	beyond := total - max(0, w.Limit-c.result.Readings[i].Current)
	if beyond <= 0 {
		return 0
	}
	// Nobody may wait for a whole period, so no more than one limit is ahead of the request.
	bounds := c.op.Limits.Calendar.Around(w.Size, c.result.Now)
	if beyond > w.Limit {
		return bounds[3] - c.result.Clock
	}
	return bounds[2] - c.result.Clock
}

// rememberTurnedAway keeps the store's reason not to let a request wait in the line.
func (l *Limiter) rememberTurnedAway(in *line, r Request, d decision.Decision, patience int64) {
	if d.Passes() || d.Source != decision.FromStore || l.MaxWait == 0 {
		return
	}
	now, holds := l.state.clock(), min(d.Wait(), turnedAwayFor)
	if d.Outcome == decision.Refused && d.Wait() > patience {
		holds = min(holds, d.Wait()-patience)
	}
	// The shortest wait is kept. A longer one counted requests that were turned away too.
	if earlier := in.turnedAway.Load(); earlier == nil || now >= earlier.freshEnds || d.Wait() < earlier.repeat(now).Wait() {
		in.turnedAway.Store(&refusal{decision: d, cost: r.need(), learned: now, freshEnds: now + holds})
	}
}

// recall repeats that reason for an equal request. Otherwise it is Undecided.
func (in *line) recall(r Request, now int64) decision.Decision {
	known := in.turnedAway.Load()
	if known == nil || now >= known.freshEnds || known.cost != r.need() || r.NoSlot || !known.decision.Limits.Equal(r.Limits) {
		return decision.Decision{}
	}
	return known.repeat(now)
}
