// Package rate reads and writes durations and rates as people type them.
package rate

import (
	"cmp"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// DefaultMaxEntries is the length beyond which a log merges entries.
const DefaultMaxEntries = 10_000

// units are ordered from the largest, and each starts with its canonical name.
var units = []struct {
	millis int64
	names  []string
}{
	{24 * 60 * 60 * 1000, []string{"d", "day", "days"}},
	{60 * 60 * 1000, []string{"h", "hr", "hrs", "hour", "hours"}},
	{60 * 1000, []string{"m", "min", "mins", "minute", "minutes"}},
	{1000, []string{"s", "sec", "secs", "second", "seconds"}},
	{1, []string{"ms", "millisecond", "milliseconds"}},
}

var term = regexp.MustCompile(`^(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})?([A-Za-z]*)`)

// ParseDuration reads the likes of 90s, 1.5h, 1h30m, 2days and minute, as
// milliseconds from 1 up to 366 days.
func ParseDuration(text string) (int64, error) {
	total := new(big.Rat)
	for rest := text; ; {
		match := term.FindStringSubmatch(rest)
		number, name := match[1], match[2]
		if match[0] == "" || number == "" && name != text || name == "" && match[0] != rest {
			return 0, fmt.Errorf("%q is not a duration; write a number and a unit, as in 30s, 5m, 1h or 1d", text)
		}
		millis, err := unit(text, number, name)
		if err != nil {
			return 0, err
		}
		count, _ := new(big.Rat).SetString(cmp.Or(number, "1"))
		total.Add(total, count.Mul(count, big.NewRat(millis, 1)))
		rest = rest[len(match[0]):]
		if rest == "" {
			break
		}
	}
	switch {
	case total.Cmp(big.NewRat(algorithms.MaxSize, 1)) > 0:
		return 0, fmt.Errorf("%q is too long; the most is 366d", text)
	case total.Sign() == 0 || !total.IsInt():
		return 0, fmt.Errorf("%q must be a whole number of milliseconds above 0", text)
	}
	return total.Num().Int64(), nil
}

func unit(text, number, name string) (int64, error) {
	switch name {
	case "":
		return 0, fmt.Errorf("%q has no unit; write %ss for seconds", text, text)
	case "M":
		return 0, fmt.Errorf("the M in %q could mean minutes or months; write %sm for minutes, or days as in 30d", text, number)
	}
	name = strings.ToLower(name)
	for _, u := range units {
		if slices.Contains(u.names, name) {
			return u.millis, nil
		}
	}
	return 0, fmt.Errorf("%q has the unknown unit %q; use ms, s, m, h or d (a week is 7d)", text, name)
}

// FormatDuration writes milliseconds in the largest unit that divides them.
func FormatDuration(millis int64) string {
	i := 0
	for millis%units[i].millis != 0 {
		i++
	}
	return strconv.FormatInt(millis/units[i].millis, 10) + units[i].names[0]
}

// namedSizes are written in the place of a window's duration.
var namedSizes = map[string]int64{"concurrent": store.Concurrent, "calendar-day": calendar.Day, "calendar-month": calendar.Month}

var months = regexp.MustCompile(`^\d*(mo|mon|months?|monthly)$`)

// ParseSize reads the duration of a window, or concurrent, calendar-day or calendar-month.
func ParseSize(text string) (int64, error) {
	name := strings.ToLower(text)
	switch {
	case namedSizes[name] != 0:
		return namedSizes[name], nil
	case strings.HasPrefix(name, "con"):
		return 0, fmt.Errorf("%q is unknown; for requests that run at once, write concurrent", text)
	case strings.HasPrefix(name, "cal"):
		return 0, fmt.Errorf("%q is unknown; write calendar-day or calendar-month", text)
	case months.MatchString(name):
		return 0, fmt.Errorf("%q could mean two things; write calendar-month to reset on the 1st, or 30d for a sliding window", text)
	}
	size, err := ParseDuration(text)
	switch {
	case err == nil && size < algorithms.MinSize:
		return 0, fmt.Errorf("%q is too short; the least is 10ms", text)
	case calendar.IsSize(size):
		return size + 1, nil // a sliding window must not turn into a calendar window
	}
	return size, err
}

// FormatSize writes a size as ParseSize reads it.
func FormatSize(size int64) string {
	for name, named := range namedSizes {
		if size == named {
			return name
		}
	}
	return FormatDuration(size)
}

// ParseLimit reads a limit.
func ParseLimit(text string) (int64, error) {
	limit, err := strconv.ParseUint(text, 10, 64)
	if err != nil || limit > algorithms.MaxLimit {
		return 0, fmt.Errorf("%q is not a whole number from 0 to %d", text, int64(algorithms.MaxLimit))
	}
	return int64(limit), nil
}

// Parse reads a rate such as 100/1m, 100/min, 100r/m or 4/concurrent.
func Parse(text string) (algorithms.Window, error) {
	count, duration, found := strings.Cut(text, "/")
	if !found {
		return algorithms.Window{}, fmt.Errorf("%q is not a rate; write a limit and a window, as in 100/1m", text)
	}
	limit, err := ParseLimit(strings.TrimSuffix(strings.ToLower(count), "r"))
	if err != nil {
		return algorithms.Window{}, fmt.Errorf("in %q, the limit %w", text, err)
	}
	size, err := ParseSize(duration)
	if err != nil {
		return algorithms.Window{}, fmt.Errorf("in %q, %w", text, err)
	}
	return algorithms.Window{Limit: limit, Size: size}, nil
}

// ParseList reads rates separated by spaces or commas, and sorts them.
func ParseList(text string) ([]algorithms.Window, error) {
	var windows []algorithms.Window
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		w, err := Parse(part)
		if err != nil {
			return nil, err
		}
		windows = append(windows, w)
	}
	if len(windows) == 0 {
		return nil, fmt.Errorf("%q holds no rate; write a limit and a window, as in 100/1m", text)
	}
	return windows, Sort(windows)
}

