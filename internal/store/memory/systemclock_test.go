package memory

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

const day = 24 * hour

// machine is a store whose system clock the test can set. savingTime is a midnight in UTC.
type machine struct {
	*Store
	now, offset int64
}

func machineAt(now int64) *machine {
	m := &machine{now: now}
	m.Store = storeAt(&m.now)
	m.Table.Offset = func(int64) int64 { return m.offset }
	return m
}

// restarted returns a new process that has loaded m's snapshot.
func (m *machine) restarted(t *testing.T, algorithm algorithms.Algorithm) *machine {
	t.Helper()
	next := machineAt(m.now + m.offset)
	if err := load(next.Store, snapshotOf(t, m.Store, algorithm), algorithm); err != nil {
		t.Fatal(err)
	}
	return next
}

// take charges key 0 by the fast path if there is one and usual is set.
func (m *machine) take(limits *store.Limits, usual bool) algorithms.Status {
	if usual {
		if status, taken := m.TakeFast(numbered(0), limits, 1, 1); taken {
			return status
		}
	}
	return new(charge(m.Store, 0, limits, 1)).Status(&store.Op{Limits: limits, Cost: 1}, 0)
}

func TestACalendarWindowFollowsTheSystemsClock(t *testing.T) {
	limits := limitsOf(algorithms.Log, 2, calendar.Day)
	for _, c := range []struct {
		name       string
		step, wait int64
	}{
		{"forward", 5 * hour, 7 * hour},
		{"back", -5 * hour, 17 * hour},
		{"back over midnight", -12*hour - 1000, day + 1000},
		{"far back", -400 * day, calendar.Day},
	} {
		for _, usual := range []bool{false, true} {
			m := machineAt(savingTime + 12*hour)
			charge(m.Store, 0, limits, 2)
			m.offset = c.step
			if got, want := m.take(limits, usual), (algorithms.Status{Used: 2, Reset: c.wait, Wait: c.wait}); got != want {
				t.Errorf("%s: got %+v; want %+v", c.name, got, want)
			}
			m.now += c.wait - 1
			if got := m.take(limits, usual); got.Wait != 1 {
				t.Errorf("%s: just before the end, got %+v", c.name, got)
			}
			m.now++
			if got, want := m.take(limits, usual), (algorithms.Status{Used: 1, Remaining: 1, Reset: day - (m.now+m.offset)%day}); got != want {
				t.Errorf("%s: at the end, got %+v; want %+v", c.name, got, want)
			}
		}
	}
}

func TestWakingOnAnotherDayRenewsOnlyTheCalendarWindow(t *testing.T) {
	m, limits := machineAt(savingTime+12*hour), limitsOf(algorithms.Log, 9, calendar.Day, calendar.Month, hour)
	banUntil(m.Store, 0, limits, m.now+1000)
	m.offset = day
	if got, until := used(m.Store, 0, limits), charge(m.Store, 0, limits, 0).BannedUntil; got != "[0 1 1]" || until != m.now+1000 {
		t.Errorf("it has used %s, and is banned for %d", got, until-m.now)
	}
}

func TestAClockSetBackKeepsUsageThatWouldHaveExpired(t *testing.T) {
	limits := limitsOf(algorithms.Log, 9, calendar.Day)
	for name, first := range map[string]func(*machine) *machine{
		"a take":   func(m *machine) *machine { return m },
		"a sweep":  func(m *machine) *machine { m.Table.Sweep(); return m },
		"a saving": func(m *machine) *machine { return m.restarted(t, algorithms.Log) },
		"an eviction": func(m *machine) *machine {
			m.MaxBytes = 4 << 10
			for key := range 500 {
				charge(m.Store, 1+key, limitsOf(algorithms.Log, 9, 1000), 1)
			}
			return m
		},
	} {
		m := machineAt(savingTime + 23*hour)
		charge(m.Store, 0, limits, 2)
		m.offset, m.now = -5*hour, m.now+2*hour
		if got := used(first(m).Store, 0, limits); got != "[2]" {
			t.Errorf("after %s it has used %s", name, got)
		}
	}
}

func TestAClockSetBackRevivesNoUsage(t *testing.T) {
	m, limits := machineAt(savingTime), limitsOf(algorithms.Log, 9, calendar.Day, calendar.Month)
	charge(m.Store, 0, limits, 2)
	m.now += 3 * day
	m.Table.Sweep()
	m.offset = -10 * day
	if got := used(m.Store, 0, limits); got != "[0 2]" {
		t.Errorf("it has used %s", got)
	}
}

func TestARefundFindsItsChargeAcrossAStep(t *testing.T) {
	limits := limitsOf(algorithms.Log, 9, calendar.Day, hour)
	for _, offsets := range [][2]int64{{0, hour}, {0, -hour}, {hour, 0}, {hour, hour}, {-hour, 2 * hour}, {0, -400 * day}, {400 * day, 0}} {
		m := machineAt(savingTime + 12*hour)
		m.offset = offsets[0]
		receipt := new(charge(m.Store, 0, limits, 5)).Receipt()
		m.offset = offsets[1]
		refund, presented := store.Op{Kind: store.Settle, Key: numbered(0), Limits: limits, Cost: 1, Amount: -2, Receipt: receipt}, *receipt
		run(m.Store, refund)
		if got := used(m.Store, 0, limits); got != "[3 3]" || *receipt != presented {
			t.Errorf("from offset %d to %d: it has used %s, and the receipt is %v", offsets[0], offsets[1], got, *receipt)
		}
	}
}

