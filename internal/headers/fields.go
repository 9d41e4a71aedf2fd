package headers

import (
	"math/bits"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

// The fields, in the spelling of http.Header's keys. The first two are lists.
const (
	policyField = iota
	stateField
	draft6Fields
	xFields = draft6Fields + styleFields

	styleFields = 3
)

var names = [...]string{
	"Ratelimit-Policy", "Ratelimit",
	"Ratelimit-Limit", "Ratelimit-Remaining", "Ratelimit-Reset",
	"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset",
}

// Fields are what was last written to one response.
type Fields struct {
	// lines has the value of each field that is in written, in their order. The header's
	// own slices point into it.
	lines   []string
	written uint8

	upstream *upstream // nil unless it has sent a field that takes one value
}

// line returns the value that a field was given, or "".
func (f *Fields) line(field int) string {
	bit := uint8(1) << field
	if f.written&bit == 0 {
		return ""
	}
	return f.lines[bits.OnesCount8(f.written&(bit-1))]
}

// Write sets the fields from the reports of all zones so far, in place of what
// it wrote before. A refusal is the last report.
func (f *Fields) Write(h http.Header, reports []Report) {
	before, values := *f, compose(reports)
	*f = Fields{upstream: f.upstream}
	for field, value := range values {
		if value != "" {
			f.written |= 1 << field
		}
	}
	f.lines = make([]string, 0, bits.OnesCount8(f.written))

	for field, value := range values {
		var lines []string
		if value != "" {
			f.lines = append(f.lines, value)
			lines = slices.Clip(f.lines[len(f.lines)-1:])
		}
		name, ours := names[field], before.line(field)
		if field < draft6Fields {
			// A list keeps the lines that others have added.
			for _, line := range h[name] {
				if line != ours {
					lines = append(lines, line)
				}
			}
		}
		if len(lines) > 0 {
			h[name] = lines
		} else if ours != "" {
			delete(h, name)
		}
	}
}

// WriteUsual is Write's fast path, for the first zone to admit a request: one window, in the
// default styles. It reports false, and writes nothing, for any other.
func (f *Fields) WriteUsual(h http.Header, r Report) bool {
	if f.written != 0 || r.Styles != Default || len(r.Policy.Names) != 1 || !r.Decision.Passes() || h[names[policyField]] != nil || h[names[stateField]] != nil {
		return false
	}
	s := r.Decision.Status(0)
	state := append(make([]byte, 0, 128), r.Policy.usualPrefix...)
	withRemaining := strconv.AppendInt(state, s.Remaining, 10)
	text := string(strconv.AppendInt(append(withRemaining, ";t="...), Seconds(s.Reset), 10))

	f.lines = []string{r.Policy.items, text, r.Policy.limits[0], text[len(state):len(withRemaining)], text[len(withRemaining)+len(";t="):]}
	f.written = 1<<len(f.lines) - 1
	for field := range f.lines {
		h[names[field]] = f.lines[field : field+1 : field+1]
	}
	return true
}

// compose returns the value of each field, or "" for one that is not sent.
func compose(reports []Report) (values [len(names)]string) {
	refusal := len(reports) > 0 && reports[len(reports)-1].refuses()
	var styles Styles
	var tightest decision.Standing
	var limit string
	state := make([]byte, 0, 128)

	for n, r := range reports {
		styles |= r.Styles
		listed := r.Styles&lists != 0 && !slices.ContainsFunc(reports[n+1:], r.isHiddenBy)
		if listed {
			if values[policyField] != "" {
				values[policyField] += ", "
			}
			values[policyField] += r.Policy.items
		}
		for i := range r.Decision.Rates() {
			s := r.Decision.Standing(i)
			if !refusal {
				s.Wait = 0
			} else if r.Decision.Passes() || s.Wait == 0 {
				continue // a refusal tells only of the rates that refuse
			}
			if r.Styles != 0 && (limit == "" || decision.Tighter(s, tightest)) {
				tightest, limit = s, r.Policy.limits[i]
			}
			if listed {
				state = appendItem(state, r.Policy.Names[i], s.Status, r.Styles)
			}
		}
	}
	if limit == "" || styles&^lists == 0 {
		values[stateField] = string(state)
		return values
	}

	// The numbers share the list's allocation.
	withRemaining := strconv.AppendInt(state, tightest.Remaining, 10)
	text := string(strconv.AppendInt(withRemaining, Seconds(tightest.Reset), 10))
	remaining, reset := text[len(state):len(withRemaining)], text[len(withRemaining):]
	values[stateField] = text[:len(state)]
	if styles&Draft6 != 0 {
		copy(values[draft6Fields:], []string{limit, remaining, reset})
	}
	if styles&XRateLimit != 0 {
		copy(values[xFields:], []string{limit, remaining, strconv.FormatInt(Seconds(time.Now().UnixMilli()+tightest.Reset), 10)})
	}
	return values
}

// appendItem can give both spellings, since each draft has clients ignore the other's.
func appendItem(list []byte, name string, s algorithms.Status, styles Styles) []byte {
	if len(list) > 0 {
		list = append(list, ", "...)
	}
	list = append(append(append(list, '"'), name...), '"')
	if styles&Draft10 != 0 {
		list = strconv.AppendInt(append(list, ";r="...), s.Remaining, 10)
		list = strconv.AppendInt(append(list, ";t="...), Seconds(s.Reset), 10)
	}
	if styles&Draft12 != 0 {
		list = strconv.AppendInt(append(list, ";a="...), s.Remaining, 10)
		list = strconv.AppendInt(append(list, ";w="...), Seconds(s.Reset), 10)
	}
	return list
}
