package memory

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const savingTime = 1_744_934_400_000

func storeAt(now *int64) *Store {
	return &Store{Table: NewTable(func() int64 { return *now }), MaxBytes: 1 << 30}
}

func snapshotOf(t testing.TB, s *Store, algorithm algorithms.Algorithm) []byte {
	var saved bytes.Buffer
	if err := s.Table.Save(&saved, algorithm, false); err != nil {
		t.Fatal(err)
	}
	return saved.Bytes()
}

func load(s *Store, saved []byte, algorithm algorithms.Algorithm, rates ...algorithms.Window) error {
	return s.Load(io.NewSectionReader(bytes.NewReader(saved), 0, int64(len(saved))), algorithm, rates)
}

func run(s *Store, op store.Op) (result store.Result) {
	_ = s.Do(&op, &result)
	return result
}

func numbered(n int) (key store.Key) {
	binary.LittleEndian.PutUint32(key[:], uint32(n))
	return key
}

func twoWindows(algorithm algorithms.Algorithm) *store.Limits {
	return &store.Limits{Algorithm: algorithm, MaxEntries: 50, Windows: []algorithms.Window{{Limit: 5, Size: 1000}, {Limit: 100, Size: 60_000}}}
}

// pinned has one key, with charges of 2 and 1 in both of twoWindows, and a ban.
var pinned = map[algorithms.Algorithm]string{
	algorithms.Log: "53524c434f554e54 01 00 0af0314696010000 ab000000000000000000000000000000 27000000 " +
		"010785e0c7b1e432909fcdb1e432e8070280e0c7b1e432020501e0d4030280e0c7b1e432020501 fef08058",
	algorithms.Counter: "53524c434f554e54 01 01 0af0314696010000 ab000000000000000000000000000000 23000000 " +
		"010785e0c7b1e432909fcdb1e432e80780e0c7b1e4320003e0d40380e0c7b1e4320003 1c51f744",
}

// Every later release must read these bytes.
func TestTheFormatOfSnapshotsNeverChanges(t *testing.T) {
	for algorithm, text := range pinned {
		saved := fromHex(text)
		now := int64(savingTime + 10)
		s := storeAt(&now)
		if err := load(s, saved, algorithm); err != nil {
			t.Fatal(err)
		}
		found := run(s, store.Op{Key: store.Key{0xab}, Limits: twoWindows(algorithm), Cost: 1})
		if got := fmt.Sprint(found.Readings[0].Current, found.Readings[1].Current, found.BannedUntil-savingTime); got != "3 3 90000" {
			t.Errorf("%s: the usage and the ban are %s", algorithm, got)
		}
		if again := snapshotOf(t, s, algorithm); !bytes.Equal(again, saved) {
			t.Errorf("%s: it is saved as %x", algorithm, again)
		}
	}
}

func TestALoadedTableAnswersAsTheSavedOneDoes(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		random, now, limits := rand.New(rand.NewPCG(1, 2)), int64(savingTime), twoWindows(algorithm)
		saved := storeAt(&now)
		for range 40_000 {
			now += random.Int64N(8)
			op := store.Op{Kind: store.Kind(random.IntN(2)), Key: numbered(random.IntN(1 + random.IntN(5000))), Limits: limits, Cost: 1 + random.Int64N(3)}
			op.Amount = op.Cost
			result := run(saved, op)
			op.Receipt = result.Receipt()
			switch random.IntN(20) {
			case 0:
				op.Kind, op.Amount = store.Ban, now+random.Int64N(200_000)
				run(saved, op)
			case 1:
				op.Kind, op.Amount = store.Settle, -1
				run(saved, op)
			}
		}
		snapshot := snapshotOf(t, saved, algorithm)
		now += 500
		loaded := storeAt(&now)
		if err := load(loaded, snapshot, algorithm); err != nil {
			t.Fatal(err)
		}
		saved.Table.Sweep()
		if got, want := loaded.Table.Stats().Keys, saved.Table.Stats().Keys; got != want || want < 1000 {
			t.Errorf("%s: %d of %d keys were loaded", algorithm, got, want)
		}
		for n := range 5000 {
			peek := store.Op{Key: numbered(n), Limits: limits, Cost: 3}
			if got, want := fmt.Sprint(run(loaded, peek)), fmt.Sprint(run(saved, peek)); got != want {
				t.Fatalf("%s: key %d gives %s; want %s", algorithm, n, got, want)
			}
		}
	}
}

