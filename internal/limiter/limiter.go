// Package limiter is the policy around a store: settling, bans, the memory of
// refusals, and what happens when the store fails. It knows nothing of HTTP.
package limiter

import (
	"context"
	"errors"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// Count says which requests use up quota.
type Count string

// The choices of count.
const (
	CountPassed   Count = "passed"
	CountAttempts Count = "attempts"
	CountStatus   Count = "status"
)

// OnError says what decides while a shared store does not.
type OnError string

// The choices of on_error.
const (
	OnErrorLocal OnError = "local"
	OnErrorAllow OnError = "allow"
	OnErrorDeny  OnError = "deny"
)

// Observer hears what a zone asks of its shared store.
type Observer interface {
	// StoreAnswered reports a call, or one that gave way to a backlog.
	StoreAnswered(took time.Duration, err error)

	// FellBack reports a decision that was made without the store.
	FellBack()
}

// State is what a zone keeps on this node from one config to the next.
type State struct {
	// Table is the zone's store, or its fallback if it has a shared one.
	Table *memory.Table

	clock    func() int64
	refusals refusals
	gates    gates
	stop     chan struct{}
}

// NewState returns an empty state on the given clock, which tells Unix
// milliseconds. Close it when no config has the zone any more.
func NewState(clock func() int64) *State {
	s := &State{Table: memory.NewTable(clock), clock: clock, stop: make(chan struct{})}
	s.refusals.table = s.Table
	go s.Table.SweepUntil(s.stop)
	go s.refusals.sweepUntil(s.stop, clock)
	return s
}

// Close stops the sweeping. Requests that are still running may go on using s.
func (s *State) Close() { close(s.stop) }

// Config is one config's view of a zone.
type Config struct {
	Count    Count
	Ban      int64 // milliseconds; 0 for none
	MaxBytes int64 // of the state's table

	// Shared is nil for a zone that counts in memory.
	Shared   *shared.Store
	OnError  OnError
	Observer Observer
}

// Limiter decides requests. It is safe for concurrent use.
type Limiter struct {
	Config
	state    *State
	local    memory.Store
	patience time.Duration
}

// New returns a zone that counts on from state. It changes nothing in state, so
// a config that is then rejected leaves no trace.
func New(config Config, state *State) *Limiter {
	return &Limiter{Config: config, state: state, local: memory.Store{Table: state.Table, MaxBytes: config.MaxBytes}, patience: patience}
}

// Request is what a zone is asked.
type Request struct {
	Key    store.Key
	Limits *store.Limits // of the request's plan

	// Cost is at most algorithms.MaxUsage. A cost of 0 is decided as 1.
	Cost int64

	// Observing requests are never kept waiting.
	Observing bool
}

// Take decides a request, and writes the decision to t. An allowed ticket must
// be closed if the zone counts by status. ctx bounds only the wait for other
// requests' charges to settle.
func (l *Limiter) Take(ctx context.Context, r Request, t *Ticket) {
	t.begin(l, r)
	var memo memo
	if l.Shared != nil {
		var refused bool
		if memo, refused = l.state.refusals.recall(t, l.state.clock()); refused {
			return
		}
	}

	if l.Count == CountStatus {
		l.takeInTurn(ctx, t, r.Observing)
	} else {
		l.decide(t)
	}
	if t.shared && t.result.OK {
		l.state.refusals.admitted(r.Key, memo)
	}
	if t.Verdict != Refused || t.Crowded {
		return
	}
	if l.Ban > 0 && l.Count != CountStatus && !t.Banned() {
		t.ban()
	}
	if t.shared {
		// A repeated refusal is not counted, which an attempt outside a ban must be.
		l.remember(t, memo, l.Count != CountAttempts || t.Banned())
	}
}

// decide runs the ticket's take on the store, or does what on_error says.
func (l *Limiter) decide(t *Ticket) {
	t.shared = false
	if l.Shared == nil {
		l.decideLocally(t)
		return
	}
	err := l.callShared(&t.op, &t.result)
	if err == nil {
		t.shared = true
		t.judge()
		return
	}
	l.Observer.FellBack()
	switch {
	case l.OnError == OnErrorDeny:
		t.Verdict, t.Statuses = Unavailable, nil
	case l.OnError == OnErrorAllow && !errors.Is(err, shared.ErrBusy):
		t.Verdict, t.Statuses = Unchecked, nil
	default:
		l.fallBack(t)
	}
}

func (l *Limiter) decideLocally(t *Ticket) {
	_ = l.local.Do(&t.op, &t.result) // memory never fails
	t.judge()
}

// fallBack decides by this node's own count, unless the store's last refusal still holds.
func (l *Limiter) fallBack(t *Ticket) {
	now := l.state.clock()
	if !l.state.refusals.uphold(t, now) {
		l.decideLocally(t)
		return
	}
	if l.Count == CountAttempts && !t.Banned() {
		// The attempt counts, and may push the wait further than the store did.
		upheld := t.Wait()
		l.decideLocally(t)
		if t.Wait() < upheld {
			l.state.refusals.uphold(t, now)
		}
	}
}

func (l *Limiter) callShared(op *store.Op, result *store.Result) error {
	began := time.Now()
	err := l.Shared.Do(op, result)
	if !errors.Is(err, shared.ErrDown) {
		l.Observer.StoreAnswered(time.Since(began), err)
	}
	return err
}

// change runs an operation that may make a remembered refusal of its key untrue.
func (l *Limiter) change(inShared bool, op *store.Op, result *store.Result) error {
	if !inShared {
		return l.local.Do(op, result)
	}
	err := l.callShared(op, result)
	l.state.refusals.changed(op, err == nil)
	return err
}

// Usage is a key's standing, as an operator sees it.
type Usage struct {
	Statuses []algorithms.Status // one for each window
	BanLeft  int64               // milliseconds; 0 if not banned
}

// Inspect reads a key's usage and charges nothing. It fails if the zone's
// shared store does, since this node's fallback is not the whole truth.
func (l *Limiter) Inspect(key store.Key, limits *store.Limits) (Usage, error) {
	var t Ticket
	t.begin(l, Request{Key: key, Limits: limits})
	t.op.Kind = store.Take
	do := l.local.Do
	if l.Shared != nil {
		do = l.callShared
	}
	if err := do(&t.op, &t.result); err != nil {
		return Usage{}, err
	}
	t.judge()
	return Usage{Statuses: t.Statuses, BanLeft: t.BanLeft}, nil
}

// Reset forgets a key's usage and its ban, in the store and in this node's fallback.
func (l *Limiter) Reset(key store.Key, limits *store.Limits) error {
	op := &store.Op{Kind: store.Reset, Key: key, Limits: limits}
	var result store.Result
	if err := l.change(false, op, &result); err != nil || l.Shared == nil {
		return err
	}
	return l.change(true, op, &result)
}
