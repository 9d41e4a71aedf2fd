// Package setting reads and checks config: the lines of a Caddyfile, their values,
// mistakes together with their place, and secrets. It knows no option by its meaning.
package setting

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// Error is a mistake in one option. A Parser finds the line by the option's name,
// which for one inside a block is as in "redis timeout".
type Error struct {
	Option string
	Err    error
}

func (e *Error) Error() string { return e.Option + ": " + e.Err.Error() }

func (e *Error) Unwrap() error { return e.Err }

// Checker reads options and keeps the first mistake, so that its callers can run
// straight through.
type Checker struct{ Err error }

// Check notes a mistake in the option, unless err is nil.
func (c *Checker) Check(option string, err error) {
	if err != nil && c.Err == nil {
		c.Err = &Error{option, err}
	}
}

// Failf notes a mistake in the option.
func (c *Checker) Failf(option, format string, args ...any) {
	c.Check(option, fmt.Errorf(format, args...))
}

// Keyword returns one of the choices, the first by default.
func Keyword[T ~string](c *Checker, option, text string, choices ...T) T {
	choice := cmp.Or(T(strings.ToLower(text)), choices[0])
	if !slices.Contains(choices, choice) {
		var words []string
		for _, word := range choices {
			words = append(words, string(word))
		}
		c.Failf(option, "%q is unknown; use %s", text, english.WordSeries(words, "or"))
	}
	return choice
}

// Number returns n, or the fallback if it is not set.
func (c *Checker) Number(option string, n *int64, fallback, least, most int64) int64 {
	if n == nil {
		return fallback
	}
	if *n < least || *n > most {
		c.Failf(option, "%d is out of range; use %d to %d", *n, least, most)
	}
	return *n
}

// Millis returns a duration in milliseconds, or the fallback if it is not set.
func (c *Checker) Millis(option, duration string, fallback int64) int64 {
	if duration == "" {
		return fallback
	}
	millis, err := rate.ParseDuration(duration)
	c.Check(option, err)
	return millis
}

// Timeout returns a store's timeout, or the fallback if it is not set.
func (c *Checker) Timeout(option, duration string, fallback time.Duration) time.Duration {
	timeout := time.Duration(c.Millis(option, duration, fallback.Milliseconds())) * time.Millisecond
	if timeout > time.Hour {
		c.Failf(option, "%q is too long; the most is 1h", duration)
	}
	return timeout
}

// Placeholder returns the one placeholder that text must be.
func (c *Checker) Placeholder(option, text string) key.Placeholder {
	p, err := key.ParsePlaceholder(text)
	c.Check(option, err)
	return p
}
