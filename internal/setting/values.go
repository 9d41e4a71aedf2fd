package setting

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

var errEmpty = errors.New("its value is empty; give one, or remove the line")

// Value reads a line with one value, which parse gets.
func Value(parse func(text string) error) Reader {
	return func(l *Line) error {
		if err := l.Expect(1, 1, "one value"); err != nil {
			return err
		}
		if l.Args[0] == "" {
			return errEmpty
		}
		return parse(l.Args[0])
	}
}

// Text reads one value as it is.
func Text[T ~string](to *T) Reader {
	return Value(func(text string) error {
		*to = T(text)
		return nil
	})
}

// HostText reads one value that may hold {env.*} and {file.*}. An empty password
// is no password, as it is when an unset variable gives it.
func HostText(to *string) Reader {
	return func(l *Line) error {
		if err := l.Expect(1, 1, "one value"); err != nil {
			return err
		}
		*to = l.HostArgs()[0]
		if *to == "" && !isLogin(strings.ToLower(l.Text)) {
			return errEmpty
		}
		return nil
	}
}

// HostArgs returns values that may hold {env.*} and {file.*}. In a site, Caddy takes
// {file.secret} for a shorthand about the request's path, which this undoes.
func (l *Line) HostArgs() (args []string) {
	for _, arg := range l.Args {
		args = append(args, strings.ReplaceAll(arg, "{http.request.uri.path.file.", "{file."))
	}
	return args
}

// Word reads one keyword in any letter case. A placeholder keeps its own.
func Word(to *string) Reader {
	return Value(func(text string) error {
		*to = text
		if !strings.Contains(text, "{") {
			*to = strings.ToLower(text)
		}
		return nil
	})
}

// Values reads a line with one or more values, which parse gets. noun is what one of them is called.
func Values(noun string, parse func(texts []string) error) Reader {
	return func(l *Line) error {
		if err := l.Expect(1, math.MaxInt, "at least one "+noun); err != nil {
			return err
		}
		return parse(l.Args)
	}
}

// Words reads one or more keywords in any letter case.
func Words(to *[]string) Reader {
	return Values("value", func(words []string) error {
		for _, word := range words {
			*to = append(*to, strings.ToLower(word))
		}
		return nil
	})
}

// Texts reads one or more values as they are.
func Texts(to *[]string) Reader {
	return Values("value", func(texts []string) error {
		*to = texts
		return nil
	})
}

// Size reads a number of bytes, with or without a unit.
func Size(to **int64, least uint64, example string) Reader {
	return Value(func(text string) error {
		size, err := humanize.ParseBytes(text)
		if err != nil || size > math.MaxInt64 || size < least {
			return fmt.Errorf("%q is not a size of at least %dKiB; write it as in %s", text, least>>10, example)
		}
		*to = new(int64(size))
		return nil
	})
}

// Flag reads an option that has no value.
func Flag(to *bool) Reader {
	return func(l *Line) error {
		*to = true
		return l.Expect(0, 0, "no value")
	}
}

// Switch reads on or off.
func Switch(to **bool) Reader {
	return Value(func(text string) error {
		on, known := map[string]bool{"on": true, "off": false}[strings.ToLower(text)]
		if !known {
			return fmt.Errorf("%q is unknown; use on or off", text)
		}
		*to = &on
		return nil
	})
}

// Number reads a whole number.
func Number(to **int64) Reader {
	return Value(func(text string) error {
		n, err := strconv.ParseInt(text, 10, 64)
		if err != nil {
			return fmt.Errorf("%q is not a whole number; write digits only", text)
		}
		*to = &n
		return nil
	})
}

// Duration reads a duration, and gives it its one spelling.
func Duration[T ~string](to *T) Reader {
	return Value(func(text string) error {
		millis, err := rate.ParseDuration(text)
		*to = T(rate.FormatDuration(millis))
		return err
	})
}

// Percent reads a percentage as a share from 0 to 1.
func Percent(to *float64) Reader {
	return Value(func(text string) error {
		number, signed := strings.CutSuffix(text, "%")
		percent, err := strconv.ParseFloat(number, 64)
		if err != nil || !(percent >= 0 && percent <= 100) || !signed && percent != 0 {
			return fmt.Errorf("%q is not a percentage from 0%% to 100%%; write it as in 20%%", text)
		}
		*to = percent / 100
		return nil
	})
}
