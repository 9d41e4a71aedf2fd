package zone

import (
	"strings"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

// Lookup reads the placeholder of cost, plan, rate_from, weight or mode, and warns of its pitfalls.
type Lookup struct {
	placeholder key.Placeholder
	warnUnknown func()
}

// NewLookup returns nil if there is no placeholder.
func (z *Zone) NewLookup(option string, p key.Placeholder) *Lookup {
	reads := option + " reads " + p.String()
	switch {
	case p == "":
		return nil
	case p.Misspelling() != "":
		z.WarnOnce(reads + ", " + p.Misspelling())
	case strings.HasPrefix(string(p), "http.response."):
		z.WarnOnce(reads + " before there is a response; for a cost that the response states, use cost_header")
	}
	return &Lookup{p, sync.OnceFunc(func() {
		z.Logger.Warn(reads + ", which is unknown when the limiter runs; if authentication sets it, put that and then sliding_ratelimit inside route { }")
	})}
}

// Value returns the placeholder's value for a request.
func (l *Lookup) Value(from key.Values) string {
	value, known := from.GetString(string(l.placeholder))
	if !known {
		l.warnUnknown()
	}
	return value
}

// WarnOnce is for a warning that several of the zone's handlers may give.
func (z *Zone) WarnOnce(message string) {
	if _, given := z.warned.LoadOrStore(message, nil); !given {
		z.Logger.Warn(message)
	}
}

// warningThrottle bounds a warning of values that cannot be used, since clients may bring them.
type warningThrottle struct{ next atomic.Int64 }

// warnEvery is in milliseconds.
const warnEvery = 60_000

func (t *warningThrottle) isDue(now int64) bool {
	next := t.next.Load()
	return now >= next && t.next.CompareAndSwap(next, now+warnEvery)
}
