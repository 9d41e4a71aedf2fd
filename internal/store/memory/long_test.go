package memory

import (
	"bytes"
	"fmt"
	"net/netip"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func limitsOf(algorithm algorithms.Algorithm, limit int64, sizes ...int64) *store.Limits {
	limits := &store.Limits{Algorithm: algorithm, MaxEntries: 10_000}
	for _, size := range sizes {
		limits.Windows = append(limits.Windows, algorithms.Window{Limit: limit, Size: size})
	}
	return limits
}

func charge(s *Store, key int, limits *store.Limits, amount int64) store.Result {
	return run(s, store.Op{Key: numbered(key), Limits: limits, Cost: max(1, amount), Amount: amount})
}

// used returns a key's usage of each window, as text.
func used(s *Store, key int, limits *store.Limits) string {
	result := charge(s, key, limits, 0)
	var usage []int64
	for i, w := range limits.Windows {
		usage = append(usage, limits.Algorithm.Used(w, result.Readings[i].Reading, result.Now))
	}
	return fmt.Sprint(usage)
}

var address = netip.MustParsePrefix("192.0.2.1/32")

// banUntil charges a key 1, and bans it with a history and an address.
func banUntil(s *Store, key int, limits *store.Limits, end int64) {
	receipt := new(charge(s, key, limits, 1)).Receipt()
	terms := &store.BanTerms{RepeatEnds: []int64{end}, Address: address}
	run(s, store.Op{Kind: store.Ban, Key: numbered(key), Limits: limits, Cost: 1, Amount: end, Receipt: receipt, BanTerms: terms})
}

func TestALongSnapshotHasOnlyLongWindowsAndBans(t *testing.T) {
	const mixed, short, banned, onceBanned, lapsed = 0, 1, 2, 3, 4
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		now := int64(savingTime - 2*hour)
		s, loaded := storeAt(&now), storeAt(&now)
		both, brief := limitsOf(algorithm, 9, hour-1, hour), limitsOf(algorithm, 9, hour-1)
		charge(s, lapsed, both, 1)
		banUntil(s, onceBanned, brief, now+1000)
		now = savingTime
		charge(s, mixed, both, 3)
		for _, key := range []int{short, onceBanned, lapsed} {
			charge(s, key, brief, 1)
		}
		banUntil(s, banned, brief, now+1000)

		var saved bytes.Buffer
		if err := s.Table.Save(&saved, algorithm, true); err != nil {
			t.Fatal(err)
		}
		if err := load(loaded, saved.Bytes(), algorithm); err != nil {
			t.Fatal(err)
		}
		for key, want := range []string{mixed: "[0 3]", short: "[0 0]", banned: "[0 0]", onceBanned: "[0 0]", lapsed: "[0 0]"} {
			if got := used(loaded, key, both); got != want {
				t.Errorf("%s: key %d has used %s; want %s", algorithm, key, got, want)
			}
			if got, want := loaded.Table.BanRecord(numbered(key)), s.Table.BanRecord(numbered(key)); got != want {
				t.Errorf("%s: key %d has %+v; want %+v", algorithm, key, got, want)
			}
		}
		if until := charge(loaded, banned, brief, 0).BannedUntil; until != now+1000 {
			t.Errorf("%s: the ban ends at %d", algorithm, until)
		}
		if keys := loaded.Table.Stats().Keys; keys != 3 || len(snapshotOf(t, loaded, algorithm)) != saved.Len() {
			t.Errorf("%s: %d keys were loaded from %x", algorithm, keys, saved.Bytes())
		}
	}
}

func TestATableHasNoLongChangesUntilItHoldsSomethingLong(t *testing.T) {
	now, short, long := int64(savingTime), limitsOf(algorithms.Log, 9, hour-1), limitsOf(algorithms.Log, 9, hour)
	for name, hold := range map[string]func(*Store){
		"a new key":   func(s *Store) { charge(s, 1, long, 1) },
		"a known key": func(s *Store) { charge(s, 0, long, 1) },
		"a ban":       func(s *Store) { banUntil(s, 0, short, now+1000) },
	} {
		s, loaded := storeAt(&now), storeAt(&now)
		charge(s, 0, short, 1)
		charge(s, 0, long, 0)
		if err := load(loaded, snapshotOf(t, s, algorithms.Log), algorithms.Log); err != nil {
			t.Fatal(err)
		}
		for _, table := range []*Table{s.Table, loaded.Table} {
			if table.Changes(true) != 0 || table.Changes(false) == 0 {
				t.Errorf("short windows make %d long changes, and %d in all", table.Changes(true), table.Changes(false))
			}
		}

		hold(s)
		loaded = storeAt(&now)
		if err := load(loaded, snapshotOf(t, s, algorithms.Log), algorithms.Log); err != nil {
			t.Fatal(err)
		}
		held := s.Table.Changes(true)
		if held == 0 || loaded.Table.Changes(true) == 0 {
			t.Errorf("%s makes %d changes, and %d when loaded", name, held, loaded.Table.Changes(true))
		}
		for key := range 2 {
			run(s, store.Op{Kind: store.Reset, Key: numbered(key), Limits: long})
		}
		if s.Table.Changes(true) <= held {
			t.Errorf("the end of %s is no change", name)
		}
	}
}