// writerFunc runs whenever a part of a snapshot is written.
type writerFunc func(part []byte)

func (w writerFunc) Write(part []byte) (int, error) {
	w(part)
	return len(part), nil
}

func TestNoKeyIsMissedWhileTheTableGrowsOrShrinks(t *testing.T) {
	const lasting, passing = 60_000, 300_000
	now, limits := int64(savingTime), twoWindows(algorithms.Log)
	s := storeAt(&now)
	each := func(kind store.Kind, from, to int) {
		for n := from; n < to; n++ {
			run(s, store.Op{Kind: kind, Key: numbered(n), Limits: limits, Cost: 1, Amount: 1})
		}
	}
	each(store.Take, 0, lasting)
	var saved []byte
	parts := 0
	_ = s.Table.Save(writerFunc(func(part []byte) {
		saved, parts = append(saved, part...), parts+1
		switch parts {
		case 1:
			each(store.Take, lasting, lasting+passing)
		case 10:
			each(store.Reset, lasting, lasting+passing)
			s.Table.Sweep()
		}
	}), algorithms.Log, false)

	loaded := storeAt(&now)
	if err := load(loaded, saved, algorithms.Log); err != nil || s.Table.shards[0].shrinks == 0 {
		t.Fatal(err, s.Table.shards[0].shrinks)
	}
	for n := range lasting {
		if used := run(loaded, store.Op{Key: numbered(n), Limits: limits, Cost: 1}).Readings[0].Current; used != 1 {
			t.Fatalf("key %d has used %d", n, used)
		}
	}
}

func TestLoadingStaysUnderTheCeilingAndSparesBans(t *testing.T) {
	now, limits := int64(savingTime), twoWindows(algorithms.Log)
	saved, small := storeAt(&now), storeAt(&now)
	for n := range 10_000 {
		result := run(saved, store.Op{Key: numbered(n), Limits: limits, Cost: 1, Amount: 1})
		if n < 50 {
			run(saved, store.Op{Kind: store.Ban, Key: numbered(n), Limits: limits, Cost: 1, Amount: now + 1000, Receipt: result.Receipt()})
		}
	}
	small.MaxBytes = 128 << 10
	if err := load(small, snapshotOf(t, saved, algorithms.Log), algorithms.Log); err != nil || small.Table.Stats().Bytes > small.MaxBytes {
		t.Fatal(err, small.Table.Stats())
	}
	for n := range 50 {
		if run(small, store.Op{Key: numbered(n), Limits: limits, Cost: 1}).OK {
			t.Errorf("key %d is not banned", n)
		}
	}
}

func withChecksum(body []byte) []byte {
	return binary.LittleEndian.AppendUint32(bytes.Clone(body), crc32.ChecksumIEEE(body))
}

func pinnedBody(algorithm algorithms.Algorithm) []byte {
	saved := fromHex(pinned[algorithm])
	return saved[:len(saved)-checksumBytes]
}

func TestWhatIsNoSnapshotLoadsNothingAndSaysWhy(t *testing.T) {
	body := pinnedBody(algorithms.Log)
	good := withChecksum(body)
	check := func(saved []byte, now int64, want string) {
		t.Helper()
		s := storeAt(&now)
		if err := load(s, saved, algorithms.Log); err == nil || !strings.Contains(err.Error(), want) || s.Table.Stats().Keys > 0 {
			t.Errorf("%x: got %v and %d keys; want %q", saved, err, s.Table.Stats().Keys, want)
		}
	}
	for i := range good {
		check(good[:i], savingTime, "cut short")
		flipped := bytes.Clone(good)
		flipped[i] ^= 4
		check(flipped, savingTime, "it ")
	}
	check([]byte("hello\n"), savingTime, "not a file of saved counts")
	check(withChecksum(append([]byte(snapshotMagic+"\x02"), body[algorithmAt:]...)), savingTime, "format version 2")
	check(withChecksum(pinnedBody(algorithms.Counter)), savingTime, "another algorithm")
	check(good, savingTime-2*mostAhead, "ahead of this machine's clock")
}

