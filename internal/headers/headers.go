// Package headers writes the response fields that tell a client its quota.
package headers

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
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
	Draft12

	// lists are the styles of RateLimit and RateLimit-Policy.
	lists = Draft10 | Draft12

	Default = Draft10 | Draft6
)

// ParseStyles reads the names of styles, or off.
func ParseStyles(names []string) (Styles, error) {
	var styles Styles
	for _, name := range names {
		style, known := map[string]Styles{"off": 0, "draft-10": Draft10, "draft-12": Draft12, "draft-6": Draft6, "x-ratelimit": XRateLimit}[strings.ToLower(name)]
		switch {
		case !known:
			return 0, fmt.Errorf("%q is unknown; use off, or any of draft-12, draft-10, draft-6 and x-ratelimit", name)
		case style == 0 && len(names) > 1:
			return 0, fmt.Errorf("%q cannot go with other styles; keep one or the other", name)
		}
		styles |= style
	}
	return styles, nil
}

// Policy is the text about one plan that is the same in every response.
type Policy struct {
	Zone string

	// Names has each rate's name. Zone names need no escaping.
	Names []string

	limits []string
	items  string

	usualPrefix string // of the first rate's item in RateLimit
}

// NewPolicy returns the policy of the given limits.
func NewPolicy(limits *store.Limits) *Policy {
	p := &Policy{Zone: limits.Zone}
	var items []string
	for i := range limits.Rates() {
		w := limits.Rate(i)
		name, limit := limits.Zone, strconv.FormatInt(w.Limit, 10)
		if len(limits.Windows) > 1 || w.Size == store.Concurrent {
			name += "_" + rate.FormatSize(w.Size)
		}
		item := `"` + name + `";q=` + limit
		switch {
		case w.Size == store.Concurrent:
			item += `;qu="concurrent-requests"`
		case w.Size%1000 == 0: // the draft has no way to state a fraction
			item += ";w=" + strconv.FormatInt(w.Size/1000, 10)
		}
		p.Names, p.limits, items = append(p.Names, name), append(p.limits, limit), append(items, item)
	}
	p.items, p.usualPrefix = strings.Join(items, ", "), `"`+p.Names[0]+`";r=`
	return p
}

// Report is what one zone has to say about a request.
type Report struct {
	Styles   Styles
	Policy   *Policy
	Decision *decision.Decision
}

// isHiddenBy reports whether a later report has an item that draft-12 takes for one of r's.
func (r Report) isHiddenBy(later Report) bool {
	return (r.Styles|later.Styles)&Draft12 != 0 && later.Styles&lists != 0 && slices.ContainsFunc(r.Policy.Names, func(name string) bool {
		return slices.ContainsFunc(later.Policy.Names, func(other string) bool { return strings.EqualFold(name, other) })
	})
}

// refuses leaves out a missing key, which says nothing about any zone's quota.
func (r Report) refuses() bool { return !r.Decision.Passes() && r.Decision.Outcome != decision.Keyless }

// Seconds rounds milliseconds up, so that a client never comes back too soon.
func Seconds(millis int64) int64 { return (millis + 999) / 1000 }
