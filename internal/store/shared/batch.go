package shared

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// maxRetries has room for every connection of a pipeline to be stale, and some redirects.
const maxRetries = 16

// batch is the calls that one connection has in flight.
type batch struct {
	calls []*Call

	// waiters are calls that wait for this batch to unlock their keys.
	waiters []*Call

	load   int // the pipeline's calls in flight when the batch was sent, its own included
	sentAt time.Time
}

// send runs one batch on conn, and returns its size.
func (p *pipeline) send(ctx context.Context, c *connection, conn Conn) int {
	calls := p.takeBatch(c)
	usable := len(calls) == 0 || conn.Run(ctx, calls)
	// Waking thousands of callers takes a while, so it is done without the lock.
	for _, call := range p.complete(ctx, c, usable) {
		call.done <- call.Err
	}
	return len(calls)
}

// takeBatch takes the calls as late as it can, which makes the batch larger.
func (p *pipeline) takeBatch(c *connection) []*Call {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.state == dropped {
		return nil
	}
	now, ahead := p.clock.now(), p.inFlight()
	calls, excess := p.queue.take(p.window.room(ahead), now+p.window.longestBatch())
	for _, call := range excess {
		call.release(ErrBusy)
	}
	if ahead > 0 && p.backend.LocksKeys() {
		calls = p.withoutLockedKeys(calls)
	}
	for _, call := range calls {
		call.sent = true
	}
	c.since, c.batch = now, batch{calls: calls, load: ahead + len(calls), sentAt: time.Now()}
	return calls
}

// withoutLockedKeys moves each call whose key is in flight to the waiters of the batch that has the key.
func (p *pipeline) withoutLockedKeys(calls []*Call) []*Call {
	holders := map[address]*batch{}
	for _, c := range p.connections {
		for _, call := range c.batch.calls {
			holders[call.address()] = &c.batch
		}
	}
	return slices.DeleteFunc(calls, func(call *Call) bool {
		holder := holders[call.address()]
		if holder != nil {
			holder.waiters = append(holder.waiters, call)
		}
		return holder != nil
	})
}

// complete requeues the calls that are to be retried, and returns the finished calls
// whose callers still wait.
func (p *pipeline) complete(ctx context.Context, c *connection, usable bool) (finished []*Call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b := c.batch
	c.batch = batch{}

	again := map[string][]*Call{}
	finished, answered := b.calls[:0], false
	for _, call := range b.calls {
		answered = answered || call.Err == nil
		if call.released {
			close(call.late)
			continue
		}
		if pipeline, retry := p.retryIn(c, call, usable); retry {
			again[pipeline] = append(again[pipeline], call)
			continue
		}
		if call.Err != nil && ctx.Err() != nil {
			call.Err = withCause(call.Err, context.Cause(ctx)) // the backend only saw its connection close
		}
		call.released, finished = true, append(finished, call)
	}

	switch {
	case c.state == dropped:
	case usable:
		p.setIdle(c)
		if answered {
			p.window.answered(len(b.calls), b.load, time.Since(b.sentAt), p.clock.now()-c.since)
			p.dialSpares()
		}
	default:
		p.drop(c, nil)
		if len(again) > 0 && !p.connected() {
			p.reconnectBy = p.clock.now() + handshakeRoundTrips*p.window.rtt
		}
	}

	if len(b.waiters) > 0 {
		again[p.name] = append(again[p.name], b.waiters...)
	}
	p.requeue(again)
	p.dispatch()
	return finished
}

// withCause returns cause as the error of a call that has failed with err.
func withCause(err, cause error) error {
	if doubt, ok := errors.AsType[*store.InDoubt](err); ok {
		return &store.InDoubt{Cause: cause, Ticket: doubt.Ticket}
	}
	return Unsent{cause}
}

// abandon closes a connection whose batch is overdue.
func (p *pipeline) abandon(c *connection) {
	p.window.timedOut()
	for _, call := range c.batch.calls {
		call.release(p.overdue(call))
	}
	p.putBack(c.batch.waiters)
	c.batch.waiters = nil
	p.drop(c, p.errTimeout)
}

// retryIn returns the pipeline in which to try a call again, if any.
func (p *pipeline) retryIn(c *connection, call *Call, usable bool) (pipeline string, ok bool) {
	retry, ok := errors.AsType[*Retry](call.Err)
	if !ok {
		return "", false
	}
	// If a connection made after the call was queued has failed, another would fail too.
	hopeless := !usable && !retry.Stalled && retry.Pipeline == p.name && c.number > call.dials
	if hopeless || call.retries == maxRetries {
		call.Err = Unsent{retry.Cause}
		if retry.Stalled {
			call.Err = Unsent{ErrBusy}
		}
		return "", false
	}
	call.retries++
	call.Err, call.Redirected, call.sent = nil, retry.Temporary, false
	return retry.Pipeline, true
}

// setIdle makes c the last to be used again, so that a server's idle timeout does
// not close the pipeline's other connections.
func (p *pipeline) setIdle(c *connection) {
	i := slices.Index(p.connections, c)
	p.connections = append(slices.Delete(p.connections, i, i+1), c)
	c.state = idle
}

func (s *session) requeue(byPipeline map[string][]*Call) {
	for name, calls := range byPipeline {
		if s.ended {
			for _, call := range calls {
				call.release(ErrDown) // the session ended once their connection was dropped
			}
			continue
		}
		p := s.pipeline(name)
		p.putBack(calls)
		s.hasWork.Signal()
		p.dispatch()
	}
}
