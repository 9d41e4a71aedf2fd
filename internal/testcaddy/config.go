package testcaddy

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
)

// AsCaddyfile completes an example that is only a site's directives.
func AsCaddyfile(text string) string {
	if regexp.MustCompile(`(?m)^(\{|\(.*|\S*(:\d+|\.com|localhost) \{)$`).MatchString(text) {
		return text
	}
	return ":8080 {\n" + text + "}\n"
}

// AsConfig adapts a Caddyfile, or puts JSON handlers into a whole config.
func AsConfig(text string) ([]byte, error) {
	if strings.HasPrefix(strings.Join(strings.Fields(text), ""), `{"`) {
		return []byte(`{"apps": {"http": {"servers": {"srv0": {"listen": [":8080"], "routes": [{"handle": [` + text + `]}]}}}}}`), nil
	}
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), map[string]any{"filename": "Caddyfile"})
	return config, err
}

// Validate does what caddy validate does, and logs only errors.
func Validate(t *testing.T, config []byte) error {
	return ValidateWithLog(t, config, caddy.BaseLog{Level: "error"})
}

// ValidateWithLog is Validate with the given log.
func ValidateWithLog(t *testing.T, config []byte, log caddy.BaseLog) error {
	var parsed caddy.Config
	if err := json.Unmarshal(config, &parsed); err != nil {
		t.Fatal(err)
	}
	parsed.StorageRaw = json.RawMessage(fmt.Sprintf(`{"module": "file_system", "root": %q}`, t.TempDir()))
	parsed.Logging = &caddy.Logging{Logs: map[string]*caddy.CustomLog{"default": {BaseLog: log}}}
	return caddy.Validate(&parsed)
}
