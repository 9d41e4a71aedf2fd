package accesslog

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/go-faster/jx"
)

const commonLayout = "02/Jan/2006:15:04:05 -0700"

// Times outside these years are mistakes, and would make the unit of a number ambiguous.
const firstYear, lastYear = 1980, 2200

// timeParser reads every time_format of Caddy. A time without a zone is UTC.
type timeParser struct {
	layouts []string
	last    int  // the layout that fitted last
	custom  bool // the first layout is the user's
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
	return timeParser{layouts: layouts, custom: custom != ""}
}

func (p *timeParser) readValue(entry *Entry, value jx.Raw) bool {
	if value.Type() == jx.Number {
		number, err := strconv.ParseFloat(string(value), 64)
		return err == nil && readEpoch(entry, number)
	}
	return p.readText(entry, text(value))
}

func (p *timeParser) readText(entry *Entry, text string) bool {
	// A layout that fails is slow, and none of ours fits a number such as nginx's $msec.
	mayFit := p.custom || strings.Contains(text, ":")
	for n := 0; mayFit && n < len(p.layouts); n++ {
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
