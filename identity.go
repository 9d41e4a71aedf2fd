package slidingratelimit

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// derivedName names a zone by what defines it apart from limits and secrets,
// so that it keeps its counts when those change. Stored keys carry the name, so
// what goes into it is a stored format.
func derivedName(r *rules, matcher string) string {
	definition := fmt.Appendf(nil, "%s\n%s\n%s\n", matcher, r.key, r.algorithm)
	for _, w := range r.windows {
		definition = fmt.Appendf(definition, "%d\n", w.Size)
	}
	sum := sha256.Sum256(definition)
	return fmt.Sprintf("auto_%x", sum[:4])
}

// conflict says how two handlers with one zone name disagree, if they do.
func (r *rules) conflict(name string, earlier *rules) error {
	ours, theirs := r.terms(), earlier.terms()
	for i, term := range ours {
		if term.value == theirs[i].value {
			continue
		}
		values := fmt.Sprintf(" (%s there, %s here)", theirs[i].value, term.value)
		if term.private {
			values = ""
		}
		return &optionError{term.option, fmt.Errorf("the zone %s is defined differently elsewhere%s; handlers that share a name may "+
			"differ only in cost, headers, response, status and jitter, so make them agree or rename one", name, values)}
	}
	return nil
}

// term is one option's meaning, whichever way it was spelled.
type term struct {
	option  string
	value   string
	private bool // too secret or too long to quote
}

func (r *rules) terms() []term {
	shown := func(option string, value any) term { return term{option: option, value: fmt.Sprint(value)} }
	return []term{
		shown("rates", rate.FormatAll(r.windows)),
		shown("algorithm", r.algorithm),
		shown("max_entries", r.maxEntries),
		shown("key", r.key),
		shown("on_missing_key", r.key.OnMissing),
		shown("ipv4_prefix", r.key.IPv4Prefix),
		shown("ipv6_prefix", r.key.IPv6Prefix),
		shown("show_keys", r.key.Show),
		shown("exempt", r.exempt),
		shown("cost_header", fmt.Sprintf("%q", r.costHeader)),
		shown("count", fmt.Sprint(r.count, r.statuses)),
		shown("ban", rate.FormatDuration(r.ban)),
		shown("mode", r.modeText()),
		shown("memory", r.maxBytes),
		shown("on_error", r.onError),
		{"plan", asJSON(r.plans) + string(r.planBy), true},
		{"redis", asJSON(r.redis), true},
		{"postgres", asJSON(r.postgres), true},
	}
}

func (r *rules) modeText() string {
	switch {
	case r.modeBy != "":
		return r.modeBy.String()
	case r.observe:
		return "observe"
	}
	return "enforce"
}

// asJSON is for config, which came from JSON and so can go back to it.
func asJSON(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}
