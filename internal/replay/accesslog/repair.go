package accesslog

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-faster/jx"
)

var (
	unicodeEscape = regexp.MustCompile(`^\\u[[:xdigit:]]{4}`)
	looseNumber   = regexp.MustCompile(`(?i)^[-+]?(inf|nan|[\d.][\d.e+-]*)$`)
)

// appendRepaired appends data as valid JSON, if it has only the flaws that nginx's templates give it
// without escape=json. Control characters and unknown escapes such as \x22 keep their spelling,
// and numbers such as the status 000 become strings. data must end in a brace.
func appendRepaired(out, data []byte) []byte {
	inString, copied := false, 0
	replace := func(start, end int, with string) {
		out, copied = append(append(out, data[copied:start]...), with...), end
	}
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '"':
			inString = !inString
		case !inString && !endsWord(c):
			word := data[i : i+slices.IndexFunc(data[i:], endsWord)]
			if !jx.Valid(word) && looseNumber.Match(word) {
				replace(i, i+len(word), strconv.Quote(string(word)))
			}
			i += len(word) - 1
		case inString && c < ' ':
			replace(i, i+1, fmt.Sprintf(`\u%04x`, c))
		case c != '\\':
		case strings.IndexByte(`"\/bfnrt`, data[i+1]) >= 0, data[i+1] == 'u' && unicodeEscape.Match(data[i:]):
			i++
		default:
			replace(i, i+1, `\\`)
		}
	}
	return append(out, data[copied:]...)
}

func endsWord(c byte) bool {
	return c == ':' || c == ',' || c == '"' || c == ' ' || c == '\t' || c == '{' || c == '}' || c == '[' || c == ']'
}
