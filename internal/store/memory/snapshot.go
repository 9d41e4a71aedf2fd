package memory

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

// A snapshot is stored, so its layout changes only together with snapshotVersion.
// Integers are little-endian, and the numbers are lengths in bytes.
//
//	header    "SRLCOUNT" 8, version 1, algorithm 1, Unix milliseconds of the saving 8
//	each key  digest 16, length of the rest 4, any history, any address, the ledger as ledger/encoding.go has it
//	history   number of bans 1, and when that is forgotten 8; bit 30 of the key's length tells of it
//	address   length 1, and text such as 192.0.2.1/32; bit 31 tells of it
//	end       CRC-32 (IEEE) of all before it 4
//
// All times are on the system's clock. A key can appear twice, and then the later one counts.
const (
	snapshotMagic   = "SRLCOUNT"
	snapshotVersion = 1

	versionAt, algorithmAt, savedAt, headerBytes = 8, 9, 10, 18
	keyBytes, lengthBytes, checksumBytes         = len(store.Key{}), 4, 4

	historyFlag, addressFlag = 1 << 30, 1 << 31
	historyBytes             = 9
)

const (
	// saveStep bytes are encoded under one hold of a lock, or sweepStep buckets if that is less.
	saveStep = 32 << 10

	// A key's time never runs back, so counts from the future would stay until then.
	// A snapshot may be this many milliseconds ahead of the clock.
	mostAhead = 60 * 60 * 1000
)

// Unusable is the error of bytes that could be read, but are no snapshot to load.
type Unusable string

func (u Unusable) Error() string { return string(u) }

const errDamaged = Unusable("it is cut short or damaged")

// Changes returns a number that moves on whenever a snapshot would differ from the last.
// With longOnly it is 0 until the table has held a long window or a ban.
func (t *Table) Changes(longOnly bool) (sum uint64) {
	if longOnly && !t.heldLong.Load() {
		return 0
	}
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		t.follow(s, t.clock())
		sum += s.ticks
		s.mu.Unlock()
	}
	return sum
}

// Save writes a snapshot of the keys' usage and bans. It holds no lock for long, or while it
// writes, so each key is as it was at some time during the saving. With longOnly it leaves out
// short windows, and the keys that have nothing else.
func (t *Table) Save(w io.Writer, algorithm algorithms.Algorithm, longOnly bool) error {
	checksum := crc32.NewIEEE()
	buf := append(make([]byte, 0, 4*saveStep), snapshotMagic...)
	buf = binary.LittleEndian.AppendUint64(append(buf, snapshotVersion, byte(algorithm)), uint64(t.systemTime()))
	for i := range t.shards {
		s, at := &t.shards[i], cursor{}
		for more := true; more; {
			more = t.walkStep(s, &at, func(r *record, now int64) (enough bool) {
				if !longOnly || t.isLong(r, now) {
					buf = t.appendRecord(buf, r, now, s.offset, longOnly)
				}
				return len(buf) >= 2*saveStep
			})
			if len(buf) >= saveStep {
				if _, err := io.MultiWriter(checksum, w).Write(buf); err != nil {
					return err
				}
				buf = buf[:0]
			}
		}
	}
	_, err := w.Write(binary.LittleEndian.AppendUint32(buf, crc32.Update(checksum.Sum32(), crc32.IEEETable, buf)))
	return err
}

func (t *Table) appendRecord(buf []byte, r *record, now, offset int64, longOnly bool) []byte {
	buf = binary.LittleEndian.AppendUint32(append(buf, r.key[:]...), 0)
	start, flag := len(buf), uint32(0)
	l, bans := &r.ledger, t.bans.Load(r.key)
	if offset != 0 {
		l, bans = l.Shifted(offset, now), bans.shifted(offset)
	}
	if bans.Bans > 0 {
		buf, flag = binary.LittleEndian.AppendUint64(append(buf, bans.Bans), uint64(bans.Ends)), historyFlag
	}
	if bans.Address.IsValid() {
		text := bans.Address.String()
		buf, flag = append(append(buf, byte(len(text))), text...), flag|addressFlag
	}
	if longOnly {
		buf = l.EncodeLong(buf)
	} else {
		buf = l.Encode(buf)
	}
	binary.LittleEndian.PutUint32(buf[start-lengthBytes:], uint32(len(buf)-start)|flag)
	return buf
}

