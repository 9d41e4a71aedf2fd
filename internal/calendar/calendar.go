// Package calendar finds the days and months of a time zone. Times are Unix milliseconds.
//
// A calendar window is a log of a reserved size. All of a period's charges are dated at the
// period's end less that size, so they are one entry, which expires just as the period ends.
package calendar

import (
	"fmt"
	"sort"
	"sync/atomic"
	"time"
	_ "time/tzdata" // a container may have no zone files
)

const hour = 60 * 60 * 1000

// The sizes of the calendar windows. Stored keys and derived zone names have these numbers.
const (
	Day   = 25*hour + 1
	Month = (31*24+1)*hour + 1
)

// IsSize reports whether a window's size is Day or Month.
func IsSize(size int64) bool { return size == Day || size == Month }

// Calendar has the periods of one time zone. A nil Calendar is UTC's. It is safe for concurrent use.
type Calendar struct {
	location   *time.Location
	offset     int64                    // how many milliseconds the caller's clock is behind the system's
	day, month atomic.Pointer[Bounds]   // cache the last results of Around
	shifted    atomic.Pointer[Calendar] // caches the last result of Shifted
}

var utc = &Calendar{location: time.UTC}

// Of returns the calendar of the time zone with the given IANA name.
func Of(name string) (*Calendar, error) {
	location, err := time.LoadLocation(name)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%q is not a time zone; write its IANA name with its capitals, as in Europe/Berlin or UTC", name)
	case location == time.Local:
		return nil, fmt.Errorf("%q could differ from node to node; write an IANA name, as in Europe/Berlin or UTC", name)
	}
	return &Calendar{location: location}, nil
}

// String returns the name of the time zone.
func (c *Calendar) String() string {
	if c == nil {
		c = utc
	}
	return c.location.String()
}

// Shifted returns the same periods as they lie on a clock that is offset milliseconds behind the system's.
func (c *Calendar) Shifted(offset int64) *Calendar {
	if offset == 0 {
		return c
	}
	if c == nil {
		c = utc
	}
	shifted := c.shifted.Load()
	if shifted == nil || shifted.offset != c.offset+offset {
		shifted = &Calendar{location: c.location, offset: c.offset + offset}
		c.shifted.Store(shifted)
	}
	return shifted
}

// Bounds are the starts of four periods in a row.
type Bounds [4]int64

// Around returns the bounds whose second period contains now.
func (c *Calendar) Around(size, now int64) *Bounds {
	if c == nil {
		c = utc
	}
	last := &c.day
	if size == Month {
		last = &c.month
	}
	b := last.Load()
	if b == nil || now < b[1] || now >= b[2] {
		b = c.findBounds(size, now)
		last.Store(b)
	}
	return b
}

// Start returns the start of the period that contains now.
func (c *Calendar) Start(size, now int64) int64 { return c.Around(size, now)[1] }

// End returns the start of the next period.
func (c *Calendar) End(size, now int64) int64 { return c.Around(size, now)[2] }

func (c *Calendar) findBounds(size, now int64) *Bounds {
	year, month, day := time.UnixMilli(now + c.offset).In(c.location).Date()
	startOf := func(periodsLater int) int64 {
		if size == Month {
			return c.firstMoment(year, month+time.Month(periodsLater), 1) - c.offset
		}
		return c.firstMoment(year, month, day+periodsLater) - c.offset
	}
	// Where clocks are set back across midnight, a date shows for a while in the period beside its own.
	this := 0
	switch {
	case now < startOf(0):
		this = -1
	case now >= startOf(1):
		this = 1
	}
	return &Bounds{startOf(this - 1), startOf(this), startOf(this + 1), startOf(this + 2)}
}

// firstMoment returns when a date begins. It searches, since a change of the clocks can
// skip midnight or repeat it, and time.Date does not define its result for either case.
func (c *Calendar) firstMoment(year int, month time.Month, day int) int64 {
	const mostOffset = 16 * 60 * 60 // seconds
	midnight := time.Date(year, month, day, 0, 0, 0, 0, time.UTC).Unix()
	earliest := midnight - mostOffset
	later := sort.Search(2*mostOffset, func(i int) bool {
		_, offset := time.Unix(earliest+int64(i), 0).In(c.location).Zone()
		return earliest+int64(i+offset) >= midnight
	})
	return 1000 * (earliest + int64(later))
}
