package queue

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Lowered returns the limits under which one peek of cost 1 gives the ETA of a total cost.
//
// In a log, what is admitted leaves a window later. So each whole limit in the total adds one
// window to the wait for the rest: a total of 23 under 10 is two windows after there is room
// for 3. Room for 3 under 10 is room for 1 under 8.
func Lowered(limits *store.Limits, total int64) *store.Limits {
	lowered := *limits
	lowered.Windows = slices.Clone(limits.Windows)
	for i, w := range limits.Windows {
		lowered.Windows[i].Limit -= (total - 1) % w.Limit
	}
	return &lowered
}

// ETA decides a request by the result of a peek under Lowered limits. Its wait is how soon each window can have
// admitted the total, in small parts. Other nodes and other windows can only make that later.
func ETA(limits *store.Limits, total int64, peek *store.Op, result *store.Result) decision.Decision {
	d := decision.New(decision.Allowed, limits, func(i int) algorithms.Status {
		s := decision.StatusOf(peek, result, i)
		if i < len(limits.Windows) {
			s.Remaining, s.Wait = max(0, limits.Windows[i].Limit-s.Used), waitIn(limits.Windows[i], total, peek, result, i)
		}
		if s.Wait > 0 {
			s.Remaining, s.Reset = 0, s.Wait
		}
		return s
	}).WithBan(result.BannedUntil, result.Clock)
	if d.Wait() > 0 {
		d.Outcome = decision.Refused
	}
	return d
}

// waitIn returns the milliseconds until w, which is window i before it was lowered, has admitted total.
func waitIn(w algorithms.Window, total int64, peek *store.Op, result *store.Result, i int) int64 {
	reading := result.Readings[i].Reading
	switch {
	case calendar.IsSize(w.Size):
		return waitInPeriods(w, total-max(0, w.Limit-reading.Current), peek.Limits.Calendar, result)
	case peek.Limits.Algorithm == algorithms.Log:
		return result.Status(peek, i).Wait + min((total-1)/w.Limit, algorithms.MaxSize/w.Size)*w.Size
	}
	// A counter fills its present bucket up to the limit, and after that admits at an even rate.
	beyond := min(reading.Current, w.Limit) + total - w.Limit
	if beyond <= 0 {
		return algorithms.Counter.Status(w, reading, total, result.Now, result.Clock).Wait
	}
	spread := min(float64(beyond)/float64(w.Limit)*float64(w.Size), algorithms.MaxSize)
	return algorithms.BucketStart(w.Size, result.Now) + w.Size - result.Clock + int64(spread)
}

// waitInPeriods is for a calendar window, which admits a whole limit as each period begins.
// beyond is how much of the total the present period has no room for.
func waitInPeriods(w algorithms.Window, beyond int64, periods *calendar.Calendar, result *store.Result) int64 {
	if beyond <= 0 {
		return 0
	}
	// Nobody may wait for a whole period, so no more than one limit is ahead of the request.
	starts := periods.Around(w.Size, result.Now)
	if beyond > w.Limit {
		return starts[3] - result.Clock
	}
	return starts[2] - result.Clock
}

// Needing returns an admission as it stands for a request that needs room for those ahead
// of it too. That is Busy if there is too little.
func Needing(d decision.Decision, need Load) decision.Decision {
	if d.Outcome != decision.Allowed || d.Remaining() >= need.Cost && d.Slots().Remaining >= need.Requests {
		return d
	}
	busy := decision.New(decision.Busy, d.Limits, func(i int) algorithms.Status {
		s := d.Standing(i)
		if s.OfSlots && s.Remaining < need.Requests || !s.OfSlots && s.Remaining < need.Cost {
			s.Remaining, s.Reset, s.Wait = 0, decision.BusyWait, decision.BusyWait
		}
		return s.Status
	})
	busy.Source = d.Source
	return busy
}
