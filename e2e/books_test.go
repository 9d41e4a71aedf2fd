package e2e

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

var (
	booksFor  = flag.Duration("books", 0, "how long TestTheBooksBalance disturbs each store; scripts/soak gives it a minute")
	booksSeed = flag.Uint64("seed", 0, "chooses the faults and requests of TestTheBooksBalance; 0 for any")
)

var bookZones = []string{"login", "tokens", "leased", "monthly"}

// Every window is long, so that nothing expires and all that passes in an outage is written back.
func booksSite(block, proxy string) string {
	return zoneAt("login", "5/1h", "count status 401", "ban 1h", block) +
		zoneAt("tokens", "1000000000/1d", "cost 100", "cost_header X-Cost", block) +
		zoneAt("leased", "1000000000/calendar-month", "lease", midMonth(), block) +
		zoneAt("monthly", "40/calendar-month", midMonth(), block) + proxy
}

// TestTheBooksBalance disturbs three nodes and their store, which itself loses nothing. Then each
// key's stored usage must be just what the clients and the backend saw. The seed repeats the
// faults and each client's choices, but not how they interleave.
func TestTheBooksBalance(t *testing.T) {
	if *booksFor == 0 {
		t.Skip("scripts/soak runs this, with -books")
	}
	seed := cmp.Or(*booksSeed, rand.Uint64())
	t.Logf("-seed %d", seed)
	t.Run("redis", func(t *testing.T) { balanceBooks(t, seed, startFaultyRedis(t)) })
	t.Run("postgres", func(t *testing.T) { balanceBooks(t, seed, startFaultyPostgres(t)) })
}

func balanceBooks(t *testing.T, seed uint64, s *faultyStore) {
	served := new(tally)
	proxy := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		o := decode[order](t, r.Header.Get("X-Order"))
		served.add(o)
		time.Sleep(o.Takes)
		w.Header().Set("X-Cost", strconv.FormatInt(o.Cost, 10))
		w.WriteHeader(o.Status)
	})
	site := func(options ...string) string { return booksSite(s.block(options...), proxy) }
	f := fleet{startCaddy(t, site()), startCaddy(t, site()), startCaddy(t, site())}

	c := startCustomers(f, seed)
	defer c.stop()
	d := &disturber{t: t, random: rand.New(rand.NewPCG(seed, 0)), store: s, fleet: f, site: site, customers: c, done: map[string]int{}, counters: map[string]float64{}}
	for began := time.Now(); time.Since(began) < *booksFor; {
		d.round()
	}
	c.stop()

	if byClients, byBackend := c.seen.snapshot(), served.snapshot(); !maps.Equal(byClients, byBackend) {
		t.Errorf("the backend and the clients disagree: %s", differences(byBackend, byClients))
	}
	f.awaitWriteBack(bookZones...)
	for _, n := range f {
		d.keepCounters(n)
	}
	t.Logf("faults: %v", d.done)
	t.Logf("answers (0 is a closed connection): %v", c.statuses)
	t.Logf("%v decisions without the store, %v from leases; %v changes written late, %v dropped",
		d.counters["fallback_decisions_total"], d.counters["leased_decisions_total"], d.counters["journal_written_total"], d.counters["journal_dropped_total"])

	auditBooks(t, f, c.seen.snapshot())
	if len(c.lockouts) > 0 {
		t.Errorf("honest clients were locked out so many times: %v", c.lockouts)
	}
	if d.counters["leased_decisions_total"] == 0 || d.counters["fallback_decisions_total"] == 0 || c.statuses["monthly 429"] == 0 {
		t.Error("the run put too little pressure on the zones")
	}
}

// auditBooks compares the store with what was seen.
func auditBooks(t *testing.T, f fleet, seen map[account]int64) {
	stored := map[account]int64{}
	banned := 0
	for a := range seen {
		usage := f[0].stored(a.Zone, a.Key)
		// A lease is given back within two of its lives.
		for end := time.Now().Add(5 * time.Second); a.Zone == "leased" && usage.Windows[0].Used > seen[a] && time.Now().Before(end); {
			time.Sleep(100 * time.Millisecond)
			usage = f[0].stored(a.Zone, a.Key)
		}
		if stored[a] = usage.Windows[0].Used; usage.Banned {
			banned++
		}
		if usage.Banned && a.isHonest() {
			t.Errorf("%s is banned", a.Key)
		}
	}
	t.Logf("%d keys, of which %d are banned", len(seen), banned)
	if !maps.Equal(stored, seen) {
		t.Errorf("the store and the clients disagree: %s", differences(stored, seen))
	}
	if banned == 0 {
		t.Error("no guesser is banned")
	}
}

// account is a key in a zone.
type account struct{ Zone, Key string }

func (a account) isHonest() bool { return strings.HasPrefix(a.Key, "honest") }

// order is a request, which tells the backend how to answer.
type order struct {
	account
	Status int
	Cost   int64 // what the zone is to charge if the request passes
	Takes  time.Duration
}

// tally adds up what each account should have been charged.
type tally struct {
	mu    sync.Mutex
	costs map[account]int64
}

func (t *tally) add(o order) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.costs == nil {
		t.costs = map[account]int64{}
	}
	t.costs[o.account] += o.Cost
}

func (t *tally) snapshot() map[account]int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.costs)
}

// differences lists the accounts in which got is not want.
func differences(got, want map[account]int64) string {
	var lines []string
	all := maps.Clone(got)
	maps.Copy(all, want)
	for a := range all {
		if got[a] != want[a] {
			lines = append(lines, fmt.Sprintf("%s %s: %d, not %d (%+d)", a.Zone, a.Key, got[a], want[a], got[a]-want[a]))
		}
	}
	slices.Sort(lines)
	return fmt.Sprintf("%d of %d keys differ\n%s", len(lines), len(all), strings.Join(lines, "\n"))
}
