package accesslog

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/valyala/fastjson"
)

const commonLayout = "02/Jan/2006:15:04:05 -0700"

// Times outside these years are mistakes, and would make the unit of a number ambiguous.
const firstYear, lastYear = 1980, 2200

// timeParser reads every time_format of Caddy. A time without a zone is UTC.
type timeParser struct {
	layouts []string
	last    int // the layout that fitted last
}

func newTimeParser(custom string) timeParser {
	// Each layout also takes fractions of a second.
	layouts := []string{
		time.RFC3339, "2006/01/02 15:04:05", "2006-01-02T15:04:05Z0700", commonLayout,
		time.DateTime, "2006-01-02T15:04:05", "2006-01-02 15:04:05Z07:00",
	}
	if custom != "" {
		layouts = append([]string{custom}, layouts...)
	}
	return timeParser{layouts: layouts}
}

func (p *timeParser) readValue(entry *Entry, value *fastjson.Value) bool {
	if value.Type() == fastjson.TypeNumber {
		return readEpoch(entry, value.GetFloat64())
	}
	return p.readText(entry, string(value.GetStringBytes()))
}

func (p *timeParser) readText(entry *Entry, text string) bool {
	for n := range p.layouts {
		i := (p.last + n) % len(p.layouts)
		if t, err := time.Parse(p.layouts[i], text); err == nil {
			p.last = i
			entry.Logged = t.UTC()
			entry.WholeSeconds = t.Nanosecond() == 0 && !strings.Contains(text, ".000")
			return plausible(t)
		}
	}
	number, err := strconv.ParseFloat(text, 64)
	return err == nil && readEpoch(entry, number)
}

// readEpoch tells the unit of a Unix time from its size. It rounds to
// microseconds, below which a float holds only noise.
func readEpoch(entry *Entry, number float64) bool {
	for _, microsPerUnit := range [...]float64{1e6, 1e3, 1, 1e-3} {
		if micros := math.Round(number * microsPerUnit); micros > 0 && micros < 1e16 {
			entry.Logged, entry.WholeSeconds = time.UnixMicro(int64(micros)).UTC(), false
			return plausible(entry.Logged)
		}
	}
	return false
}

func plausible(t time.Time) bool {
	year := t.Year()
	return firstYear <= year && year <= lastYear
}

func unknownTime(text string) error {
	return fmt.Errorf("%w; give its layout with --time-format", errTime.with(text))
}
