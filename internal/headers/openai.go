package headers

import (
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
)

// OpenAI is the rate limit fields of OpenAI's API, which tell of the tightest window of requests, and of tokens.
type OpenAI struct{ requests, tokens *window }

type window struct {
	decision.Standing
	limit int64
}

// Add takes one zone's decision.
func (o *OpenAI) Add(d *decision.Decision, countsTokens bool) {
	tightest := &o.requests
	if countsTokens {
		tightest = &o.tokens
	}
	for i, w := range d.Limits.Windows {
		if s := d.Standing(i); *tightest == nil || decision.Tighter(s, (*tightest).Standing) {
			*tightest = &window{s, w.Limit}
		}
	}
}

// Write replaces all such fields.
func (o *OpenAI) Write(h http.Header) {
	const limit, remaining, reset = "X-Ratelimit-Limit-", "X-Ratelimit-Remaining-", "X-Ratelimit-Reset-"
	maps.DeleteFunc(h, func(name string, _ []string) bool {
		return strings.HasPrefix(name, limit) || strings.HasPrefix(name, remaining) || strings.HasPrefix(name, reset)
	})
	for unit, s := range map[string]*window{"Requests": o.requests, "Tokens": o.tokens} {
		if s != nil {
			h.Set(limit+unit, strconv.FormatInt(s.limit, 10))
			h.Set(remaining+unit, strconv.FormatInt(s.Remaining, 10))
			h.Set(reset+unit, (time.Duration(s.Reset) * time.Millisecond).String())
		}
	}
}
