package backend

import (
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// This file is how the journal's changes reach the store.

const (
	// At most this many writes are under way. They go ahead of the zone's decisions, and fit into one batch.
	writers = 128

	// A round has every key with a correction, and at most this many with only usage, so that no refund waits long.
	usagePerRound = 2048

	// A change is dropped once the store has answered it with so many errors, as for a corrupt key.
	maxFailures = 16

	// flushWithin bounds how long the last config's end waits for the store to take what is left.
	flushWithin = 5 * time.Second
)

var (
	errUnknownOutcome = errors.New("the store no longer knows whether it has taken the change")
	errNotYet         = shared.Unsent{Cause: errors.New("the change must wait")}
)

func (j *Journal) attach(r *Remote) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.remotes = append(j.remotes, r)
}

// detach leaves the journal at rest if r was its last way to a store.
func (j *Journal) detach(r *Remote) {
	j.mu.Lock()
	j.remotes = slices.DeleteFunc(j.remotes, func(other *Remote) bool { return other == r })
	last, writing := len(j.remotes) == 0, j.writing
	j.mu.Unlock()
	if !last || writing == nil {
		return
	}
	<-writing
	deadline := time.Now().Add(flushWithin)
	for inTime := func() bool { return time.Now().Before(deadline) }; r.writeRound(inTime); {
	}
}

// wake starts the journal's goroutine, unless it is running already.
func (j *Journal) wake() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.writing == nil && len(j.remotes) > 0 {
		j.writing = make(chan struct{})
		go j.write()
	}
}

func (j *Journal) write() {
	for more := false; ; {
		if !more {
			time.Sleep(inflight.RetryAfter)
		}
		r := j.nextWriter()
		if r == nil {
			return
		}
		more = r.writeRound(j.isAttached)
	}
}

// nextWriter ends the goroutine, and returns nil, if there is nothing to write or no way to.
func (j *Journal) nextWriter() *Remote {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.remotes) > 0 && j.size.Load() > 0 {
		return j.remotes[0]
	}
	close(j.writing)
	j.writing = nil
	return nil
}

func (j *Journal) isAttached() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(j.remotes) > 0
}

// writeRound writes some keys' changes while goOn is true. It reports whether another round is worth trying at once.
func (r *Remote) writeRound(goOn func() bool) (more bool) {
	// A hot key can have thousands of corrections, which go side by side.
	var corrections, others, usage []func() bool
	r.Journal.changes.Sample(math.MaxInt, func(key store.Key, l changeList) {
		for _, c := range l.list {
			if c.Kind == store.Forgive {
				break
			}
			if c.commutes() {
				corrections = append(corrections, func() bool { return r.writeChange(key, c) })
			}
		}
		if slices.ContainsFunc(l.list, func(c *change) bool { return !c.isUsage() }) {
			others = append(others, func() bool { return r.writeKey(key) })
		} else if len(usage) < usagePerRound {
			usage = append(usage, func() bool { return r.writeKey(key) })
		}
	})
	inParallel(corrections, goOn)
	return inParallel(append(others, usage...), goOn) > usagePerRound/2
}

// inParallel returns how many of the writes have succeeded.
func inParallel(writes []func() bool, goOn func() bool) int64 {
	var next, succeeded atomic.Int64
	var workers sync.WaitGroup
	for range min(len(writes), writers) {
		workers.Go(func() {
			for i := next.Add(1); i <= int64(len(writes)) && goOn(); i = next.Add(1) {
				if writes[i-1]() {
					succeeded.Add(1)
				}
			}
		})
	}
	workers.Wait()
	return succeeded.Load()
}

// writeKey writes the changes that a key has now in their order, until one fails. A possible
// ban comes last, since any refund must be made before it.
func (r *Remote) writeKey(key store.Key) (finished bool) {
	var list, last []*change
	k := r.Journal.lock(key)
	for _, c := range k.list {
		if c.MayBan {
			last = append(last, c)
		} else {
			list = append(list, c)
		}
	}
	k.unlock()
	return !slices.ContainsFunc(append(list, last...), func(c *change) bool { return !r.writeChange(key, c) })
}

