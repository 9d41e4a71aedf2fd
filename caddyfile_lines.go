package slidingratelimit

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

// line is one line of a Caddyfile, with the lines of its block.
type line struct {
	caddyfile.Token
	args   []string
	block  []*line
	braces bool // true for an empty block too
}

func readLine(d *caddyfile.Dispenser) *line {
	l := &line{Token: d.Token(), args: d.RemainingArgs()}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		l.block = append(l.block, readLine(d))
	}
	l.braces = len(l.block) > 0 || d.Val() == "}" && !d.Token().Quoted()
	return l
}

// placedError already names its file and line.
type placedError struct{ error }

func (l *line) wrap(err error) error {
	if _, placed := errors.AsType[placedError](err); placed {
		return err
	}
	d := caddyfile.NewDispenser([]caddyfile.Token{l.Token})
	d.Next()
	return placedError{d.WrapErr(err)}
}

// expect checks the shape of a line. It quotes no value, which may be a secret.
func (l *line) expect(least, most int, what string) error {
	if len(l.args) < least || len(l.args) > most {
		return fmt.Errorf("it takes %s, but has %d", what, len(l.args))
	}
	if len(l.block) > 0 {
		return errors.New("it takes no block; remove the braces")
	}
	return nil
}

// reader reads an option's line into the config.
type reader func(*line) error

// parser reads a directive or the global option into a handler.
type parser struct {
	*Handler
	root      *line
	lines     map[string]*line // by the names that optionError uses
	ownMemory bool             // a bare memory turned the global store down
}

func newParser(d *caddyfile.Dispenser, h *Handler) *parser {
	d.Next()
	return &parser{Handler: h, root: readLine(d), lines: map[string]*line{}}
}

// block reads the lines under parent, whose option is named scope.
func (p *parser) block(scope string, parent *line, readers map[string]reader) error {
	for _, l := range parent.block {
		name := strings.ToLower(l.Text)
		option := strings.TrimSpace(scope + " " + name)
		if readers[name] == nil {
			return l.wrap(p.unknown(l.Text, readers))
		}
		if first := p.lines[option]; first != nil {
			return l.wrap(fmt.Errorf("%s is repeated from line %d; give it once, with all its values on that line", option, first.Line))
		}
		p.lines[option] = l
		if err := readers[name](l); err != nil {
			if _, placed := errors.AsType[placedError](err); !placed {
				err = &optionError{option, err}
			}
			return l.wrap(err)
		}
	}
	return nil
}

// locate points a mistake that resolve found at the line that it came from.
func (p *parser) locate(err error) error {
	mistake, ok := errors.AsType[*optionError](err)
	if !ok {
		return err
	}
	options := []string{mistake.option}
	if mistake.option == "rates" {
		options = []string{"rate", "window"}
		mistake = &optionError{"rate", mistake.err}
	}
	for _, option := range options {
		if l := p.lines[option]; l != nil {
			return l.wrap(mistake)
		}
	}
	return p.root.wrap(mistake)
}

// foreignWords are other limiters' options.
var foreignWords = map[string]string{
	"events":         "write limit",
	"max_events":     "write limit",
	"requests":       "write limit",
	"max":            "write limit",
	"average":        "write limit",
	"period":         "write window",
	"interval":       "write window",
	"duration":       "write window",
	"rates":          "write rate",
	"plans":          "write plan, with a placeholder and a block",
	"count_status":   "write count status",
	"name":           "write zone",
	"burst":          "a sliding window allows bursts up to its limit; to bound them, add a shorter window, as in rate 10/1s 100/1m",
	"nodelay":        "requests are never delayed, so remove it",
	"delay":          "requests are never delayed, so remove it",
	"match":          "put a matcher right after the directive's name",
	"distributed":    "share counts with redis or postgres",
	"storage":        "share counts with redis or postgres",
	"store":          "write memory, redis or postgres",
	"sweep_interval": "idle keys are freed unaided, so remove it",
	"log_key":        "write show_keys",
	"dry_run":        "write mode observe",
	"whitelist":      "write exempt",
	"allowlist":      "write exempt",
	"db":             "put the database in the address, as in redis://localhost:6379/2",
}

func (p *parser) unknown(word string, here map[string]reader) error {
	name := strings.ToLower(word)
	var homes []string
	for home, readers := range map[string]map[string]reader{
		"a site's directive": p.directiveOptions(),
		"the memory block":   memoryOptions(&Memory{}),
		"the redis block":    p.redisOptions(&Redis{}),
		"redis's tls block":  tlsOptions(&RedisTLS{}),
		"the postgres block": postgresOptions(&Postgres{}),
	} {
		if readers[name] != nil {
			homes = append(homes, home)
		}
	}
	switch {
	case len(homes) > 0:
		slices.Sort(homes)
		return fmt.Errorf("%s is misplaced; move it to %s", name, orList(homes))
	case foreignWords[name] != "":
		return fmt.Errorf("%q is not an option; %s", word, foreignWords[name])
	}
	// A URL on a line of its own may hold a password.
	return fmt.Errorf("%q is not an option; use %s", withoutSecrets(word), orList(slices.Sorted(maps.Keys(here))))
}
