package slidingratelimit

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

// A new field of Handler fails this test until it is listed here, and one that
// belongs to the zone fails it until terms has it.
func TestHandlersOfOneZoneMustAgreeOnAllButTheirOwnOptions(t *testing.T) {
	const base = `{"zone": "z", "limit": 5, "window": "1m", "count": "status", "count_status": [401],
		"plan": "{vars.a}", "plans": {"pro": {"unlimited": true}}}`
	own := map[string]string{
		"zone": `"other"`, "cost": `2`, "headers": `["off"]`, "response": `"problem"`, "status": `503`, "jitter": `0.5`, "max_body": `2048`,
	}
	common := map[string]string{
		"limit": `6`, "window": `"1h"`, "rates": `[{"limit": 1, "window": "1s"}]`, "algorithm": `"counter"`, "max_entries": `9`,
		"key": `"global"`, "on_missing_key": `"skip"`, "ipv4_prefix": `24`, "ipv6_prefix": `48`, "exempt": `["10.0.0.1"]`, "show_keys": `true`,
		"plan": `"{vars.b}"`, "plans": `{"staff": {"unlimited": true}}`, "cost_header": `"X-Cost"`,
		"count": `"attempts", "count_status": null`, "count_status": `[403]`, "reserve": `false`, "ban": `"1h"`, "mode": `"observe"`,
		"memory": `{"max_size": 8192}`, "redis": `{"addresses": ["localhost:1"]}`, "postgres": `{"url": "postgres://localhost:1"}`, "on_error": `"deny"`,
		"lease": `true`, "max_wait": `"1s"`, "rate_from": `"{vars.rates}"`, "timezone": `"Asia/Tokyo"`,
		"fair": `"visitors"`, "weight": `2`, "ignore_case": `true`, "ignore_accents": `true`, "cost_body": `["llm"]`, "reset_on": `[2]`, "repeat_bans": `["1d"]`,
	}
	// Some options do not go with the base as it is.
	prepared := map[string]string{
		"lease": `"count": "passed", "count_status": null`, "timezone": `"window": "calendar-day"`,
		"weight": `"fair": "{host}"`, "fair": `"key": "{host}", "max_wait": "1s"`, "ignore_case": `"key": "{body.a}"`, "ignore_accents": `"key": "{body.a}"`, "max_body": `"key": "{body.a}"`, "repeat_bans": `"ban": "1h"`,
	}
	define := func(name, change string) *definition {
		var h Handler
		err := errors.Join(json.Unmarshal([]byte(base), &h), json.Unmarshal([]byte("{"+prepared[name]+"}"), &h), json.Unmarshal([]byte("{"+change+"}"), &h))
		d, _, mistake := h.resolve()
		if err != nil || mistake != nil {
			t.Fatal(change, err, mistake)
		}
		return d
	}

	for field := range reflect.TypeFor[Handler]().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		value := own[name] + common[name]
		if !field.IsExported() {
			continue
		}
		if value == "" {
			t.Errorf("%s is listed neither as the handler's own nor as common to the zone", name)
			continue
		}
		changed := define(name, `"`+name+`": `+value)
		for _, err := range []error{changed.conflict("z", define(name, "")), define(name, "").conflict("z", changed)} {
			mistake, conflicts := errors.AsType[*setting.Error](err)
			if conflicts != (common[name] != "") || conflicts && mistake.Option == "" {
				t.Errorf("handlers that differ in %s: got %v", name, err)
			}
		}
	}
}
