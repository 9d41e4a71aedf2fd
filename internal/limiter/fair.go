package limiter

import (
	"context"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
)

// Flow is whom a request counts for in a zone with fair.
type Flow struct {
	queue.Flow

	// ByCost measures a request's service by its settled cost. Otherwise its service is the
	// time for which it holds a slot, or 1 if it takes no slot.
	ByCost bool

	// Impatient requests do not wait behind more of their class than can be admitted at once.
	Impatient bool
}

// waitFairly is for a request that d has held back, or that has found others waiting. It
// asks the store only once it is chosen, so a swarm that waits costs the store nothing.
func (l *Limiter) waitFairly(ctx context.Context, asked *Request, r *resolved, d decision.Decision) (decision.Decision, *Reservation) {
	flow, byCost := r.Flow.Flow, r.Flow.ByCost && len(r.Limits.Windows) > 0
	switch {
	case byCost:
		flow.Guess = r.need()
	case !r.takesSlot():
		flow.Guess = 1
	}
	if r.Flow.Impatient {
		flow.MaxAhead = r.admittedAtOnce()
	}
	w := l.state.queues.JoinFlow(r.Key, r.Cost, r.Limits, flow, l.queuePolicy().Limits())
	if w == nil {
		return d, nil
	}
	d, reserved := l.wait(ctx, asked, r, w, d)
	w.Leave(d)
	if reserved != nil && (byCost || flow.Guess == 0) {
		reserved.waiter = w
	} else {
		w.Served(flow.Guess)
	}
	return d, reserved
}

// admittedAtOnce returns how many such requests an idle key has room for, and at least 1.
func (r *resolved) admittedAtOnce() int {
	most := int64(queue.MaxPerKey)
	for _, w := range r.Limits.Windows {
		most = min(most, w.Limit/r.need())
	}
	if r.Limits.HasSlots {
		most = min(most, r.Limits.Slots)
	}
	return int(max(most, 1))
}

// WaitingIn returns how many requests of a class wait on this node.
func (l *Limiter) WaitingIn(class int) int { return l.state.queues.WaitingIn(class) }
