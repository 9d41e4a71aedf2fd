package accesslog

import (
	"math"
	"strconv"
	"time"

	"github.com/go-faster/jx"
)

// maxDuration is longer than any request, and far from overflow.
const maxDuration = 366 * 24 * time.Hour

// readDuration reads every duration_format of Caddy. Only seconds have a
// fraction; a whole number is left to inferUnit.
func (p *parser) readDuration(entry *Entry, value jx.Raw) error {
	if value == nil {
		return nil
	}
	number, err := strconv.ParseFloat(string(value), 64)
	if err != nil {
		if duration, err := time.ParseDuration(text(value)); err == nil {
			return entry.setDuration(float64(duration), time.Nanosecond)
		}
		// Log shippers turn numbers into strings.
		if number, err = strconv.ParseFloat(text(value), 64); err != nil {
			return errDuration.with(text(value))
		}
	}
	switch {
	case p.DurationUnit != 0:
		return entry.setDuration(number, p.DurationUnit)
	case number > 0 && number == math.Trunc(number):
		entry.bareDuration = number
		return nil
	default:
		return entry.setDuration(number, time.Second)
	}
}

func (e *Entry) setDuration(number float64, unit time.Duration) error {
	nanos := math.Round(number * float64(unit))
	if math.IsNaN(nanos) || nanos < 0 || nanos > float64(maxDuration) {
		return errDuration
	}
	e.Duration, e.bareDuration = time.Duration(nanos), 0
	return nil
}

// Caddy handles no request in fewer nanoseconds than fastestRequest, and a
// clock that is coarse enough to measure 0 has no ticks below finestTick.
const (
	fastestRequest = 3_000
	finestTick     = 100_000
)

// inferUnit returns the unit of the whole-numbered durations among entries, or
// 0 if there are none. Milliseconds are told by their smallest values, which a
// stretch of slow requests lacks, so they stay once they are known.
func inferUnit(entries []Entry, known time.Duration) time.Duration {
	var whole, fractional, zero int
	smallest := math.Inf(1)
	for i := range entries {
		switch e := &entries[i]; {
		case e.bareDuration > 0:
			whole++
			smallest = min(smallest, e.bareDuration)
		case e.Duration > 0:
			fractional++
		default:
			zero++
		}
	}
	switch {
	case whole == 0:
		return 0
	case fractional >= whole:
		return time.Second
	case known == time.Millisecond, smallest < fastestRequest, zero > 0 && smallest < finestTick:
		return time.Millisecond
	}
	return time.Nanosecond
}
