package slidingratelimit

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// optionError is a mistake in one option. The Caddyfile adapter finds the line
// by the option's name, which for one inside a block is as in "redis timeout".
type optionError struct {
	option string
	err    error
}

func (e *optionError) Error() string { return e.option + ": " + e.err.Error() }

func (e *optionError) Unwrap() error { return e.err }

// checker reads options and keeps the first mistake, so that its callers can
// run straight through.
type checker struct{ err error }

func (c *checker) check(option string, err error) {
	if err != nil && c.err == nil {
		c.err = &optionError{option, err}
	}
}

func (c *checker) failf(option, format string, args ...any) {
	c.check(option, fmt.Errorf(format, args...))
}

// keyword returns one of the choices, the first by default.
func keyword[T ~string](c *checker, option, text string, choices ...T) T {
	choice := cmp.Or(T(strings.ToLower(text)), choices[0])
	if !slices.Contains(choices, choice) {
		c.failf(option, "%q is unknown; use %s", text, orList(choices))
	}
	return choice
}

func orList[T ~string](words []T) string {
	list := string(words[0])
	for i, word := range words[1:] {
		if i == len(words)-2 {
			return list + " or " + string(word)
		}
		list += ", " + string(word)
	}
	return list
}

func (c *checker) number(option string, n *int64, fallback, least, most int64) int64 {
	if n == nil {
		return fallback
	}
	if *n < least || *n > most {
		c.failf(option, "%d is out of range; use %d to %d", *n, least, most)
	}
	return *n
}

// millis returns a duration in milliseconds.
func (c *checker) millis(option string, d Duration, fallback int64) int64 {
	if d == "" {
		return fallback
	}
	millis, err := rate.ParseDuration(string(d))
	c.check(option, err)
	return millis
}

func (c *checker) placeholder(option, text string) key.Placeholder {
	p, err := key.ParsePlaceholder(text)
	c.check(option, err)
	return p
}
