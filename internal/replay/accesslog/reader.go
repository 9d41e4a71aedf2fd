package accesslog

import (
	"errors"
	"fmt"
	"io"
	"time"
)

// A reader looks this far ahead, to infer the unit of durations.
const (
	batchEntries = 1000
	batchBytes   = 2 << 20
)

// reader yields the requests of one stream, in the order of its lines.
type reader struct {
	lines  *lines
	parser *parser
	place  Place
	ended  bool

	batch   []Entry
	pending []Entry // the tail of batch

	skips tally
	unit  time.Duration // inferred for whole-numbered durations
}

// newReader fails if the stream has no request at all.
func newReader(name string, raw io.Reader, options Options) (*reader, error) {
	lines, err := newLines(raw)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	r := &reader{lines: lines, parser: newParser(options), place: Place{File: name}}
	if err = r.refill(); err == nil && len(r.pending) == 0 {
		err = r.skips.whyUnusable(name)
	}
	if err != nil {
		lines.release()
		return nil, err
	}
	return r, nil
}

// refill leaves nothing pending only at the end of the stream.
func (r *reader) refill() error {
	for len(r.pending) == 0 && !r.ended {
		if err := r.readBatch(); err != nil {
			return fmt.Errorf("reading %s: %w", r.place.File, withoutPath(err))
		}
		r.settleDurations()
	}
	return nil
}

func (r *reader) readBatch() error {
	r.batch = r.batch[:0]
	for size := 0; !r.ended && len(r.batch) < batchEntries && size < batchBytes; {
		r.place.Line++
		line, err := r.lines.next()
		switch {
		case err == nil:
			size += len(line)
			r.add(trim(line))
		case errors.Is(err, errTooLong):
			r.skips.skip(r.place, err)
		case errors.Is(err, io.ErrUnexpectedEOF):
			r.skips.skip(r.place, errTruncated)
			r.ended = true
		case errors.Is(err, io.EOF):
			r.ended = true
		default:
			return err
		}
	}
	return nil
}

func (r *reader) add(line []byte) {
	if len(line) == 0 {
		return
	}
	entry, err := r.parser.parse(line)
	if err != nil {
		r.skips.skip(r.place, err)
		return
	}
	entry.Place = r.place
	r.batch = append(r.batch, entry)
}

// settleDurations makes the batch pending, once all its durations have a unit.
func (r *reader) settleDurations() {
	unit := inferUnit(r.batch, r.unit)
	if unit == 0 {
		r.pending = r.batch
		return
	}
	r.unit, r.pending = unit, r.batch[:0]
	for _, entry := range r.batch {
		if entry.bareDuration > 0 {
			if err := entry.setDuration(entry.bareDuration, unit); err != nil {
				r.skips.skip(entry.Place, err)
				continue
			}
		}
		r.pending = append(r.pending, entry)
	}
}
