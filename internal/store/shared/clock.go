package shared

import (
	"os"
	"time"
)

const (
	// beat is how often a busy store looks at its deadlines.
	beat = 4 * time.Millisecond

	// longestBeat allows for the timers of a calm node. Any more is the node's own delay.
	longestBeat = 6 * time.Millisecond

	// mostOwed bounds how long a node's past delays slow its clock.
	mostOwed = 500 * time.Millisecond
)

// calmClock tells how long the node has been able to listen to its store. It
// keeps real time on a calm node. On one that is short of CPU, or was suspended,
// an answer may lie unread for long, and that time must not count as the store's.
//
// A node that was held up then hands the store all that came meanwhile at once.
// That backlog is its own doing too, so the clock runs at half speed until it has
// given the store as much time again.
type calmClock struct {
	counted, owed time.Duration
	lastBeat      time.Time
}

// since returns the time since the last beat, and how much of that is the node's own delay or is repaid.
func (c *calmClock) since() (elapsed, late, repaid time.Duration) {
	elapsed = time.Since(c.lastBeat)
	late = max(0, elapsed-longestBeat)
	return elapsed, late, min(c.owed, (elapsed-late)/2)
}

func (c *calmClock) now() time.Duration {
	elapsed, late, repaid := c.since()
	return c.counted + elapsed - late - repaid
}

func (c *calmClock) beat() {
	late := c.advance()
	c.owed = min(c.owed+late, mostOwed)
}

// wake is the first beat after a time with no work, which was no delay.
func (c *calmClock) wake() {
	idle := c.advance()
	c.owed = max(0, c.owed-idle)
}

func (c *calmClock) advance() (late time.Duration) {
	elapsed, late, repaid := c.since()
	c.counted, c.owed, c.lastBeat = c.counted+elapsed-late-repaid, c.owed-repaid, c.lastBeat.Add(elapsed)
	return late
}

// pulse sends each beat through a pipe. A timer would not do: Go runs timers ahead
// of the thousands of ready sockets behind which a store's answer has to wait.
type pulse struct {
	reader, writer *os.File
	timer          *time.Timer
	signal         [1]byte
}

// wait returns after one beat, and whatever the node needs to notice that.
func (p *pulse) wait() {
	if p.timer != nil {
		p.timer.Reset(beat)
	} else if reader, writer, err := os.Pipe(); err == nil {
		p.reader, p.writer = reader, writer
		p.timer = time.AfterFunc(beat, func() { _, _ = writer.Write([]byte{0}) })
	} else {
		time.Sleep(beat) // a flood has used up the process's files
		return
	}
	_, _ = p.reader.Read(p.signal[:])
}

func (p *pulse) close() {
	if p.timer != nil {
		_, _ = p.reader.Close(), p.writer.Close()
	}
}
