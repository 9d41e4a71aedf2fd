package redis

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"
	"math/rand/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file speaks the format that lua/batch.lua describes.

var errBadReply = errors.New("the script's reply is malformed")

// runs splits one key's calls so that equal takes stay together. The script
// decides those at once, which makes a hot key nearly free.
func runs(group []*store.Call) iter.Seq[[]*store.Call] {
	return func(yield func([]*store.Call) bool) {
		for len(group) > 0 {
			n := 1
			for n < len(group) && group[0].Op.Kind == store.Take && group[n].Op == group[0].Op {
				n++
			}
			if !yield(group[:n]) {
				return
			}
			group = group[n:]
		}
	}
}

func (b *backend) encode(groups [][]*store.Call) []byte {
	buf := make([]byte, 0, 24+96*len(groups))
	put := func(numbers ...int64) {
		for _, n := range numbers {
			buf = binary.LittleEndian.AppendUint64(buf, math.Float64bits(float64(n)))
		}
	}
	var clock int64
	if b.Clock != nil {
		clock = b.Clock()
	}
	put(clock, int64(rand.Uint32()|1), b.Grace.Milliseconds())

	var none store.Receipt
	for _, group := range groups {
		operations := 0
		for range runs(group) {
			operations++
		}
		put(int64(operations))
		for run := range runs(group) {
			op, receipt := &run[0].Op, &none
			if op.Receipt != nil {
				receipt = op.Receipt
			}
			bans := int64(1)
			if op.Limits.NoBans {
				bans = 0
			}
			put(int64(op.Kind), int64(len(run)), op.Cost, op.Amount, int64(receipt.Generation), op.Limits.MaxEntries, bans, int64(len(op.Limits.Windows)))
			for i, w := range op.Limits.Windows {
				put(w.Size, w.Limit, receipt.Stamps[i])
			}
		}
	}
	return buf
}

// finish hands each call its part of a script's reply.
func finish(groups [][]*store.Call, reply any) {
	var r reader
	parts, _ := reply.([]any)
	if len(parts) > 0 {
		r.packed, _ = parts[0].(string)
		parts = parts[1:]
	}
	clock := r.next()
	for i, group := range groups {
		if len(parts) >= 2 && parts[0] == int64(i+1) {
			store.FinishAll(group, fmt.Errorf("%v", parts[1]))
			parts = parts[2:]
			continue
		}
		for run := range runs(group) {
			last := &run[len(run)-1].Result
			succeeded := r.result(run[0].Op.Limits, clock, last)
			for j, call := range run {
				if call.Result.Set(last); len(run) > 1 {
					rewind(&call.Result, call.Op.Amount, succeeded-int64(j)-1)
				}
				call.Finish(r.err)
			}
		}
	}
}

// rewind turns the state after a run into what one of its takes would have seen
// alone, given how many were admitted after it. That is negative for a refusal.
func rewind(result *store.Result, amount, admittedLater int64) {
	result.OK = admittedLater >= 0
	for i := range result.Readings {
		if r := &result.Readings[i]; result.OK {
			r.Current, r.FitEntry = r.Current-admittedLater*amount, 0
		} else {
			r.Stamp = 0
		}
	}
}

type reader struct {
	packed string
	err    error
}

// next refuses what is no count or time, so that a key which someone else
// wrote cannot take the arithmetic out of its bounds.
func (r *reader) next() int64 {
	if len(r.packed) < 8 {
		r.err = errBadReply
		return 0
	}
	n := math.Float64frombits(binary.LittleEndian.Uint64([]byte(r.packed[:8])))
	r.packed = r.packed[8:]
	if !(n >= 0 && n < 1<<50) {
		r.err = errBadReply
		return 0
	}
	return int64(n)
}

func (r *reader) result(limits *store.Limits, clock int64, result *store.Result) (succeeded int64) {
	if r.packed != "" {
		r.err = nil // one bad key fails only its own decision
	}
	succeeded = r.next()
	result.Clock, result.OK = clock, succeeded > 0
	result.Generation = uint32(r.next())
	result.Now = r.next()
	if result.BannedUntil = r.next(); result.BannedUntil <= result.Now {
		result.BannedUntil = 0
	}
	result.Readings = result.Readings[:0]
	for range limits.Windows {
		reading := store.Reading{Stamp: r.next()}
		reading.Current = r.next()
		if limits.Algorithm == algorithms.Counter {
			reading.Previous, _ = r.next(), r.next()
		} else {
			reading.RiseEntry, reading.FitEntry = r.next(), r.next()
		}
		result.Readings = append(result.Readings, reading)
	}
	return succeeded
}
