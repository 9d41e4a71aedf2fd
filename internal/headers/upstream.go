package headers

import (
	"net/http"
	"strconv"
	"strings"
)

// This file is the fields that take one value, where an upstream has a limiter too.

// upstream has the upstream's value of each field, or "".
type upstream [len(names)]string

// A style's fields are its limit, and then these.
const (
	remainingOffset = 1
	resetOffset     = 2
)

// NoteUpstream remembers what an upstream has added to the single-valued fields, before Write replaces it.
func (f *Fields) NoteUpstream(h http.Header) {
	if f.upstream != nil {
		return
	}
	for field := draft6Fields; field < len(names); field++ {
		ours := f.line(field)
		if ours == "" {
			continue
		}
		if lines := h[names[field]]; len(lines) > 1 || len(lines) == 1 && lines[0] != ours {
			if f.upstream == nil {
				f.upstream = new(upstream)
			}
			f.upstream[field] = lines[len(lines)-1]
		}
	}
}

// KeepTighter leaves each style's fields to whichever limiter lets fewer requests pass.
func (f *Fields) KeepTighter(h http.Header) {
	if f.upstream == nil {
		return
	}
	for first := draft6Fields; first < len(names); first += styleFields {
		if f.line(first) == "" {
			continue
		}
		value := f.line
		if f.upstreamIsTighter(first) {
			value = func(field int) string { return f.upstream[field] }
		}
		for field := first; field < first+styleFields; field++ {
			h[names[field]] = []string{value(field)}
			if value(field) == "" {
				delete(h, names[field])
			}
		}
	}
}

func (f *Fields) upstreamIsTighter(first int) bool {
	both := func(field int) (theirs, ours float64, ok bool) {
		theirs, err := strconv.ParseFloat(strings.TrimSpace(f.upstream[field]), 64) // some APIs send 0.0
		ours, _ = strconv.ParseFloat(f.line(field), 64)
		return theirs, ours, err == nil && theirs >= 0
	}
	if theirs, ours, ok := both(first + remainingOffset); !ok || theirs != ours {
		return ok && theirs < ours
	}
	theirs, ours, ok := both(first + resetOffset)
	return ok && theirs > ours
}
