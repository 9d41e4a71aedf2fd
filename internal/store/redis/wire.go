package redis

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// This file speaks the format that lua/wire.lua describes.

const (
	// firstList is the place in ARGV of the first list of operations.
	firstList = 3

	numberBytes = 8
)

var errBadReply = errors.New("the script's reply is malformed")

// runs splits one key's calls so that equal calls stay together. The script does
// a run in one step, which makes a hot key nearly free.
func runs(group []*shared.Call) iter.Seq[[]*shared.Call] {
	return func(yield func([]*shared.Call) bool) {
		for len(group) > 0 {
			n := 1
			for n < len(group) && merges(&group[0].Op, &group[n].Op) {
				n++
			}
			if !yield(group[:n]) {
				return
			}
			group = group[n:]
		}
	}
}

// merges reports whether two operations on a key are equal takes or equal refunds.
func merges(a, b *store.Op) bool {
	if a.Kind != b.Kind || !a.Limits.Equal(b.Limits) || a.Cost != b.Cost || a.Amount != b.Amount || a.Terms != b.Terms {
		return false
	}
	if a.CountsSlots() != b.CountsSlots() || a.ClaimsSlot() != b.ClaimsSlot() {
		return false
	}
	return a.Kind == store.Take || a.Kind == store.Settle && a.Amount < 0 && *a.Receipt == *b.Receipt
}

// encode appends ARGV to args. A clock of 0 has the script ask the server, so calendar
// windows get the periods around nodeTime, which is close to the server's.
func encode(args []any, clock, nodeTime int64, keys [][]*shared.Call, record commitRecord) []any {
	var lists [][]byte
	var list []byte
	listOfKey := make([]byte, len(keys))
	for k, calls := range keys {
		list = list[:0]
		for run := range runs(calls) {
			list = appendOperation(list, &run[0].Op, len(run), nodeTime)
		}
		i := slices.IndexFunc(lists, func(known []byte) bool { return bytes.Equal(known, list) })
		if i < 0 {
			i, lists = len(lists), append(lists, bytes.Clone(list))
		}
		listOfKey[k] = byte(firstList + i)
	}
	args = append(args, appendNumbers(nil, clock, int64(rand.Uint32()|1), flag(keys[0][0].Probe), record.number, record.life), listOfKey)
	for _, list := range lists {
		args = append(args, list)
	}
	if trackings := encodeTrackings(keys); trackings != nil {
		args = append(args, trackings)
	}
	// Of a key's bans in one script at most one begins, so the first ban's terms serve for all.
	if terms := keys[0][0].Op.BanTerms; terms != nil {
		address, _ := terms.Address.MarshalText() // it never fails, and is empty for the zero Prefix
		args = append(args, address)
		for _, end := range terms.RepeatEnds {
			args = append(args, end)
		}
	}
	return args
}

func appendOperation(buf []byte, op *store.Op, times int, nodeTime int64) []byte {
	receipt, limits, life := op.Receipt, op.Limits, op.Terms.Life
	if op.BanTerms != nil {
		life = store.HistoryLasts
	}
	generation := int64(-1)
	if receipt == nil {
		receipt = new(store.Receipt)
	} else {
		generation = int64(receipt.Generation)
	}
	buf = appendNumbers(buf, int64(op.Kind), int64(times), op.Cost, op.Amount,
		generation, limits.MaxEntries, flag(!limits.NoBans),
		flag(op.CountsSlots()), flag(op.ClaimsSlot()), limits.Slots, life, op.Terms.Carried, int64(len(limits.Windows)))
	for i, w := range limits.Windows {
		buf = appendNumbers(buf, w.Size, w.Limit, receipt.Stamps[i])
		if calendar.IsSize(w.Size) {
			buf = appendNumbers(buf, limits.Calendar.Around(w.Size, nodeTime)[:]...)
		}
	}
	return buf
}

