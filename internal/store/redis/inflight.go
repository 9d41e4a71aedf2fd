package redis

import (
	"encoding/binary"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// encodeTrackings returns the last argument of a script, or nil if no call has a Tracking.
func encodeTrackings(keys [][]*shared.Call) (packed []byte) {
	for k, calls := range keys {
		if !shared.HasTracking(calls) {
			continue
		}
		packed = append(packed, byte(k+1), 0, 0)
		start, resultAt, later := len(packed), 1, calls
		for run := range runs(calls) {
			for position, call := range run {
				later = later[1:]
				if tracking := call.Op.Tracking; tracking != nil {
					// The script looks only among the stored records, so of two with one ID only the last is written.
					writes := tracking.ID != 0 && !slices.ContainsFunc(later, func(c *shared.Call) bool { return c.Op.Tracking != nil && c.Op.Tracking.ID == tracking.ID })
					packed = appendTracking(packed, &call.Op, resultAt, position+1, writes)
				}
			}
			resultAt += resultBytes(&run[0].Op)
		}
		binary.LittleEndian.PutUint16(packed[start-2:], uint16(len(packed)-start))
	}
	return packed
}

func appendTracking(buf []byte, op *store.Op, resultAt, position int, writes bool) []byte {
	tracking := op.Tracking
	buf = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(buf, uint16(resultAt)), uint16(position))
	for _, set := range [...]bool{writes, op.Acquires(), op.Amount > 0} {
		buf = append(buf, byte(flag(set)))
	}
	buf = append(buf, byte(max(flag(tracking.Read), 2*flag(tracking.ReadAlways))))
	return ledger.AppendInFlight(buf, tracking.InFlight, tracking.Life)
}

// resultBytes is four numbers, four more for each window, and one for any slots.
func resultBytes(op *store.Op) int {
	return numberBytes * (4 + 4*len(op.Limits.Windows) + int(flag(op.CountsSlots())))
}

// readInFlight completes one key's results from the in-flight records that follow them
// in the reply. It reports whether the records could be read.
func readInFlight(calls []*shared.Call, stored string) bool {
	if !shared.HasTracking(calls) {
		return true
	}
	records, err := ledger.DecodeInFlight([]byte(stored))
	if err != nil {
		return false
	}
	for run := range runs(calls) {
		var pending []int64 // equal calls see the same
		for _, call := range run {
			if tracking := call.Op.Tracking; tracking != nil && tracking.Reads(&call.Result) {
				if pending == nil {
					pending = records.Pending(call.Op.Limits, &call.Result)
				}
				call.Result.Pending = pending
			}
		}
	}
	return true
}
