package ledger

import (
	"encoding/binary"
	"errors"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// The encoding is stored, so it changes only together with formatVersion. It
// is a sequence of unsigned varints:
//
//	version, generation, time of the last change, end of the ban, and for each window:
//	  counter: size, start of the current bucket, previous count, current count
//	  log:     size, number of entries, and for each, oldest first:
//	           time since the entry before (the first: since the epoch), amount
const formatVersion = 1

// maxTime is far enough out for any clock, and keeps sums from overflowing.
const maxTime = 1 << 48

// ErrCorrupt means that stored bytes are not a ledger.
var ErrCorrupt = errors.New("the key's stored state is corrupt")

// Encode appends the ledger to buf. An empty ledger takes no bytes.
func (l *Ledger) Encode(buf []byte) []byte { return l.encode(buf, false) }

// EncodeLong is Encode without the short windows.
func (l *Ledger) EncodeLong(buf []byte) []byte { return l.encode(buf, true) }

func (l *Ledger) encode(buf []byte, longOnly bool) []byte {
	if l.Empty() {
		return buf
	}
	put := func(numbers ...int64) {
		for _, n := range numbers {
			buf = binary.AppendUvarint(buf, uint64(n))
		}
	}
	put(formatVersion, int64(l.generation), l.changed, l.bannedUntil)
	for w := &l.first; w != nil; w = w.next {
		switch {
		case l.neededUntil(w) <= l.changed, longOnly && !store.IsLong(w.size):
		case l.algorithm == algorithms.Counter:
			put(w.size, w.newest, w.previous, w.amount)
		default:
			put(w.size, int64(w.entries()))
			var before int64
			for i := range w.entries() {
				time := w.timeOf(i)
				put(time-before, w.sumFrom(i)-w.sumFrom(i+1))
				before = time
			}
		}
	}
	return buf
}

// Decode reads what Encode wrote.
func Decode(algorithm algorithms.Algorithm, data []byte) (*Ledger, error) {
	l := &Ledger{algorithm: algorithm}
	if len(data) == 0 {
		return l, nil
	}
	d := decoder{data: data}
	d.next(formatVersion, formatVersion)
	l.generation = uint32(d.next(1, 1<<32-1))
	l.changed = d.next(0, maxTime)
	l.bannedUntil = d.next(0, maxTime)

	for w := &l.first; len(d.data) > 0; w = w.next {
		size := d.next(algorithms.MinSize, algorithms.MaxSize)
		if l.find(size) != nil {
			d.fail()
		}
		w.size = size
		if algorithm == algorithms.Counter {
			w.newest = d.next(0, l.changed)
			w.previous = d.next(0, algorithms.MaxUsage)
			w.amount = d.next(0, algorithms.MaxUsage)
		} else {
			d.entries(w, l.changed)
		}
		if len(d.data) > 0 {
			w.next = new(window)
		}
	}
	if d.failed {
		return nil, ErrCorrupt
	}
	return l, nil
}

type decoder struct {
	data   []byte
	failed bool
}

func (d *decoder) fail() { d.data, d.failed = nil, true }

// next reads a number within the given bounds.
func (d *decoder) next(lowest, highest int64) int64 {
	u, width := binary.Uvarint(d.data)
	if n := int64(u); width > 0 && lowest <= n && n <= highest {
		d.data = d.data[width:]
		return n
	}
	d.fail()
	return lowest
}

func (d *decoder) entries(w *window, changed int64) {
	count := d.next(1, int64(len(d.data)))
	time := d.next(0, changed+w.size)
	latest := min(changed+w.size, time+2*w.size)
	room := int64(algorithms.MaxUsage)
	for !d.failed {
		amount := d.next(1, room)
		room -= amount
		w.append(time, amount)
		if count--; count == 0 {
			return
		}
		time += d.next(1, latest-time)
	}
}
