package ledger

import (
	"bytes"
	"encoding/hex"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// version1 is stored state that every later release must read: generation 7,
// changed at 70 s, banned until 80 s, with one window of a minute.
var version1 = map[algorithms.Algorithm]string{
	algorithms.Log:     "0107f0a20480f104" + "e0d403" + "02" + "a09c0102" + "d0860303", // 2 at 20 s, 3 at 70 s
	algorithms.Counter: "0107f0a20480f104" + "e0d403" + "e0d403" + "0203",              // 2 before the bucket at 60 s, 3 in it
}

func opOf(algorithm algorithms.Algorithm, kind store.Kind, amount int64) *store.Op {
	return &store.Op{Kind: kind, Cost: 1, Amount: amount, Limits: &store.Limits{
		Algorithm: algorithm, MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: 5, Size: 60_000}},
	}}
}

func TestVersion1IsReadWhole(t *testing.T) {
	for algorithm, want := range map[algorithms.Algorithm]algorithms.Reading{
		algorithms.Log:     {Current: 5, RiseEntry: 20_000, FitEntry: 20_000},
		algorithms.Counter: {Current: 3, Previous: 2},
	} {
		stored, _ := hex.DecodeString(version1[algorithm])
		l, err := Decode(algorithm, stored)
		if err != nil {
			t.Fatal(err)
		}
		var r store.Result
		l.Apply(opOf(algorithm, store.Take, 0), 65_000, &r)
		if r.Generation != 7 || r.Now != 70_000 || r.BannedUntil != 80_000 || r.Readings[0].Reading != want || !bytes.Equal(l.Encode(nil), stored) {
			t.Errorf("%s: got %+v, and %x back", algorithm, r, l.Encode(nil))
		}
	}
}

// Whatever decodes must be safe to use, and must encode as something that decodes.
func FuzzDecode(f *testing.F) {
	for algorithm, text := range version1 {
		stored, _ := hex.DecodeString(text)
		f.Add(algorithm == algorithms.Counter, stored, uint32(3))
	}
	f.Fuzz(func(t *testing.T, counter bool, stored []byte, amount uint32) {
		algorithm := algorithms.Log
		if counter {
			algorithm = algorithms.Counter
		}
		l, err := Decode(algorithm, stored)
		if err != nil {
			return
		}
		var r store.Result
		for _, op := range []*store.Op{opOf(algorithm, store.Attempt, int64(amount)), opOf(algorithm, store.Settle, -1)} {
			op.Receipt = r.Receipt()
			l.Apply(op, 75_000, &r)
			if s := r.Status(op, 0); s.Used < 0 || s.Reset < 0 || s.Wait < 0 {
				t.Fatalf("got %+v", s)
			}
			if _, err := Decode(algorithm, l.Encode(nil)); err != nil {
				t.Fatalf("%x became %x: %v", stored, l.Encode(nil), err)
			}
		}
	})
}
