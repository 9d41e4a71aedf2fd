// Package headers writes the response fields that tell a client its quota.
package headers

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Styles is a set of header conventions.
type Styles uint8

// The conventions. Default is the styles of a zone that names none.
const (
	Draft10 Styles = 1 << iota
	Draft6
	XRateLimit

	Default = Draft10 | Draft6
)

// ParseStyles reads the names of styles, or off.
func ParseStyles(names []string) (Styles, error) {
	var styles Styles
	for _, name := range names {
		style, known := map[string]Styles{"off": 0, "draft-10": Draft10, "draft-6": Draft6, "x-ratelimit": XRateLimit}[strings.ToLower(name)]
		switch {
		case !known:
			return 0, fmt.Errorf("%q is unknown; use off, or any of draft-10, draft-6 and x-ratelimit", name)
		case style == 0 && len(names) > 1:
			return 0, fmt.Errorf("%q cannot go with other styles; keep one or the other", name)
		}
		styles |= style
	}
	return styles, nil
}

// Policy is the text about one plan that is the same in every response.
type Policy struct {
	// Names has each window's name. Zone names need no escaping.
	Names []string

	limits []string
	items  string
}

// NewPolicy returns the policy of the given limits.
func NewPolicy(limits *store.Limits) *Policy {
	p := &Policy{}
	var items []string
	for _, w := range limits.Windows {
		name, limit := limits.Zone, strconv.FormatInt(w.Limit, 10)
		if len(limits.Windows) > 1 {
			name += "_" + rate.FormatDuration(w.Size)
		}
		item := `"` + name + `";q=` + limit
		if w.Size%1000 == 0 { // the draft has no way to state a fraction
			item += ";w=" + strconv.FormatInt(w.Size/1000, 10)
		}
		p.Names, p.limits, items = append(p.Names, name), append(p.limits, limit), append(items, item)
	}
	p.items = strings.Join(items, ", ")
	return p
}

// Report is what one zone has to say about a request.
type Report struct {
	Styles Styles
	Policy *Policy
	Ticket *limiter.Ticket
}

func (r Report) refuses() bool {
	return r.Ticket.Verdict == limiter.Refused || r.Ticket.Verdict == limiter.Unavailable
}

// Seconds rounds milliseconds up, so that a client never comes back too soon.
func Seconds(millis int64) int64 { return (millis + 999) / 1000 }

// The fields, in the spelling of http.Header's keys. The first two are lists.
const (
	policyField = iota
	stateField
	draft6Fields
	xFields = draft6Fields + 3
)

var names = [...]string{
	"Ratelimit-Policy", "Ratelimit",
	"Ratelimit-Limit", "Ratelimit-Remaining", "Ratelimit-Reset",
	"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset",
}

// Fields are the values last written to one response.
type Fields struct {
	values [len(names)]string
}

// Write sets the fields from the reports of all zones so far, in place of what
// it wrote before. A refusal is the last report.
func (f *Fields) Write(h http.Header, reports []Report) {
	before := f.values
	f.values = [len(names)]string{}
	f.compose(reports)

	// One allocation backs all fields. It is the header's own, free to be edited.
	var backing []string
	for i, value := range f.values {
		if i < draft6Fields {
			// A list keeps the lines that others have added.
			if lines := h[names[i]]; len(lines) > 0 {
				lines = slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return line == before[i] })
				if value != "" {
					lines = slices.Insert(lines, 0, value)
				}
				h[names[i]] = lines
				if len(lines) == 0 {
					delete(h, names[i])
				}
				continue
			}
		}
		if value != "" {
			if backing == nil {
				backing = make([]string, 0, f.count())
			}
			backing = append(backing, value)
			h[names[i]] = slices.Clip(backing[len(backing)-1:])
		} else if before[i] != "" {
			delete(h, names[i])
		}
	}
}

func (f *Fields) count() (n int) {
	for _, value := range f.values {
		if value != "" {
			n++
		}
	}
	return n
}

// Restore undoes what an upstream has added to the fields that take one value.
func (f *Fields) Restore(h http.Header) {
	for i := draft6Fields; i < len(names); i++ {
		if value := f.values[i]; value != "" {
			if lines := h[names[i]]; len(lines) > 1 || len(lines) == 1 && lines[0] != value {
				h[names[i]] = []string{value}
			}
		}
	}
}

func (f *Fields) compose(reports []Report) {
	refusal := len(reports) > 0 && reports[len(reports)-1].refuses()
	var styles Styles
	var tightest algorithms.Status
	var limit string
	state := make([]byte, 0, 128)

	for _, r := range reports {
		styles |= r.Styles
		if r.Styles&Draft10 != 0 {
			if f.values[policyField] != "" {
				f.values[policyField] += ", "
			}
			f.values[policyField] += r.Policy.items
		}
		for i, s := range r.Ticket.Statuses {
			if !refusal {
				s.Wait = 0
			} else if r.Ticket.Verdict != limiter.Refused || s.Wait == 0 {
				continue // a refusal tells only of the windows that refuse
			}
			if r.Styles != 0 && (limit == "" || limiter.Tighter(s, tightest)) {
				tightest, limit = s, r.Policy.limits[i]
			}
			if r.Styles&Draft10 != 0 {
				state = appendItem(state, r.Policy.Names[i], s)
			}
		}
	}
	f.values[stateField] = string(state)
	if limit == "" || styles&^Draft10 == 0 {
		return
	}

	remaining := strconv.FormatInt(tightest.Remaining, 10)
	if styles&Draft6 != 0 {
		copy(f.values[draft6Fields:], []string{limit, remaining, strconv.FormatInt(Seconds(tightest.Reset), 10)})
	}
	if styles&XRateLimit != 0 {
		copy(f.values[xFields:], []string{limit, remaining, strconv.FormatInt(Seconds(time.Now().UnixMilli()+tightest.Reset), 10)})
	}
}

func appendItem(list []byte, name string, s algorithms.Status) []byte {
	if len(list) > 0 {
		list = append(list, ", "...)
	}
	list = append(append(append(list, '"'), name...), `";r=`...)
	list = append(strconv.AppendInt(list, s.Remaining, 10), ";t="...)
	return strconv.AppendInt(list, Seconds(s.Reset), 10)
}
