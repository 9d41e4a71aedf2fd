package calendar

import (
	"testing"
	"time"
)

func TestPeriods(t *testing.T) {
	parse := func(text string) int64 {
		at, err := time.Parse(time.RFC3339, text)
		if err != nil {
			t.Fatal(err)
		}
		return at.UnixMilli()
	}
	for _, c := range []struct {
		name, zone string
		size       int64
		start, end string
	}{
		{"a plain day", "UTC", Day, "2025-04-18T00:00:00Z", "2025-04-19T00:00:00Z"},
		{"a day of 25 hours", "America/New_York", Day, "2025-11-02T00:00:00-04:00", "2025-11-03T00:00:00-05:00"},
		{"a day of 23 hours", "Europe/Berlin", Day, "2025-03-30T00:00:00+01:00", "2025-03-31T00:00:00+02:00"},
		{"a day of 26 hours", "Antarctica/Troll", Day, "2025-10-26T00:00:00+02:00", "2025-10-27T00:00:00Z"},
		{"a midnight that is skipped", "America/Santiago", Day, "2024-09-08T01:00:00-03:00", "2024-09-09T00:00:00-03:00"},
		{"a midnight that comes twice", "America/Havana", Day, "2024-11-03T00:00:00-04:00", "2024-11-04T00:00:00-05:00"},
		{"a date that is skipped", "Pacific/Apia", Day, "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00"},
		{"an odd offset", "Asia/Kathmandu", Day, "2025-04-18T00:00:00+05:45", "2025-04-19T00:00:00+05:45"},
		{"a leap February", "UTC", Month, "2028-02-01T00:00:00Z", "2028-03-01T00:00:00Z"},
		{"the longest month", "Europe/Berlin", Month, "2025-10-01T00:00:00+02:00", "2025-11-01T00:00:00+01:00"},
		{"a year's end", "Pacific/Kiritimati", Month, "2025-12-01T00:00:00+14:00", "2026-01-01T00:00:00+14:00"},
	} {
		calendar, err := Of(c.zone)
		if err != nil {
			t.Fatal(err)
		}
		start, end := parse(c.start), parse(c.end)
		for _, now := range []int64{start, (start + end) / 2, end - 1} {
			if gotStart, gotEnd := calendar.Start(c.size, now), calendar.End(c.size, now); gotStart != start || gotEnd != end {
				t.Errorf("%s, at %s: from %s to %s", c.name, time.UnixMilli(now).UTC(), time.UnixMilli(gotStart).UTC(), time.UnixMilli(gotEnd).UTC())
			}
		}
		if calendar.End(c.size, start-1) != start || calendar.Start(c.size, end) != end {
			t.Errorf("%s: the periods around it do not meet it", c.name)
		}
	}
}

func TestAPeriodHoldsItsMomentsWhereClocksGoBackAcrossMidnight(t *testing.T) {
	calendar, _ := Of("America/St_Johns") // from 00:01 to 23:01
	from := time.Date(2010, 11, 7, 1, 0, 0, 0, time.UTC).UnixMilli()
	for now := from; now < from+4*hour; now += 30_000 {
		if b := calendar.findBounds(Day, now); now < b[1] || now >= b[2] {
			t.Fatalf("%d is not in %v", now, b)
		}
	}
}

func TestTheReservedSizesArePinned(t *testing.T) {
	if Day != 90_000_001 || Month != 2_682_000_001 {
		t.Error("stored keys have other sizes")
	}
}

func TestAShiftedCalendarHasItsPeriodsOnAClockThatIsBehind(t *testing.T) {
	berlin, _ := Of("Europe/Berlin")
	now := time.Date(2025, 3, 29, 20, 0, 0, 0, time.UTC).UnixMilli()
	for _, c := range []*Calendar{nil, berlin} {
		if c.Shifted(0) != c {
			t.Errorf("%s: no offset gives another calendar", c)
		}
		for _, offset := range []int64{1500, 5 * hour, -30 * hour, 1000 * hour} {
			for _, size := range []int64{Day, Month} {
				want := *c.Around(size, now+offset)
				for i := range want {
					want[i] -= offset
				}
				if shifted := c.Shifted(offset); *shifted.Around(size, now) != want || shifted.String() != c.String() {
					t.Errorf("%s by %d: got %v in %s; want %v", c, offset, *shifted.Around(size, now), shifted, want)
				}
			}
		}
		if allocations := testing.AllocsPerRun(10, func() { c.Shifted(hour).End(Day, now) }); allocations != 0 {
			t.Errorf("%s: the same shift again takes %v allocations", c, allocations)
		}
	}
}
