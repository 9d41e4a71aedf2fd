package reply

import (
	_ "embed"
	"fmt"
	"html"
	"net/http"
	"strings"

	"github.com/dustin/go-humanize/english"
)

//go:embed page.html
var page string

// reloadTags repeat the fields, which a site's own header directive could replace.
const reloadTags = `<meta name="referrer" content="same-origin"><meta http-equiv="refresh" content="1; url=%s">`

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
	reload := ""
	if why.Reload != "" {
		title, advice, reload = "This site is busy", "The page will load by itself in a moment.", fmt.Sprintf(reloadTags, html.EscapeString(why.Reload))
	}
	writeBody(w, why.Status, "text/html; charset=utf-8", []byte(strings.NewReplacer("$title", title, "$advice", advice, "$reload", reload).Replace(page)))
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