// Load adds a snapshot's keys, as far as the ceiling allows. It adds none unless the checksum holds.
// The rates are the zone's own, and tell which keys are at their limit.
func (s *Store) Load(snapshot *io.SectionReader, algorithm algorithms.Algorithm, rates []algorithms.Window) error {
	if err := checkSnapshot(snapshot, algorithm, s.Table.systemTime()); err != nil {
		return err
	}
	limits := store.Limits{Algorithm: algorithm}.WithRates(rates)
	left := snapshot.Size() - headerBytes - checksumBytes
	keys := bufio.NewReaderSize(io.NewSectionReader(snapshot, headerBytes, left), 2*saveStep)
	var head [keyBytes + lengthBytes]byte
	var encoded []byte
	for left > 0 {
		if left < int64(len(head)) {
			return errDamaged
		}
		if _, err := io.ReadFull(keys, head[:]); err != nil {
			return err
		}
		flagged := binary.LittleEndian.Uint32(head[keyBytes:])
		length := int64(flagged &^ (historyFlag | addressFlag))
		left -= int64(len(head)) + length
		if left < 0 {
			return errDamaged
		}
		encoded = append(encoded[:0], make([]byte, length)...)
		if _, err := io.ReadFull(keys, encoded); err != nil {
			return err
		}
		if s.loadRecord(store.Key(head[:keyBytes]), encoded, flagged, limits) != nil {
			return errDamaged
		}
	}
	return nil
}

func (s *Store) loadRecord(key store.Key, encoded []byte, flags uint32, limits *store.Limits) error {
	var bans BanRecord
	if flags&historyFlag != 0 {
		if len(encoded) < historyBytes {
			return errDamaged
		}
		bans.Bans, bans.Ends, encoded = encoded[0], int64(binary.LittleEndian.Uint64(encoded[1:])), encoded[historyBytes:]
	}
	if flags&addressFlag != 0 {
		if len(encoded) == 0 || len(encoded) <= int(encoded[0]) {
			return errDamaged
		}
		end := 1 + int(encoded[0])
		if err := bans.Address.UnmarshalText(encoded[1:end]); err != nil {
			return err
		}
		encoded = encoded[end:]
	}
	l, err := ledger.Decode(limits.Algorithm, encoded)
	if err != nil {
		return err
	}
	s.Table.restore(record{key: key, ledger: *l}, bans, limits)
	s.MakeRoom()
	return nil
}

func checkSnapshot(snapshot *io.SectionReader, algorithm algorithms.Algorithm, now int64) error {
	var header [headerBytes]byte
	read, err := snapshot.ReadAt(header[:], 0)
	body := snapshot.Size() - checksumBytes
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case !bytes.HasPrefix([]byte(snapshotMagic), header[:min(read, versionAt)]):
		return Unusable("it is not a file of saved counts")
	case body < headerBytes:
		return errDamaged
	case header[versionAt] != snapshotVersion:
		return Unusable(fmt.Sprintf("it has format version %d, and this release reads %d", header[versionAt], snapshotVersion))
	}

	// Bytes that end in their own CRC-32 always have this checksum.
	const intact = 0x2144df1c
	checksum := crc32.NewIEEE()
	_, err = io.Copy(checksum, io.NewSectionReader(snapshot, 0, snapshot.Size()))
	switch {
	case err != nil:
		return err
	case checksum.Sum32() != intact:
		return errDamaged
	case header[algorithmAt] != byte(algorithm):
		return Unusable("it has the counts of another algorithm")
	case int64(binary.LittleEndian.Uint64(header[savedAt:])) > now+mostAhead:
		return Unusable("it was saved over an hour ahead of this machine's clock")
	}
	return nil
}

func (t *Table) restore(saved record, bans BanRecord, limits *store.Limits) {
	hash := t.hash(saved.key)
	s := &t.shards[hash%shardCount]
	s.mu.Lock()
	defer s.mu.Unlock()
	if link := s.find(hash, saved.key); link != nil {
		t.remove(s, link)
	}
	now := t.now(s)
	if s.offset != 0 {
		saved.ledger, bans = *saved.ledger.Shifted(-s.offset, now+s.offset), bans.shifted(-s.offset)
	}
	if max(saved.ledger.Expires(), bans.Ends) <= now {
		return
	}
	r := t.insert(s, hash, saved)
	s.ticks++
	t.setBanRecord(r.key, bans)
	if t.isLong(r, now) {
		t.heldLong.Store(true)
	}
	t.spare(r, r.limitedUntil(limits, now))
}