// CheckAlgorithm reports a rate that the algorithm cannot count.
func CheckAlgorithm(algorithm algorithms.Algorithm, windows []algorithms.Window) error {
	for _, w := range windows {
		if calendar.IsSize(w.Size) && algorithm != algorithms.Log {
			return fmt.Errorf("%s needs the algorithm log, which keeps it in constant memory; use that, or a sliding window", Format(w))
		}
	}
	return nil
}

// Format writes a rate as Parse reads it.
func Format(w algorithms.Window) string {
	return strconv.FormatInt(w.Limit, 10) + "/" + FormatSize(w.Size)
}

// FormatList returns what ParseList reads.
func FormatList(rates []algorithms.Window) string { return strings.Join(FormatAll(rates), " ") }

// FormatAll formats each of the windows.
func FormatAll(windows []algorithms.Window) []string {
	rates := make([]string, len(windows))
	for i, w := range windows {
		rates[i] = Format(w)
	}
	return rates
}

// Sort orders rates from the shortest window, with a concurrent rate last. It fails if there are too
// many, or if two have the same window.
func Sort(windows []algorithms.Window) error {
	if len(windows) > store.MaxWindows {
		return fmt.Errorf("%d windows are too many; the most is %d", len(windows), store.MaxWindows)
	}
	slices.SortStableFunc(windows, func(a, b algorithms.Window) int { return cmp.Compare(a.Size, b.Size) })
	for i := 1; i < len(windows); i++ {
		if windows[i-1].Size == store.Concurrent {
			return fmt.Errorf("%s and %s are both concurrent; keep one", Format(windows[i-1]), Format(windows[i]))
		}
		if windows[i-1].Size == windows[i].Size {
			return fmt.Errorf("%s and %s have the same window; keep one", Format(windows[i-1]), Format(windows[i]))
		}
	}
	return nil
}

// ParseAlgorithm reads the name of an algorithm.
func ParseAlgorithm(text string) (algorithms.Algorithm, error) {
	switch strings.ToLower(text) {
	case "log", "sliding_log", "sliding-log":
		return algorithms.Log, nil
	case "counter", "sliding_counter", "sliding-counter":
		return algorithms.Counter, nil
	}
	return 0, fmt.Errorf("%q is unknown; use log or counter", text)
}
