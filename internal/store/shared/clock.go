package shared

import (
	"os"
	"time"
)

const (
	// tickInterval is how often a busy store looks at its deadlines.
	tickInterval = 4 * time.Millisecond

	// longestTick allows for timer jitter. Any more is the node's own delay.
	longestTick = 6 * time.Millisecond

	// maxDebt bounds how long a node's past delays slow its clock.
	maxDebt = 500 * time.Millisecond
)

// deadlineClock tells how long the node has been able to listen to its store. It keeps
// real time unless the node is short of CPU or was suspended. An answer may then lie
// unread for long, and the node's delay must not count against the store.
//
// After a stall, the node sends the store all its waiting calls at once. The burst
// is the node's doing too, so the clock runs at half speed until it has given the
// store as much time as the stall took.
type deadlineClock struct {
	counted, debt time.Duration
	lastTick      time.Time
}

// since returns the time since the last tick, the node's own delay within it, and the debt repaid.
func (c *deadlineClock) since() (elapsed, late, repaid time.Duration) {
	elapsed = time.Since(c.lastTick)
	late = max(0, elapsed-longestTick)
	return elapsed, late, min(c.debt, (elapsed-late)/2)
}

func (c *deadlineClock) now() time.Duration {
	elapsed, late, repaid := c.since()
	return c.counted + elapsed - late - repaid
}

func (c *deadlineClock) tick() {
	late := c.advance()
	c.debt = min(c.debt+late, maxDebt)
}

// wake is the first tick after an idle time, which does not count as a delay.
func (c *deadlineClock) wake() {
	idle := c.advance()
	c.debt = max(0, c.debt-idle)
}

func (c *deadlineClock) advance() (late time.Duration) {
	elapsed, late, repaid := c.since()
	c.counted, c.debt, c.lastTick = c.counted+elapsed-late-repaid, c.debt-repaid, c.lastTick.Add(elapsed)
	return late
}

// pipeTicker sends each tick through a pipe. A timer would not do: Go runs timers
// ahead of the thousands of ready sockets behind which a store's answer has to wait.
type pipeTicker struct {
	reader, writer *os.File
	timer          *time.Timer
	signal         [1]byte
}

// wait returns after one tick, plus the time that the node takes to notice it.
func (p *pipeTicker) wait() {
	if p.timer != nil {
		p.timer.Reset(tickInterval)
	} else if reader, writer, err := os.Pipe(); err == nil {
		p.reader, p.writer = reader, writer
		p.timer = time.AfterFunc(tickInterval, func() { _, _ = writer.Write([]byte{0}) })
	} else {
		time.Sleep(tickInterval) // a flood has used up the process's files
		return
	}
	_, _ = p.reader.Read(p.signal[:])
}

func (p *pipeTicker) close() {
	if p.timer != nil {
		_, _ = p.reader.Close(), p.writer.Close()
	}
}