func flag(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

func appendNumbers(buf []byte, numbers ...int64) []byte {
	buf = slices.Grow(buf, numberBytes*len(numbers))
	for _, n := range numbers {
		buf = binary.LittleEndian.AppendUint64(buf, math.Float64bits(float64(n)))
	}
	return buf
}

// decode hands each key's calls their part of a script's reply, or what outcome
// makes of their error. It returns the keys that the script left alone.
func decode(keys [][]*shared.Call, reply any, outcome func(error) error) (rest [][]*shared.Call) {
	elements, _ := reply.([]any)
	if len(elements) < 2 || len(elements) > 1+len(keys) {
		shared.SetErr(slices.Concat(keys...), errBadReply)
		return nil
	}
	clock, _ := elements[0].(int64)
	for k, element := range elements[1:] {
		if failure, ok := element.([]any); ok {
			shared.SetErr(keys[k], outcome(errors.New(fmt.Sprint(failure...))))
			continue
		}
		var r reader
		r.packed, _ = element.(string)
		for run := range runs(keys[k]) {
			r.readRun(run, clock)
		}
		if r.bad || !readInFlight(keys[k], r.packed) {
			shared.SetErr(keys[k], errBadReply)
		}
	}
	return keys[len(elements)-1:]
}

// reader reads one key's results.
type reader struct {
	packed string
	bad    bool
}

// next reads a number. It refuses any that is not a count or a time, so that a key which
// someone else wrote cannot take the arithmetic out of its bounds.
func (r *reader) next() int64 {
	if len(r.packed) < numberBytes {
		r.bad = true
		return 0
	}
	n := math.Float64frombits(binary.LittleEndian.Uint64([]byte(r.packed[:numberBytes])))
	r.packed = r.packed[numberBytes:]
	if !(n >= 0 && n < 1<<50) {
		r.bad = true
		return 0
	}
	return int64(n)
}

func (r *reader) readRun(run []*shared.Call, clock int64) {
	last := run[len(run)-1]
	succeeded := r.readHead(clock, &last.Result)
	if last.Op.Kind == store.Survey {
		r.readUsage(last.Op.Limits.Algorithm, succeeded, &last.Result)
		return
	}
	for range last.Op.Limits.Windows {
		last.Result.Readings = append(last.Result.Readings, r.reading(last.Op.Limits.Algorithm))
	}
	if last.Op.Kind == store.Lease {
		last.Result.Granted = succeeded
	}
	if last.Op.CountsSlots() {
		last.Result.Running = r.next()
	}
	if len(run) == 1 {
		return
	}
	for i, call := range run {
		call.Result.Set(&last.Result)
		if call.Op.Kind == store.Take {
			rewind(&call.Result, &call.Op, succeeded-int64(i)-1)
		}
	}
}

// rewind turns the state after a run into what one of its takes would have seen
// alone, given how many were admitted after it. admittedLater is negative for a refusal.
func rewind(result *store.Result, op *store.Op, admittedLater int64) {
	result.OK = admittedLater >= 0
	if result.OK && op.ClaimsSlot() {
		result.Running -= admittedLater
	}
	for i := range result.Readings {
		if r := &result.Readings[i]; result.OK {
			r.Current, r.FitEntry = r.Current-admittedLater*op.Amount, 0
		} else {
			r.Stamp = 0
		}
	}
}

func (r *reader) readHead(clock int64, result *store.Result) (succeeded int64) {
	succeeded = r.next()
	result.Clock, result.OK = clock, succeeded > 0
	result.Generation = uint32(r.next())
	result.Now = r.next()
	result.BannedUntil = r.next()
	if result.BannedUntil <= result.Now {
		result.BannedUntil = 0
	}
	result.Readings = result.Readings[:0]
	return succeeded
}

func (r *reader) reading(algorithm algorithms.Algorithm) store.Reading {
	reading := store.Reading{Stamp: r.next()}
	reading.Current = r.next()
	if algorithm == algorithms.Counter {
		reading.Previous, _ = r.next(), r.next()
	} else {
		reading.RiseEntry, reading.FitEntry = r.next(), r.next()
	}
	return reading
}

func (r *reader) readUsage(algorithm algorithms.Algorithm, windows int64, result *store.Result) {
	result.OK, result.Usage = false, nil
	for range windows {
		reading := r.reading(algorithm)
		if reading.Stamp < algorithms.MinSize || reading.Stamp > algorithms.MaxSize {
			r.bad = true
			return
		}
		result.AddUsage(algorithm, reading.Stamp, reading.Reading)
	}
}
