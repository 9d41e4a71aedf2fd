package backend

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// SharedStore is what a Remote needs of a shared.Store.
type SharedStore interface {
	store.Store
	store.Scanner
	SinceOutage(key store.Key) time.Duration
}

// afterOutage is how long other nodes are given to make their refunds and renew their records.
const afterOutage = time.Second

// Remote counts in a shared store. It belongs to one config, and is safe for concurrent use.
type Remote struct {
	SharedStore
	State
	Options
	Fallback *Local

	peeking singleflight.Group
	peeks   atomic.Uint64 // how many have been asked for
}

// Options are how one config uses a shared store.
type Options struct {
	OnError OnError

	// CountsRefusals has the store see every take that is not banned, so no refusal is repeated.
	CountsRefusals bool

	// RefundsMost is for a zone whose pending charges say little about what they will settle at.
	RefundsMost bool

	// StartBan bans the key of a call that d refuses. It is nil for a zone without bans.
	StartBan func(refused *Call, d decision.Decision, address netip.Prefix) decision.Decision

	Hooks
}

// Hooks hear of what happens apart from requests. Any may be nil.
type Hooks struct {
	// Answered hears of each call that was sent, or that gave way to a backlog.
	Answered func(took time.Duration, err error)

	// Dropped hears of a change that the store will never get.
	Dropped func(cause error)

	// Banned hears of a ban that has begun after its request was answered.
	Banned func(key store.Key, address netip.Prefix, d decision.Decision)
}

// NewRemote returns a backend on a shared store, with its fallback in the given memory.
// Close it when the config is unloaded.
func NewRemote(s SharedStore, state State, fallback memory.Store, o Options) *Remote {
	r := &Remote{SharedStore: s, State: state, Options: o}
	r.Fallback = &Local{Store: fallback, Forgiven: state.Forgiven, Heavy: state.Heavy, behind: r}
	r.Journal.attach(r)
	return r
}

// Close leaves the journal to the next config. If there is none, it writes what the store will take.
func (r *Remote) Close() { r.Journal.detach(r) }

// Do implements Backend, and keeps what the node knows of the key true to what the operation changes or finds.
func (r *Remote) Do(op *store.Op, result *store.Result) error {
	err := r.run(op, result)
	if err == nil {
		r.lastReadings.learn(r, op, result, true)
	}
	return err
}

func (r *Remote) run(op *store.Op, result *store.Result) error {
	asked, began := r.Cache.stamp(op.Key), time.Now()
	err := r.SharedStore.Do(op, result)
	if r.Answered != nil && !errors.Is(err, shared.ErrDown) {
		r.Answered(time.Since(began), err)
	}
	r.lastReadings.noteAnswer(err)
	if !op.IsTake() && op.Kind != store.Survey {
		r.Cache.invalidate(op, err == nil)
	}
	if err == nil && result.BannedUntil != 0 {
		r.rememberBan(op.Key, result.BannedUntil-result.Clock, asked)
	}
	return err
}

func (r *Remote) rememberBan(key store.Key, left int64, asked stamp) {
	if r.OnError != OnErrorDeny {
		r.Cache.update(key, asked, r.Fallback, func(e *entry, now int64) { e.setBan(left, asked.time, now) })
	}
}

// ExpectBan has the fallback refuse a key whose ban is still in the journal, for so many milliseconds.
func (r *Remote) ExpectBan(key store.Key, left int64) { r.rememberBan(key, left, r.Cache.stamp(key)) }

// InDoubt implements Backend.
func (r *Remote) InDoubt(key store.Key) bool {
	return r.Journal.owesRefund(key) || r.SinceOutage(key) < afterOutage
}

// Take implements Backend.
func (r *Remote) Take(c *Call) decision.Decision {
	c.RanOn, c.WriteBack = nil, WriteBack{}
	if !c.Uncached {
		if d, repeated := r.repeat(c); repeated {
			return d
		}
	}
	if err := c.Run(r); err != nil {
		return r.FallBack(c, err)
	}
	d := c.Judge()
	switch {
	case c.Uncached:
	case d.Outcome == decision.Allowed:
		r.Cache.admitted(c)
	case d.Outcome == decision.Refused:
		r.remember(c, d)
	}
	return d
}

// repeat answers a take if the store has just refused the very same question. Other limits,
// another cost or another config go to the store: a reload may have brought another way to count.
func (r *Remote) repeat(c *Call) (d decision.Decision, repeated bool) {
	c.asked = r.Cache.stamp(c.Op.Key)
	r.Cache.edit(c.Op.Key, func(e *entry) {
		d, repeated = e.take.repeatFor(r, c.Op.Limits, c.Op.Cost, c.asked.time)
		if !repeated {
			c.asked.found, c.asked.take = true, e.take
			e.take.expire() // this take may well be charged
			e.peek.expire()
		}
	})
	return d, repeated
}

// remember caches a refusal. The store decided at some time between the question and the answer.
// So the refusal expires counting from the question, which turns away no rightful retry, and
// its wait counts from the answer, which invites no retry too soon.
func (r *Remote) remember(c *Call, d decision.Decision) {
	r.Cache.update(c.Op.Key, c.asked, r.Fallback, func(e *entry, now int64) {
		refused := &refusal{decision: d, asker: r, cost: c.Op.Cost, learned: now}
		current := !r.ChangedSince(c) // or a refund or a ban may have overtaken the refusal
		if current && (d.Banned() || !r.CountsRefusals) {
			refused.freshUntil = c.asked.time + min(d.Wait(), freshFor)
		}
		if current && !d.Banned() {
			e.banEnds = 0
		}
		// Only the fallback uses a refusal that is no longer fresh, and it can tell for itself what never fits.
		if r.OnError != OnErrorDeny && d.Wait() != algorithms.Never {
			refused.holdsUntil = c.asked.time + d.Wait()
		}
		e.setTake(refused)
	})
}

// ChangedSince reports whether this node may have changed a take's key since the take was sent.
func (r *Remote) ChangedSince(c *Call) bool {
	return r.Cache.version(c.Op.Key).Load() != c.asked.version
}

// Reset implements Backend. It holds on this node even if the store fails.
func (r *Remote) Reset(key store.Key, limits *store.Limits) error {
	r.Journal.forgetCharges(key)
	r.lastReadings.keys.Delete(key)
	_ = r.Fallback.Reset(key, limits)
	if err := r.Do(&store.Op{Kind: store.Reset, Key: key, Limits: limits}, new(store.Result)); err != nil {
		return err
	}
	_, err := r.metadata(key, limits, store.MetadataOp{Names: []string{store.AddressName, store.HistoryName, forgivenName}, Writes: make([]store.Write, 3)})
	if _, denied := errors.AsType[shared.Denied](err); denied {
		return nil // a user with no right to metadata has written none
	}
	return err
}

func (r *Remote) metadata(key store.Key, limits *store.Limits, op store.MetadataOp) (result store.Result, err error) {
	err = r.SharedStore.Do(&store.Op{Kind: store.Metadata, Key: key, Limits: limits, Metadata: &op}, &result)
	return result, err
}

// Metadata reads or writes texts that belong to the whole zone.
func (r *Remote) Metadata(limits *store.Limits, op store.MetadataOp) (store.Result, error) {
	return r.metadata(store.Key{}, limits, op)
}

// Source implements Backend.
func (*Remote) Source() decision.Source { return decision.FromStore }
