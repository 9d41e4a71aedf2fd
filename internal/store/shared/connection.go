package shared

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"
)

const (
	// redialAfter is how long one attempt to connect holds up the next. The name may
	// lead to another server by then, while the first attempt hangs on a frozen one.
	redialAfter = time.Second

	// maxDials attempts may be under way for a pipeline with no connection.
	maxDials = 8

	// sparePause is the back-off after the server refuses a spare connection.
	sparePause = 10 * time.Second
)

type state uint8

const (
	dialing state = iota
	idle
	sending
	dropped
)

// connection is a pipeline's view of a Conn, and of the goroutine that runs it.
type connection struct {
	number int // counts the session's connections
	state  state
	since  time.Duration // when it began to dial, or its batch left
	batch  batch
	wake   chan struct{}
	cancel context.CancelCauseFunc
}

// startSending has the connection's goroutine take a batch.
func (c *connection) startSending(now time.Duration) {
	c.state, c.since = sending, now
	c.wake <- struct{}{}
}

// connectTimeout has room for the many round trips of a handshake.
func (s *Store) connectTimeout() time.Duration { return 5*time.Second + 2*s.Timeout }

func (p *pipeline) errConnectTimeout() error {
	return fmt.Errorf("no connection within %s", p.connectTimeout())
}

// redial dials for a pipeline that has no connection yet, unless an attempt is recent or too many are under way.
func (p *pipeline) redial() {
	n := len(p.connections)
	if n == 0 || n < maxDials && p.clock.now()-p.connections[n-1].since >= redialAfter {
		p.dial()
	}
}

// wantedConnections returns how many batches should be in flight.
func (p *pipeline) wantedConnections() int {
	most := p.backend.Connections(p.name)
	depth := p.window.depth(most)
	if depth == 1 && p.window.hadFullBatch && most > 1 && !p.backend.LocksKeys() {
		return 2
	}
	return depth
}

// hasSurplus reports whether a connection should go. A few extra may
// stay, or a round trip that wavers would keep opening and closing them.
func (p *pipeline) hasSurplus() bool {
	made := len(p.connections) - p.count(dialing)
	return made > 1 && (made > p.backend.Connections(p.name) || made > 2*p.wantedConnections())
}

// dialSpares connects ahead of need, so that no batch waits for a handshake.
func (p *pipeline) dialSpares() {
	for missing := p.wantedConnections() - len(p.connections); missing > 0 && time.Now().After(p.noSparesUntil); missing-- {
		p.dial()
	}
}

func (p *pipeline) dial() {
	ctx, cancel := context.WithCancelCause(context.Background())
	p.dials++
	c := &connection{number: p.dials, since: p.clock.now(), wake: make(chan struct{}, 1), cancel: cancel}
	p.connections = append(p.connections, c)
	p.workers.Go(func() { p.serve(ctx, c) })
}

// serve is a connection's goroutine.
func (p *pipeline) serve(ctx context.Context, c *connection) {
	conn, err := p.backend.Connect(ctx, p.name)
	p.dialed(c, err)
	if err != nil {
		return
	}
	defer conn.Close()
	for lastSize := 0; ; {
		select {
		case <-c.wake:
			if lastSize > 1 {
				runtime.Gosched() // lets the requests that are about to ask join the batch
			}
			lastSize = p.send(ctx, c, conn)
		case <-ctx.Done():
			return
		}
	}
}

func (p *pipeline) dialed(c *connection, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case c.state == dropped:
	case err != nil:
		p.failedToConnect(c, err)
	case p.count(idle)+p.count(sending) >= p.wantedConnections():
		p.drop(c, nil) // a later attempt came first
	default:
		if p.reconnectBy > c.since {
			p.extendDeadlines(min(p.clock.now(), p.reconnectBy) - c.since)
		}
		c.state, p.probesFrom, p.reconnectBy = idle, 0, 0
		p.dispatch()
	}
}

func (p *pipeline) extendDeadlines(d time.Duration) {
	p.queue.filter(func(c *Call) bool {
		c.deadline += d
		return true
	})
}

func (p *pipeline) failedToConnect(c *connection, err error) {
	p.drop(c, err)
	if p.connected() {
		p.noSparesUntil = time.Now().Add(sparePause)
		return
	}
	p.probesFrom, p.reconnectBy = 0, 0
	p.failQueue(err)
}

// drop closes a connection. Its goroutine still completes any batch that it has.
func (p *pipeline) drop(c *connection, cause error) {
	c.cancel(cause)
	c.state = dropped
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
}