func TestARefundStaysInItsPeriodAcrossAStep(t *testing.T) {
	m, limits := machineAt(savingTime+12*hour), limitsOf(algorithms.Log, 9, calendar.Day, hour)
	receipt := new(charge(m.Store, 0, limits, 5)).Receipt()
	m.offset = day
	charge(m.Store, 0, limits, 3)
	run(m.Store, store.Op{Kind: store.Settle, Key: numbered(0), Limits: limits, Cost: 1, Amount: -2, Receipt: receipt})
	if got := used(m.Store, 0, limits); got != "[3 6]" {
		t.Errorf("it has used %s", got)
	}
}

func TestADecisionAfterAStepAllocatesNothing(t *testing.T) {
	m := machineAt(savingTime)
	m.offset = hour
	op, result := store.Op{Limits: limitsOf(algorithms.Log, 1000, calendar.Day), Cost: 1, Amount: 1}, new(store.Result)
	if allocations := testing.AllocsPerRun(10, func() {
		_ = m.Do(&op, result)
		m.TakeFast(op.Key, op.Limits, 1, 1)
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestARestartAfterAStepLosesNothing(t *testing.T) {
	limits := limitsOf(algorithms.Log, 3, hour, calendar.Month)
	describe := func(m *machine) string {
		result, op := charge(m.Store, 0, limits, 0), &store.Op{Limits: limits, Cost: 1}
		return fmt.Sprint(result.Status(op, 0), result.Status(op, 1), result.BannedUntil-m.now, m.Table.BanRecord(numbered(0)).Ends-m.now)
	}
	for _, step := range []int64{2000, 9 * day, -9 * day} {
		m := machineAt(savingTime)
		charge(m.Store, 0, limits, 2)
		m.now += 5000
		banUntil(m.Store, 0, limits, m.now+60_000)
		changes := m.Table.Changes(true)
		m.offset = step
		if m.Table.Changes(true) == changes {
			t.Errorf("a step of %d is no change", step)
		}
		if got, want := describe(m.restarted(t, algorithms.Log)), describe(m); got != want {
			t.Errorf("after a step of %d: got %s; want %s", step, got, want)
		}

		// A reload can load a file into a process whose clock was set long ago.
		old := machineAt(m.now + m.offset - 30*day)
		old.offset = 30 * day
		if err := load(old.Store, snapshotOf(t, m.Store, algorithms.Log), algorithms.Log); err != nil || describe(old) != describe(m) {
			t.Errorf("after a step of %d: got %s and %v; want %s", step, describe(old), err, describe(m))
		}
	}
}

func TestACounterKeepsItsUsageOverAStepAndARestart(t *testing.T) {
	random, limits := rand.New(rand.NewPCG(1, 2)), limitsOf(algorithms.Counter, 10_000, hour)
	for range 500 {
		m := machineAt(savingTime)
		for range 3 {
			charge(m.Store, 0, limits, random.Int64N(1000))
			m.now += random.Int64N(hour)
		}
		m.offset = random.Int64N(2*day) - day
		next := m.restarted(t, algorithms.Counter)
		if got, want := used(next.Store, 0, limits), used(m.Store, 0, limits); got != want {
			t.Fatalf("after a step of %d it has used %s; want %s", m.offset, got, want)
		}
		next.now = algorithms.BucketStart(hour, next.now) + 2*hour
		if next.Table.Sweep(); next.Table.Stats().Keys != 0 {
			t.Fatalf("after a step of %d it outlasts its buckets", m.offset)
		}
	}
}

func TestASnapshotLoadsAfterAnySteps(t *testing.T) {
	random, limits := rand.New(rand.NewPCG(3, 4)), limitsOf(algorithms.Log, 1000, calendar.Day, calendar.Month, hour)
	m := machineAt(savingTime)
	for range 1000 {
		charge(m.Store, 0, limits, random.Int64N(2))
		m.now += random.Int64N(6 * hour)
		m.offset += random.Int64N(2*day) - day - day/10
		if random.IntN(50) == 0 {
			m.offset = 1000 - m.now // the clock has lost its battery
			m.restarted(t, algorithms.Log)
			m.offset = 0
		}
		if got, want := used(m.restarted(t, algorithms.Log).Store, 0, limits), used(m.Store, 0, limits); got != want {
			t.Fatalf("it has used %s; want %s", got, want)
		}
	}
	m.now += 2 * calendar.Month
	if m.Table.Sweep(); m.Table.Stats() != (Stats{}) {
		t.Errorf("an idle table has %+v", m.Table.Stats())
	}
}
