package accesslog

import (
	"bytes"
	"regexp"
	"strings"

	"github.com/go-faster/jx"
)

// parser reads single lines. It tells the format anew for each, and ignores
// whatever journald, syslog or Docker put in front.
type parser struct {
	Options
	times timeParser

	// These are kept from line to line for their memory.
	decoder  jx.Decoder
	repaired []byte
	record   record

	neededRepair bool // whether the last JSON line needed repair
	timeFields   int  // how many words the last console line's time had
}

func newParser(options Options) *parser {
	return &parser{Options: options, times: newTimeParser(options.TimeLayout), timeFields: 2}
}

// logLevel marks the console lines of Caddy and the error lines of nginx and Apache.
var logLevel = regexp.MustCompile(`(?:\s|\[|:|\dm|#011)(?:DEBUG|INFO|WARN|ERROR|(?:debug|info|notice|warn|error|crit)\])`)

// parse returns the request of a trimmed line, or an error that wraps a reason.
func (p *parser) parse(line []byte) (Entry, error) {
	prefix, record := p.splitJSON(line)
	if message := wrappedMessage(record); message != nil {
		line = trim(message)
		prefix, record = p.splitJSON(line)
	}
	if record != nil {
		if nginx := (nginxLine{record.object}); !record.hasCaddyRequest() && nginx.isAccessEntry() {
			return p.parseNginx(nginx)
		}
		return p.parseCaddy(prefix, record)
	}
	if before, stamp, after, found := cutCommonTime(line); found {
		return p.parseCommon(string(before), string(stamp), after)
	}
	switch {
	case bytes.Contains(line, []byte(`{"`)) || string(line) == "{" || string(line) == "[":
		return Entry{}, errBrokenJSON
	case logLevel.Match(line):
		return Entry{}, errOtherLog
	}
	return Entry{}, errUnknown
}

// splitJSON returns the line's object, if it has one, and what precedes it. Braces
// in the fields of a Common line make no object.
func (p *parser) splitJSON(line []byte) (prefix []byte, _ *record) {
	start, end := bytes.IndexByte(line, '{'), bytes.LastIndexByte(line, '}')+1
	if start < 0 || end <= start || bytes.Contains(line[end:], []byte(`"`)) {
		return nil, nil
	}
	if _, _, _, common := cutCommonTime(line[:start]); common {
		return nil, nil
	}
	if !p.readJSON(line[start:end]) {
		return nil, nil
	}
	return line[:start], &p.record
}

// readJSON reads a line's object, repairing it if need be. If the previous line needed repair, it
// repairs first, since a failed parse is slow.
func (p *parser) readJSON(data []byte) bool {
	if !p.neededRepair && p.record.read(&p.decoder, data) {
		return true
	}
	p.repaired = appendRepaired(p.repaired[:0], data)
	p.neededRepair = len(p.repaired) > len(data)
	return p.record.read(&p.decoder, p.repaired)
}

// wrappedMessage returns the line inside a record of Docker's json-file driver
// or of journalctl -o json.
func wrappedMessage(record *record) []byte {
	if record == nil || record.has("request") {
		return nil
	}
	if message := unquote(record.get("log")); message != nil {
		return message
	}
	return unquote(record.get("MESSAGE"))
}

// splitWords splits at blanks, and at tabs as syslog escapes them. It drops the
// codes with which Caddy and Docker colour words.
func splitWords(text string) []string {
	var plain strings.Builder
	for text != "" {
		before, code, _ := strings.Cut(text, "\x1b[")
		plain.WriteString(before)
		_, text, _ = strings.Cut(code, "m")
	}
	return strings.Fields(strings.ReplaceAll(plain.String(), "#011", " "))
}

// trim also drops the zeros that a file has after it was truncated in place,
// the byte-order marks of files that were joined, and a DOS end-of-file mark.
func trim(line []byte) []byte {
	return bytes.TrimPrefix(bytes.Trim(line, " \t\r\n\x00\x1a"), []byte("\ufeff"))
}
