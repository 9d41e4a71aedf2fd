package reply

import (
	_ "embed"
	"html"
	"net/http"
	"strings"

	"github.com/dustin/go-humanize/english"
)

//go:embed page.html
var page string

func (why Refusal) writePage(w http.ResponseWriter) error {
	title, advice := "This request cannot be served", html.EscapeString(why.noRetry)+"."
	switch why.Reason {
	case OverLimit:
		title = "Too many requests"
	case Unavailable:
		title = "Temporarily unavailable"
	}
	if why.RetryAfter > 0 {
		advice = "Please try again in " + waitInWords(int(why.RetryAfter)) + "."
	}
	writeBody(w, why.Status, "text/html; charset=utf-8", []byte(strings.ReplaceAll(strings.Replace(page, "$advice", advice, 1), "$title", title)))
	return nil
}

// waitInWords rounds up, so that nobody comes back too soon.
func waitInWords(seconds int) string {
	const minute, hour, day = 60, 60 * 60, 24 * 60 * 60
	unit, name := day, "day"
	switch {
	case seconds < minute:
		unit, name = 1, "second"
	case seconds < 2*hour && seconds != hour:
		unit, name = minute, "minute"
	case seconds < 3*day:
		unit, name = hour, "hour"
	}
	return english.Plural((seconds+unit-1)/unit, name, "")
}
