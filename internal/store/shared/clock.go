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
)

// calmClock tells how long the node has been able to listen to its store. It
// keeps real time on a calm node. On one that is short of CPU, or was suspended,
// an answer may lie unread for long, and that time must not count as the store's.
type calmClock struct {
	counted  time.Duration
	lastBeat time.Time
}

func (c *calmClock) now() time.Duration {
	return c.counted + min(time.Since(c.lastBeat), longestBeat)
}

func (c *calmClock) beat() {
	now := time.Now()
	c.counted += min(now.Sub(c.lastBeat), longestBeat)
	c.lastBeat = now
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
