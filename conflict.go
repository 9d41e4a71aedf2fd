package slidingratelimit

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

// conflict says how two handlers with one zone name disagree, if they do.
func (d *definition) conflict(name string, earlier *definition) error {
	ours, theirs := d.terms(), earlier.terms()
	for i, term := range ours {
		if term.value == theirs[i].value {
			continue
		}
		values := fmt.Sprintf(" (%s there, %s here)", theirs[i].value, term.value)
		if term.private {
			values = ""
		}
		return &setting.Error{Option: cmp.Or(term.option, theirs[i].option), Err: fmt.Errorf("the zone %s is defined differently elsewhere%s; handlers that share a name may "+
			"differ only in cost, max_body, headers, response, status and jitter, so make them agree or rename one", name, values)}
	}
	return nil
}

// term is one option's meaning, whichever way it was spelled.
type term struct {
	option  string
	value   string
	private bool // too secret or too long to quote
}

// terms lists every option on which the handlers of a zone must agree.
func (d *definition) terms() []term {
	shown := func(option string, value any) term { return term{option: option, value: fmt.Sprint(value)} }
	var bans []string
	for _, millis := range d.Bans {
		bans = append(bans, rate.FormatDuration(millis))
	}
	return []term{
		shown("rates", rate.FormatAll(d.Rates)),
		shown("rate_from", fmt.Sprintf("%q", string(d.RateFrom))),
		shown("timezone", d.Calendar),
		shown("algorithm", d.Algorithm),
		shown("max_entries", d.MaxEntries),
		shown("key", d.Key),
		shown("ignore_case", d.Key.IgnoreCase),
		shown("ignore_accents", d.Key.IgnoreAccents),
		shown("on_missing_key", d.Key.OnMissing),
		shown("ipv4_prefix", d.Key.IPv4Prefix),
		shown("ipv6_prefix", d.Key.IPv6Prefix),
		shown("show_keys", d.Key.Show),
		shown("exempt", d.Exempt),
		shown("cost_header", fmt.Sprintf("%q", d.CostHeader)),
		shown("cost_body", d.CostBody),
		shown("count", fmt.Sprint(d.Count, d.Statuses)),
		shown("reserve", map[bool]string{false: "on", true: "off"}[d.NoReserve]),
		shown("reset_on", d.ResetOn),
		shown("ban", cmp.Or(strings.Join(bans, " "), rate.FormatDuration(0))),
		shown("max_wait", rate.FormatDuration(d.MaxWait)),
		shown("fair", d.FairText()),
		shown("weight", fmt.Sprint(d.Weight, d.WeightBy)),
		shown("mode", d.ModeText()),
		shown("memory", d.MaxBytes),
		shown("memory persist", d.persistText()),
		shown("on_error", d.OnError),
		shown("lease", d.Lease),
		{"plan", asJSON(d.Plans) + string(d.PlanBy), true},
		{d.storeName, d.storeName + asJSON(d.store), true},
	}
}

// asJSON encodes a config value. That cannot fail, since the value came from JSON.
func asJSON(value any) string {
	data, _ := json.Marshal(value)
	return string(data)
}
