package meter

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"math"
	"slices"
	"strconv"
	"unicode"

	"github.com/go-faster/jx"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

const (
	bufferBytes = 4 << 10

	// longestToken bounds a name or a number, which the decoder keeps. It keeps nothing of what it skips.
	longestToken = 64 << 10

	// longestClosing bounds a closing event that has no usage, such as message_stop.
	longestClosing = 64
)

var errLongToken = errors.New("a name or a number is too long")

// Meter reads one response: JSON, JSON lines or an event stream. It takes the same
// memory at any size, and is not safe for concurrent use.
type Meter struct {
	feed
	tally

	// allowance is how many more bytes the decoder may take.
	allowance int
}

// NewMeter returns a meter, which must be closed.
func (f *Fields) NewMeter() *Meter {
	m := &Meter{tally: tally{fields: f, terms: make([]int64, f.terms)}}
	m.start(func(response io.Reader) { m.read(bufio.NewReaderSize(response, bufferBytes)) })
	return m
}

// Close ends the response.
func (m *Meter) Close() Reading {
	m.stop()
	return m.reading()
}

// read tells the format from the first character, since servers label JSON lines in many ways.
func (m *Meter) read(response *bufio.Reader) {
	first, _, _ := response.ReadRune()
	for ; first == '\ufeff' || unicode.IsSpace(first); first, _, _ = response.ReadRune() {
	}
	_ = response.UnreadRune() // it fails only at the end
	if first == '{' || first == '[' {
		m.readValues(m.decoderOf(response), m.endEvent)
		return
	}

	events, start, spare, short := event{lines: response}, make([]byte, bufferBytes), make([]byte, bufferBytes), new(jx.Decoder)
	readShort := func(data []byte) {
		short.ResetBytes(data)
		m.readValues(short, func() {})
	}
	// The last event, unless it has been decoded. It may have the finish reason that makes the next one's usage final.
	var skipped []byte
	for events.next() {
		n, _ := io.ReadFull(&events, start)
		data := bytes.TrimSpace(start[:n])
		switch {
		case n == len(start):
			m.readValues(m.decoderOf(io.MultiReader(bytes.NewReader(start), &events)), func() {})
		case n == 0:
			continue
		case string(data) == "[DONE]":
			m.endStream()
			continue
		case len(data) <= longestClosing && m.reportedAt > 0 || m.fields.mayBeIn(data):
			readShort(skipped)
			readShort(data)
			skipped = nil
		default:
			skipped, start, spare = data, spare, start
		}
		m.endEvent()
	}
}

func (m *Meter) decoderOf(r io.Reader) *jx.Decoder {
	return jx.Decode(readerFunc(func(p []byte) (int, error) {
		if m.allowance <= 0 {
			return 0, errLongToken
		}
		n, err := r.Read(p)
		m.allowance -= n
		return n, err
	}), bufferBytes)
}

// readValues reads JSON values until one is malformed, and calls after for each that it has begun.
// It reads a list as its elements, which is how Gemini streams.
func (m *Meter) readValues(d *jx.Decoder, after func()) {
	readValue := func(d *jx.Decoder) error {
		defer after()
		return m.follow(d, &m.fields.root, false)
	}
	for err := error(nil); err == nil; {
		m.allowance = longestToken
		switch d.Next() {
		case jx.Object:
			err = readValue(d)
		case jx.Array:
			err = d.Arr(readValue)
		default:
			return
		}
	}
}

// follow reads the JSON value that the node at describes. It skips the value if at is nil.
func (m *Meter) follow(d *jx.Decoder, at *node, inList bool) (err error) {
	m.allowance = longestToken
	switch kind := d.Next(); {
	case at == nil:
	case at.children != nil && kind == jx.Object:
		return d.ObjBytes(func(d *jx.Decoder, name []byte) error { return m.follow(d, at.children[string(name)], inList) })
	case at.items != nil && kind == jx.Array:
		return d.Arr(func(d *jx.Decoder) error { return m.follow(d, at.items, true) })
	case (at.isTerm || at.isFinish || at.closing != nil) && (kind == jx.Number || kind == jx.String || kind == jx.Bool):
		raw, err := d.Raw()
		m.note(at, string(bytes.Trim(raw, "\" \t\r\n")), inList)
		return err
	}
	m.allowance = math.MaxInt
	err = d.Skip()
	m.allowance = longestToken
	return err
}

// note records a field's value. It also takes a number in quotes, as in JSON made from protocol
// buffers. A fraction is rounded up.
func (m *Meter) note(at *node, value string, inList bool) {
	m.event.finish = m.event.finish || at.isFinish && value != ""
	m.event.closing = m.event.closing || slices.Contains(at.closing, value)
	if !at.isTerm {
		return
	}
	if number, err := strconv.ParseFloat(value, 64); err == nil && number >= 0 {
		m.event.note(at.term, int64(math.Ceil(min(number, algorithms.MaxUsage))), inList)
	}
}
