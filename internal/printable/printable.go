// Package printable keeps other people's text from acting on a terminal or a log reader.
package printable

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Escape returns text with Go's escapes and no quotes. Distinct texts stay distinct.
func Escape(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}

// Text returns harmless text as it is, and any other escaped and in quotes.
func Text(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return text
	}
	return strconv.Quote(text)
}