// writeChange works on a copy, since others read the change meanwhile. It reports false if the change stays.
func (r *Remote) writeChange(key store.Key, kept *change) (gone bool) {
	k := r.Journal.lock(key)
	kept.sending = true
	c, present := *kept, slices.Contains(k.list, kept)
	k.unlock()
	if !present {
		return true
	}

	err := r.send(key, &c)
	if _, inDoubt := errors.AsType[*store.InDoubt](err); err != nil && !inDoubt && !shared.NeverRan(err) {
		c.failures++
	}
	switch {
	case err == nil:
		r.Journal.written.Add(1)
	case c.failures == maxFailures || errors.Is(err, errUnknownOutcome):
		r.drop(err)
	default:
		k = r.Journal.lock(key)
		defer k.unlock()
		*kept = c
		kept.sending = false
		return false
	}

	k = r.Journal.lock(key)
	defer k.unlock()
	k.remove(func(other *change) bool { return other == kept })
	switch {
	case err != nil || !c.Local:
	case c.Ban != nil:
		_ = r.Fallback.Reset(key, c.limits)
	case !k.hasLocal():
		r.forgetLocally(key, c.limits)
	}
	return true
}

// send makes a change. If that fails, it leaves in c what is still to be done.
func (r *Remote) send(key store.Key, c *change) error {
	banBegan := false
	if c.Doubt != nil {
		outcome, err := r.outcomeOf(key, c)
		if errors.Is(err, errUnknownOutcome) {
			outcome, err = r.favourClient(key, c)
		}
		if err != nil {
			return err
		}
		banBegan = c.Kind == store.Ban && outcome.OK
		if c.resolve(outcome); c.isSpent() && !banBegan && !c.Local {
			return nil
		}
	}

	call := NewCall(c.op(key, r.clock()))
	defer call.Free()
	if err := r.run(&call.Op, &call.Result); err != nil {
		if !call.Op.IsTake() {
			if c.Doubt = r.doubtOf(&call.Op, err); c.Doubt != nil {
				c.limits = call.Op.Limits // its ticket is for these
			}
		}
		return err
	}
	call.RanOn = r
	// After an outage the node starts from nothing, or it would miss a reset on another. But
	// clients can cause a backlog, and must not get a fresh quota by it.
	r.lastReadings.learn(r, &call.Op, &call.Result, c.backlog)
	banBegan = banBegan || c.Kind == store.Ban && call.Result.OK
	c.Kind, c.Amount = store.Settle, 0

	d := call.Judge()
	switch {
	case call.Result.Untracked || c.MayBan && r.InDoubt(key):
		return errNotYet
	case c.MayBan && r.StartBan != nil:
		d = r.StartBan(call, d, c.Ban.Address)
		banBegan = d.BanBegan
	}
	if banBegan && !c.Local && r.Banned != nil {
		r.Banned(key, c.Ban.Address, d.WithOutcome(decision.Refused))
	}
	return nil
}

// outcomeOf finds out what became of the operation that a change is in doubt of.
func (r *Remote) outcomeOf(key store.Key, c *change) (store.Outcome, error) {
	ticket := c.Doubt.ticket()
	switch {
	case ticket == nil:
		return store.Outcome{}, errUnknownOutcome
	case ticket.Record == "":
		return ticket.Outcome, nil
	}
	var result store.Result
	if err := r.SharedStore.Do(&store.Op{Kind: store.Resolve, Key: key, Limits: c.limits, Ticket: ticket}, &result); err != nil {
		return store.Outcome{}, err
	}
	// A record that is missing may have expired.
	life := (&store.Op{Kind: c.Doubt.Kind, Limits: c.limits}).CommitLife()
	if !result.Outcome.Ran && r.clock()-c.Doubt.Time > life/2 {
		return store.Outcome{}, errUnknownOutcome
	}
	return *result.Outcome, nil
}

// favourClient stands in for an outcome that nobody knows. A refund is made again, and a charge is not.
func (r *Remote) favourClient(key store.Key, c *change) (store.Outcome, error) {
	switch {
	case c.Doubt.Kind == store.Take:
		// There is no receipt to refund by, so the charge stands for the one that was to be written back.
		k := r.Journal.lock(key)
		defer k.unlock()
		if i := slices.IndexFunc(k.list, func(other *change) bool { return other.isUsage() && !other.LongOnly && other.Amount > 0 }); i >= 0 {
			k.list[i].Amount = max(0, k.list[i].Amount+c.Amount)
		}
		c.Amount = 0
		return store.Outcome{OK: true}, nil
	case c.Amount > 0:
		return store.Outcome{}, errUnknownOutcome
	}
	return store.Outcome{}, nil
}
