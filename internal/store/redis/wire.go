package redis

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file speaks the format that lua/batch.lua describes.

var errBadReply = errors.New("the script's reply is malformed")

func (b *backend) encode(groups [][]*store.Call) []byte {
	buf := make([]byte, 0, 24+80*len(groups))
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
		put(int64(len(group)))
		for _, call := range group {
			op, receipt := &call.Op, &none
			if op.Receipt != nil {
				receipt = op.Receipt
			}
			put(int64(op.Kind), op.Cost, op.Amount, int64(receipt.Generation), op.Limits.MaxEntries, int64(len(op.Limits.Windows)))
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
		for _, call := range group {
			r.result(call.Op.Limits, clock, &call.Result)
			call.Finish(r.err)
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

func (r *reader) result(limits *store.Limits, clock int64, result *store.Result) {
	if r.packed != "" {
		r.err = nil // one bad key fails only its own decision
	}
	result.Clock = clock
	result.OK = r.next() == 1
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
			reading.Previous = r.next()
		} else {
			reading.RiseEntry, reading.FitEntry = r.next(), r.next()
		}
		result.Readings = append(result.Readings, reading)
	}
}
