package setting

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

// Line is one line of a Caddyfile, with the lines of its block.
type Line struct {
	caddyfile.Token
	Args   []string
	Block  []*Line
	Braces bool // true for an empty block too
}

func readLine(d *caddyfile.Dispenser) *Line {
	l := &Line{Token: d.Token(), Args: d.RemainingArgs()}
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		l.Block = append(l.Block, readLine(d))
	}
	l.Braces = len(l.Block) > 0 || d.Val() == "}" && !d.Token().Quoted()
	return l
}

// placedError already names its file and line.
type placedError struct{ error }

func isPlaced(err error) bool {
	_, placed := errors.AsType[placedError](err)
	return placed
}

// Wrap adds the line's place to an error that has none yet.
func (l *Line) Wrap(err error) error {
	if isPlaced(err) {
		return err
	}
	d := caddyfile.NewDispenser([]caddyfile.Token{l.Token})
	d.Next()
	return placedError{d.WrapErr(err)}
}

// Import returns the place of the import that brought the line in, and the name of the
// snippet unless it imports a file. Both are empty for a line that is not imported.
func (l *Line) Import() (place, snippet string) {
	// Caddy tells of imports only in its errors.
	match := lastImport.FindStringSubmatch(l.Wrap(errors.New("")).Error())
	if match == nil {
		return "", ""
	}
	return match[1], match[2]
}

var lastImport = regexp.MustCompile(`^.*(?:import chain \['|',')(.*:\d+) \(import ?(.*)\)'\]$`)

// Expect checks that the line has so many values and no block. It quotes no value,
// which may be a secret.
func (l *Line) Expect(least, most int, what string) error {
	if len(l.Args) < least || len(l.Args) > most {
		return fmt.Errorf("it takes %s, but has %d", what, len(l.Args))
	}
	if len(l.Block) > 0 {
		return errors.New("it takes no block; remove the braces")
	}
	return nil
}

// Reader reads an option's line into the config. It only turns words into values.
// Whether those make sense is for a Checker to say, so that JSON is held to the same rules.
type Reader func(*Line) error

// Grammar is the options of one block, by their names.
type Grammar map[string]Reader

// Parser reads one directive or global option, and remembers where each option was.
type Parser struct {
	Root *Line

	homes map[string]Grammar
	lines map[string]*Line // by the names that Error uses
}

// NewParser takes the next line of d. homes are all the blocks that there are, by
// their descriptions, so that a misplaced option can be sent to its own.
func NewParser(d *caddyfile.Dispenser, homes map[string]Grammar) *Parser {
	d.Next()
	return &Parser{Root: readLine(d), homes: homes, lines: map[string]*Line{}}
}

// Block reads the lines under parent, whose option is named scope.
func (p *Parser) Block(scope string, parent *Line, grammar Grammar) error {
	for _, l := range parent.Block {
		name := strings.ToLower(l.Text)
		if grammar[name] == nil {
			return l.Wrap(p.unknown(l.Text, grammar))
		}
		if err := p.Option(strings.TrimSpace(scope+" "+name), "values", l, grammar[name]); err != nil {
			return err
		}
	}
	return nil
}

// Option reads the line of an option that may appear once. what names its values, such as "rates", in
// the error for a repeat.
func (p *Parser) Option(option, what string, l *Line, read Reader) error {
	if first := p.lines[option]; first != nil {
		return l.Wrap(fmt.Errorf("%s is repeated from line %d; give it once, with all its %s on that line", option, first.Line, what))
	}
	p.lines[option] = l
	err := read(l)
	if err == nil || isPlaced(err) {
		return err
	}
	return l.Wrap(&Error{option, err})
}

// Line returns the line of an option, or nil.
func (p *Parser) Line(option string) *Line { return p.lines[option] }

// Locate points a mistake that a Checker found at the line that it came from.
func (p *Parser) Locate(err error) error {
	mistake, ok := errors.AsType[*Error](err)
	if !ok {
		return err
	}
	options := []string{mistake.Option}
	if mistake.Option == "rates" { // the Caddyfile has two other words for it
		options = []string{"rate", "window"}
		mistake = &Error{"rate", mistake.Err}
	}
	for _, option := range options {
		if l := p.lines[option]; l != nil {
			return l.Wrap(mistake)
		}
	}
	return p.Root.Wrap(mistake)
}
