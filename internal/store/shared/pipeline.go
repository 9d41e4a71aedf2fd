package shared

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const (
	// firstConnection is how much longer a probe waits for a server that has never
	// answered, since the handshake with a far server takes several timeouts.
	firstConnection = 2 * time.Second

	never time.Duration = math.MaxInt64
)

// pipeline is the queue and the connections to one server. Its methods need the
// store's lock, and its times are on the deadline clock unless they are a time.Time.
type pipeline struct {
	*session
	name        string
	queue       queue
	window      congestionWindow
	connections []*connection // the longest idle comes first

	// due is no later than the deadline of any call whose caller still waits.
	due time.Duration

	// lastBacklog is when the pipeline last had more than a few calls.
	lastBacklog time.Duration

	// probesFrom is when the timeouts of probes begin, until a first connection is made.
	probesFrom time.Duration

	// reconnectBy is how long callers wait for a new connection, beyond their timeout,
	// when the server has only closed an idle connection.
	reconnectBy time.Duration

	// noSparesUntil is when a server that has refused one more connection is asked again.
	noSparesUntil time.Time

	lastSend  time.Time
	scheduled bool
}

func newPipeline(s *session, name string) *pipeline {
	return &pipeline{session: s, name: name, window: newCongestionWindow(s.Timeout, s.backend.LocksKeys()), due: never, lastBacklog: -1, probesFrom: s.clock.now() + firstConnection}
}

// add queues a call. The next dispatch sends it.
func (p *pipeline) add(c *Call) {
	c.queued, c.dials = p.clock.now(), p.dials
	c.deadline = c.queued + p.Timeout
	if c.Probe {
		c.deadline = max(c.queued, p.probesFrom) + p.Timeout
	}
	p.due = min(p.due, c.deadline)
	p.queue.add(c)
	if p.queue.length > p.MaxQueue {
		if excess := p.queue.evict(); excess != nil {
			excess.release(ErrBusy)
		}
	}
	p.hasWork.Signal()
}

// release gives the caller its answer, unless it was released before.
func (c *Call) release(err error) {
	if c.released {
		return
	}
	c.released = true
	if c.sent {
		c.late = make(chan struct{})
		c.done <- &store.InDoubt{Cause: err, Ticket: c.awaitTicket}
	} else {
		c.done <- Unsent{err}
	}
}

// awaitTicket waits for the batch of a call that was released in flight, and returns the call's ticket.
func (c *Call) awaitTicket() *store.Ticket {
	<-c.late
	if doubt, ok := errors.AsType[*store.InDoubt](c.Err); ok {
		return doubt.Ticket()
	}
	if c.Err != nil {
		return new(store.Ticket)
	}
	return &store.Ticket{Outcome: store.OutcomeOf(&c.Result)}
}

func (p *pipeline) putBack(calls []*Call) {
	calls = slices.DeleteFunc(calls, func(c *Call) bool { return c.released })
	for _, c := range calls {
		p.due = min(p.due, c.deadline)
	}
	p.queue.putBack(calls)
}

func (p *pipeline) failQueue(err error) {
	p.queue.filter(func(c *Call) bool {
		c.release(err)
		return false
	})
}

func (p *pipeline) count(s state) (n int) {
	for _, c := range p.connections {
		if c.state == s {
			n++
		}
	}
	return n
}

func (p *pipeline) busy() bool { return p.queue.length > 0 || p.count(sending) > 0 }

func (p *pipeline) connecting() bool { return p.count(dialing) > 0 }

func (p *pipeline) connected() bool { return p.count(dialing) < len(p.connections) }

// inFlight returns how many calls the server has been sent and has not answered.
func (p *pipeline) inFlight() (calls int) {
	for _, c := range p.connections {
		calls += len(c.batch.calls)
	}
	return calls
}

// dispatch starts a batch, if it is time and there is a connection.
func (p *pipeline) dispatch() {
	if p.queue.length == 0 || p.scheduled && p.count(sending) > 0 {
		return
	}
	if !p.connected() {
		p.redial()
		return
	}
	next := slices.IndexFunc(p.connections, func(c *connection) bool { return c.state == idle })
	if next < 0 {
		return
	}
	if p.count(sending) > 0 && !p.mayOverlap() {
		return
	}
	p.lastSend = time.Now()
	p.connections[next].startSending(p.clock.now())
}

// mayOverlap reports whether a batch may leave now, while others are in flight.
func (p *pipeline) mayOverlap() bool {
	depth := p.window.depth(len(p.connections))
	if depth == 1 {
		return p.count(sending) == 1 && p.inFlight() > 0 && p.queue.length >= fullBatch
	}
	// Batches to a far server leave evenly spaced, so that no call waits long for the next.
	wait := p.window.rtt/time.Duration(depth) - time.Since(p.lastSend)
	if wait > 0 {
		p.dispatchAfter(wait)
	}
	return wait <= 0
}

func (p *pipeline) dispatchAfter(wait time.Duration) {
	p.scheduled = true
	time.AfterFunc(wait, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.scheduled = false
		p.dispatch()
	})
}

// tick ends whatever is overdue.
func (p *pipeline) tick(now time.Duration) {
	if p.queue.length+p.inFlight() > fewCalls {
		p.lastBacklog = now
	}
	if now >= p.due && now >= p.reconnectBy {
		p.expireCalls(now)
	}
	for _, c := range slices.Clone(p.connections) {
		switch {
		case c.state == dialing && now-c.since >= p.connectTimeout():
			p.failedToConnect(c, p.errConnectTimeout())
		case c.state == idle && p.hasSurplus():
			p.drop(c, nil)
		case c.state == sending && now-c.since >= p.Timeout:
			p.abandon(c)
		}
	}
	p.dispatch()
}

// expireCalls releases the callers whose time is up, wherever their calls are.
func (p *pipeline) expireCalls(now time.Duration) {
	p.due = never
	expire := func(c *Call) (waits bool) {
		switch {
		case c.released:
		case c.deadline > now:
			p.due = min(p.due, c.deadline)
		default:
			c.release(p.overdue(c))
		}
		return !c.released
	}
	p.queue.filter(expire)
	for _, c := range p.connections {
		for _, call := range slices.Concat(c.batch.calls, c.batch.waiters) {
			expire(call)
		}
	}
}

// overdue returns the error of a call that was not answered in time. In a backlog,
// only a probe can tell a failed store from a slow store.
func (p *pipeline) overdue(c *Call) error {
	if p.lastBacklog >= c.queued && !c.Probe {
		return ErrBusy
	}
	return p.errTimeout
}

// hangUp fails the queue and closes the connections that are made, so that the
// next call resolves the server's name again.
func (p *pipeline) hangUp(cause error) {
	p.failQueue(cause)
	for _, c := range slices.Clone(p.connections) {
		if c.state != dialing {
			p.drop(c, cause)
		}
	}
	p.window = newCongestionWindow(p.Timeout, p.backend.LocksKeys())
}