// The checksum is made to fit, or hardly any input would get past it.
func FuzzLoad(f *testing.F) {
	f.Add(pinnedBody(algorithms.Log), false)
	f.Add(pinnedBody(algorithms.Counter), true)
	f.Add(fromHex(pinnedAddress), true)
	f.Add(fromHex(pinnedHistory), true)
	f.Fuzz(func(t *testing.T, body []byte, counter bool) {
		algorithm, now := map[bool]algorithms.Algorithm{true: algorithms.Counter}[counter], int64(savingTime+10)
		s := storeAt(&now)
		for _, saved := range [][]byte{body, withChecksum(body)} {
			err := load(s, saved, algorithm)
			if _, unusable := errors.AsType[Unusable](err); err != nil && !unusable {
				t.Fatal(err)
			}
		}
		// Whatever was loaded must work, and must load again.
		op := store.Op{Kind: store.Attempt, Key: store.Key{0xab}, Limits: twoWindows(algorithm), Cost: 1, Amount: 1}
		result := run(s, op)
		for i := range op.Limits.Windows {
			if status := result.Status(&op, i); status.Used < 0 || status.Remaining < 0 || status.Wait < 0 {
				t.Fatalf("%+v", status)
			}
		}
		if err := load(storeAt(&now), snapshotOf(t, s, algorithm), algorithm); err != nil {
			t.Fatal(err)
		}
	})
}

// pinnedAddress is the pinned counter, with the address of its key.
const pinnedAddress = "53524c434f554e54 01 01 0af0314696010000 ab000000000000000000000000000000 30000080 0c 3139322e302e322e312f3332 " +
	"010785e0c7b1e432909fcdb1e432e80780e0c7b1e4320003e0d40380e0c7b1e4320003"

func fromHex(text string) []byte {
	data, _ := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	return data
}

func TestAnAddressIsSavedWithItsKeyAndGoesWithIt(t *testing.T) {
	now, saved := int64(savingTime+10), withChecksum(fromHex(pinnedAddress))
	s := storeAt(&now)
	if err := load(s, saved, algorithms.Counter); err != nil || s.Table.BanRecord(store.Key{0xab}).Address.String() != "192.0.2.1/32" {
		t.Fatal(err, s.Table.BanRecord(store.Key{0xab}).Address)
	}
	if again := snapshotOf(t, s, algorithms.Counter); !bytes.Equal(again, saved) {
		t.Errorf("it is saved as %x", again)
	}
	// The table does not have this key, so it keeps nothing of the ban.
	run(s, store.Op{Kind: store.Ban, Key: store.Key{1}, Limits: twoWindows(algorithms.Counter), Amount: now + 1, Receipt: new(store.Receipt), BanTerms: &store.BanTerms{RepeatEnds: []int64{now + 2}}})
	now += hour
	s.Table.Sweep()
	if stats := s.Table.Stats(); stats.Bytes != 0 || s.Table.BanRecord(store.Key{0xab}).Address.IsValid() {
		t.Errorf("an empty table has %+v", stats)
	}
}

// pinnedHistory is a key with nothing but two bans, which count for another second.
const pinnedHistory = "53524c434f554e54 01 01 0af0314696010000 ab000000000000000000000000000000 09000040 02 f2f3314696010000"

func TestAHistoryOfBansKeepsItsKeyUntilItEnds(t *testing.T) {
	now, saved := int64(savingTime+10), withChecksum(fromHex(pinnedHistory))
	s := storeAt(&now)
	if err := load(s, saved, algorithms.Counter); err != nil || s.Table.BanRecord(store.Key{0xab}).History != (store.History{Bans: 2, Ends: now + 1000}) {
		t.Fatal(err, s.Table.BanRecord(store.Key{0xab}))
	}
	op := store.Op{Key: store.Key{0xab}, Limits: twoWindows(algorithms.Counter), Cost: 1, Amount: 1}
	charged := run(s, op)
	op.Kind, op.Amount, op.Receipt = store.Settle, -1, charged.Receipt()
	run(s, op)
	s.Table.Sweep()
	if again := snapshotOf(t, s, algorithms.Counter); !bytes.Equal(again, saved) {
		t.Errorf("it is saved as %x", again)
	}
	now += 1000
	s.Table.Sweep()
	if stats := s.Table.Stats(); stats.Bytes != 0 {
		t.Errorf("an empty table has %+v", stats)
	}
}
