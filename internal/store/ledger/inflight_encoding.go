package ledger

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Both shared stores keep a key's in-flight records as these bytes, in the order of their
// expiry. The Lua scripts write them too. A record is little-endian integers:
//
//	version 1, slot 1, ID 8, generation 4, amount 6, time 6, end of its life 6
const (
	inFlightVersion = 1

	slotAt, idAt, generationAt, amountAt, timeAt, endAt = 1, 2, 10, 14, 20, 26
	inFlightBytes                                       = 32
)

// AppendInFlight appends a record whose life has the given end.
func AppendInFlight(buf []byte, record store.InFlight, end int64) []byte {
	var slot byte
	if record.Slot {
		slot = 1
	}
	buf = binary.LittleEndian.AppendUint64(append(buf, inFlightVersion, slot), record.ID)
	buf = binary.LittleEndian.AppendUint32(buf, record.Generation)
	for _, n := range [...]int64{record.Amount, record.Time, end} {
		buf = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint32(buf, uint32(n)), uint16(n>>32))
	}
	return buf
}

// Encode returns the stored bytes, and the time from which no record counts.
func (l *InFlightList) Encode() (data []byte, expires int64) {
	data = make([]byte, 0, len(l.records)*inFlightBytes)
	for _, r := range slices.SortedFunc(slices.Values(l.records), func(a, b expiring) int { return cmp.Compare(a.end, b.end) }) {
		data, expires = AppendInFlight(data, r.InFlight, r.end), r.end
	}
	return data, expires
}

// DecodeInFlight reads stored bytes.
func DecodeInFlight(data []byte) (InFlightList, error) {
	l := InFlightList{records: make([]expiring, 0, len(data)/inFlightBytes)}
	for r := range slices.Chunk(data, inFlightBytes) {
		if len(r) != inFlightBytes || r[0] != inFlightVersion {
			return InFlightList{}, ErrCorrupt
		}
		number := func(at int) int64 {
			return int64(binary.LittleEndian.Uint32(r[at:])) | int64(binary.LittleEndian.Uint16(r[at+4:]))<<32
		}
		l.add(expiring{store.InFlight{
			ID: binary.LittleEndian.Uint64(r[idAt:]), Amount: number(amountAt), Slot: r[slotAt] != 0,
			Generation: binary.LittleEndian.Uint32(r[generationAt:]), Time: number(timeAt),
		}, number(endAt)})
	}
	return l, nil
}
