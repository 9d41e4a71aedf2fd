package memory

import (
	"fmt"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func (m *machine) setUsage(limits *store.Limits, at int64, readings ...algorithms.Reading) {
	m.SetUsage(numbered(0), limits, readings, at)
}

// usedAt checks key 0 at each of some times after savingTime, in order. A restart must keep it.
func (m *machine) usedAt(t *testing.T, limits *store.Limits, want string, times ...int64) {
	t.Helper()
	var got string
	for _, time := range times {
		m.now = savingTime + time
		got += used(m.restarted(t, limits.Algorithm).Store, 0, limits)
		if here := used(m.Store, 0, limits); got[len(got)-len(here):] != here {
			t.Errorf("at %d it has used %s, but after a restart %s", time, here, got)
		}
	}
	if got != want {
		t.Errorf("it has used %s; want %s", got, want)
	}
}

func TestSetUsageReplacesOnlyLongWindows(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		m, limits := machineAt(savingTime), limitsOf(algorithm, 100, 60_000, hour, day)
		limits.Slots, limits.HasSlots = 5, true
		slot := func(id uint64) store.Result {
			tracking := &store.Tracking{InFlight: store.InFlight{ID: id, Slot: true}, Claim: true, Life: hour}
			return run(m.Store, store.Op{Key: numbered(0), Limits: limits, Cost: 1, Tracking: tracking})
		}
		slot(1)
		banUntil(m.Store, 0, limits, m.now+1000)
		m.setUsage(limits, m.now, algorithms.Reading{Current: 7}, algorithms.Reading{Current: 40}, algorithms.Reading{})
		after := slot(2)
		if got := fmt.Sprint(used(m.Store, 0, limits), after.BannedUntil-m.now, after.Running); got != "[1 40 0]1000 1" {
			t.Errorf("%s: the usage, ban and slots are %s", algorithm, got)
		}
	}
}

func TestASetCounterAgesFromTheBucketOfItsReading(t *testing.T) {
	m, limits := machineAt(savingTime+hour/2), limitsOf(algorithms.Counter, 100, hour)
	m.setUsage(limits, savingTime+1, algorithms.Reading{Previous: 20, Current: 40})
	m.usedAt(t, limits, "[50][40]", hour/2, hour)
	m.setUsage(limits, savingTime+1, algorithms.Reading{Previous: 20, Current: 60})
	m.usedAt(t, limits, "[60][30][0]", hour, 3*hour/2, 2*hour)
}

func TestASetCalendarWindowEndsWithThePeriodOfItsReading(t *testing.T) {
	limits := limitsOf(algorithms.Log, 100, calendar.Day)
	for _, offset := range []int64{0, 3 * hour} {
		m := machineAt(savingTime + 12*hour)
		m.offset = offset
		m.setUsage(limits, m.now-hour, algorithms.Reading{Current: 90, RiseEntry: 1})
		m.usedAt(t, limits, "[90][0]", day-offset-1, day-offset)
		m.setUsage(limits, m.now-1, algorithms.Reading{Current: 90})
		m.usedAt(t, limits, "[0]", day-offset)
	}
}

func TestASetLogReturnsItsQuotaGradually(t *testing.T) {
	const minute = 60_000
	limits := limitsOf(algorithms.Log, 100, hour)
	for _, c := range []struct {
		current, riseEntry int64
		want               string
	}{
		{80, savingTime, "[80][70][60][10][0]"},
		{2, savingTime, "[2][1][1][1][0]"},
		{1, savingTime, "[1][0][0][0][0]"},
		{80, 0, "[80][80][80][80][0]"},
		{80, savingTime + 36*minute, "[80][80][80][80][80]"}, // as a lease is dated
	} {
		m := machineAt(savingTime + 40*minute)
		m.setUsage(limits, savingTime+35*minute, algorithms.Reading{Current: c.current, RiseEntry: c.riseEntry})
		m.usedAt(t, limits, c.want, hour-1, hour, 65*minute, 95*minute-1, 95*minute)
	}
}

func TestAKeyThatIsSetToNothingIsRemoved(t *testing.T) {
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		for at, reading := range map[int64]algorithms.Reading{savingTime: {}, savingTime - 2*hour: {Current: 5}} {
			m, limits := machineAt(savingTime), limitsOf(algorithm, 5, hour)
			if m.setUsage(limits, at, reading); m.Table.Stats() != (Stats{}) || m.Table.Changes(true) != 0 {
				t.Errorf("%s: %+v leaves %+v", algorithm, reading, m.Table.Stats())
			}
			m.setUsage(limits, m.now, algorithms.Reading{Current: 5})
			changes := m.Table.Changes(true)
			m.setUsage(limits, at, reading)
			if keys := m.Table.Stats().Keys; keys != 0 || changes == 0 || m.Table.Changes(true) == changes {
				t.Errorf("%s: %+v leaves %d keys, after %d and %d changes", algorithm, reading, keys, changes, m.Table.Changes(true))
			}
			if m.Table.Sweep(); m.Table.Stats() != (Stats{}) || m.Table.sparedBytes.Load() != 0 {
				t.Errorf("%s: an empty table has %+v", algorithm, m.Table.Stats())
			}
		}
	}
}

func TestSetUsageStaysUnderTheCeilingAndSparesALimitedKey(t *testing.T) {
	m, limits := machineAt(savingTime), limitsOf(algorithms.Log, 100, hour)
	m.MaxBytes = 64 << 10
	m.setUsage(limitsOf(algorithms.Log, 3, hour), m.now, algorithms.Reading{Current: 3})
	for key := range 5000 {
		m.SetUsage(numbered(1+key), limits, []algorithms.Reading{{Current: 50, RiseEntry: m.now - 1000}}, m.now)
	}
	if stats := m.Table.Stats(); stats.Bytes > m.MaxBytes || stats.Evictions == 0 || used(m.Store, 0, limits) != "[3]" {
		t.Errorf("the table has %+v, and the limited key has used %s", stats, used(m.Store, 0, limits))
	}
}
