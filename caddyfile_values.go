package slidingratelimit

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

func readValue(parse func(text string) error) reader {
	return func(l *line) error {
		if err := l.expect(1, 1, "one value"); err != nil {
			return err
		}
		if l.args[0] == "" {
			return errors.New("its value is empty; give one, or remove the line")
		}
		return parse(l.args[0])
	}
}

func readText(to *string) reader {
	return readValue(func(text string) error { *to = text; return nil })
}

func readZone(to *string) reader {
	return func(l *line) error {
		if len(l.block) > 0 {
			return errors.New("it takes a name and no block; one directive is one zone, so move these options up a level")
		}
		return readText(to)(l)
	}
}

func readKey(to *string) reader {
	return func(l *line) error {
		if len(l.args) > 1 {
			return errors.New("it takes one template; join its placeholders, as in {client_ip}:{path}")
		}
		if err := readText(to)(l); err != nil || !strings.EqualFold(*to, "global") {
			return err
		}
		*to = "global"
		return nil
	}
}

// In a site, Caddy takes {file.secret} for a shorthand about the request's path.
var hostText = strings.NewReplacer("{http.request.uri.path.file.", "{file.").Replace

// readHostText reads what may hold {env.*} and {file.*}. An empty password is
// no password, as it is when an unset variable gives it.
func readHostText(to *string) reader {
	return func(l *line) error {
		if err := l.expect(1, 1, "one value"); err != nil {
			return err
		}
		if *to = hostText(l.args[0]); *to == "" && !isLogin(strings.ToLower(l.Text)) {
			return errors.New("its value is empty; give one, or remove the line")
		}
		return nil
	}
}

// readKeyword leaves a placeholder, which mode may have, in its own case.
func readKeyword(to *string) reader {
	return readValue(func(text string) error {
		if *to = text; !strings.Contains(text, "{") {
			*to = strings.ToLower(text)
		}
		return nil
	})
}

func readKeywords(to *[]string) reader {
	return func(l *line) error {
		for _, word := range l.args {
			*to = append(*to, strings.ToLower(word))
		}
		return l.expect(1, math.MaxInt, "at least one value")
	}
}

func readFlag(to *bool) reader {
	return func(l *line) error {
		*to = true
		return l.expect(0, 0, "no value")
	}
}

func readAlgorithm(to *string) reader {
	return readValue(func(text string) error {
		algorithm, err := rate.ParseAlgorithm(text)
		*to = algorithm.String()
		return err
	})
}

func readLimit(to **int64) reader {
	return readValue(func(text string) error {
		if strings.Contains(text, "/") {
			return fmt.Errorf("%q has a window in it; write rate %s", text, text)
		}
		limit, err := rate.ParseLimit(text)
		*to = &limit
		return err
	})
}

func readNumber(to **int64) reader {
	return readValue(func(text string) error {
		n, err := strconv.ParseInt(text, 10, 64)
		if *to = &n; err != nil {
			return fmt.Errorf("%q is not a whole number; write digits only", text)
		}
		return nil
	})
}

func readDuration(to *Duration) reader {
	return readValue(func(text string) error {
		millis, err := rate.ParseDuration(text)
		*to = Duration(rate.FormatDuration(millis))
		return err
	})
}

func readPercent(to *float64) reader {
	return readValue(func(text string) error {
		number, signed := strings.CutSuffix(text, "%")
		percent, err := strconv.ParseFloat(number, 64)
		if *to = percent / 100; err != nil || !(percent >= 0 && percent <= 100) || !signed && percent != 0 {
			return fmt.Errorf("%q is not a percentage from 0%% to 100%%; write it as in 20%%", text)
		}
		return nil
	})
}

func readRates(to *[]Rate) reader {
	return func(l *line) error {
		if err := l.expect(1, math.MaxInt, "at least one rate"); err != nil {
			return err
		}
		return appendRates(to, l.args)
	}
}

func appendRates(to *[]Rate, texts []string) error {
	for _, text := range texts {
		if strings.ContainsAny(text, ":@") {
			return fmt.Errorf("%q is not a rate; a store goes in the directive's block, as in redis <url>", withoutSecrets(text))
		}
		w, err := rate.Parse(text)
		if err != nil {
			return err
		}
		*to = append(*to, Rate{Limit: &w.Limit, Window: Duration(rate.FormatDuration(w.Size))})
	}
	return nil
}
