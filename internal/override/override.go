// Package override keeps operators' bans and grants.
//
// They are few, so each node holds all of a zone's in a Table, and a request looks its key
// up in memory. With a shared store the Table is a copy, which the node checks against a
// small index about once a second, and only while it is deciding.
package override

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Max is how many bans and grants a zone may have together.
const Max = 10_000

// ErrFull is the error of a ban or a grant beyond Max.
var ErrFull = fmt.Errorf("the zone would have over %d bans and grants, which is the most; unban or revoke some", Max)

// Override is what operators have done to one key. Its JSON is a stored format, and it never changes.
type Override struct {
	Address netip.Prefix `json:"address,omitzero"` // set if the key stands for an address or a range
	Ban     *Term        `json:"ban,omitempty"`
	Grant   *Grant       `json:"grant,omitempty"`

	// Pardon keeps an automatic ban from starting, until the key has been admitted again.
	Pardon *Term `json:"pardon,omitempty"`
}

// Term is how long a ban or a grant lasts, and why.
type Term struct {
	Ends   int64  `json:"ends"` // in Unix milliseconds, on the store's clock
	Reason string `json:"reason,omitempty"`
}

// Grant is rates that come before a key's own. With none, the key is unlimited.
type Grant struct {
	Term
	Rates Rates `json:"rates,omitempty"`
}

// Rates are sorted, and stored as people write them.
type Rates []algorithms.Window

// MarshalText implements encoding.TextMarshaler.
func (r Rates) MarshalText() ([]byte, error) {
	return []byte(rate.FormatList(r)), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Rates) UnmarshalText(text []byte) (err error) {
	*r, err = rate.ParseList(string(text))
	return err
}

// InForce is an override as it stands at one time. The zero value is none.
type InForce struct {
	Override
	now int64
}

// at leaves out what has ended.
func (o Override) at(now int64) InForce {
	if o.Ban != nil && o.Ban.Ends <= now {
		o.Ban = nil
	}
	if o.Grant != nil && o.Grant.Ends <= now {
		o.Grant = nil
	}
	if o.Pardon != nil && o.Pardon.Ends <= now {
		o.Pardon = nil
	}
	return InForce{o, now}
}

// Left returns how many milliseconds are left of the ban or the grant's term, or 0 for nil.
func (f InForce) Left(t *Term) int64 {
	if t == nil {
		return 0
	}
	return t.Ends - f.now
}

// Any reports whether there is a ban, a grant or a pardon.
func (o Override) Any() bool { return o.Ban != nil || o.Grant != nil || o.Pardon != nil }

func (o Override) count() (n int) {
	if o.Ban != nil {
		n++
	}
	if o.Grant != nil {
		n++
	}
	return n
}

func (o Override) ends() (ends int64) {
	if o.Ban != nil {
		ends = o.Ban.Ends
	}
	if o.Grant != nil {
		ends = max(ends, o.Grant.Ends)
	}
	if o.Pardon != nil {
		ends = max(ends, o.Pardon.Ends)
	}
	return ends
}

// SameRates reports whether two grants, which may be nil, hold a key to the same rates.
func (g *Grant) SameRates(other *Grant) bool {
	return g == other || g != nil && other != nil && slices.Equal(g.Rates, other.Rates)
}

// Over returns the granted rates, plus the key's own rates for other window sizes. Beyond
// MaxWindows it drops the shortest own rates, since a long window would miss the usage for longer.
func (r Rates) Over(own []algorithms.Window) []algorithms.Window {
	merged := append(make([]algorithms.Window, 0, store.MaxWindows), r...)
	for _, w := range slices.Backward(own) {
		if len(merged) < store.MaxWindows && !slices.ContainsFunc(r, func(granted algorithms.Window) bool { return granted.Size == w.Size }) {
			merged = append(merged, w)
		}
	}
	slices.SortFunc(merged, func(a, b algorithms.Window) int { return cmp.Compare(a.Size, b.Size) })
	return merged
}
