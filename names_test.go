package slidingratelimit

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

// zonesOf returns the zones of a Caddyfile in the order of its JSON, or else its error.
func zonesOf(t *testing.T, text string) (zones []string, refusal string) {
	outcome := outcomeOf(t, text)
	if strings.HasPrefix(outcome, "error: ") {
		return nil, outcome
	}
	for line := range strings.Lines(outcome) {
		var h Handler
		if err := json.Unmarshal([]byte(line), &h); err != nil {
			t.Fatal(err)
		}
		zones = append(zones, h.Zone)
	}
	return zones, ""
}

// The names are those that these limiters had before they needed any.
func TestFollowingTheErrorsLeavesEveryLimiterItsName(t *testing.T) {
	lines := strings.Split(`(quota) {
		sliding_ratelimit 5/1m {
			plan {vars.plan} {
				pro 9/30d
			}
		}
	}
:8081 {
		import quota
	}
	:8082 {
		sliding_ratelimit 5/1m
	}
	:8083 {
		sliding_ratelimit 5/1m {
			plan {vars.plan} {
				pro 9/calendar-month
			}
		}
	}
	:8084 {
		import quota
	}
	:8085 {
		sliding_ratelimit 6/1m {
			plan {vars.plan} {
				pro 9/2d
			}
		}
		sliding_ratelimit 7/1m
	}`, "\n")
	advice := regexp.MustCompile("`((zone|import) [^`]+)`[^`]*? at Caddyfile:([0-9]+)")
	for range 3 {
		_, refusal := zonesOf(t, strings.Join(lines, "\n"))
		if !advice.MatchString(refusal) {
			t.Fatalf("there is no advice in %q", refusal)
		}
		// The advice gives the lines as they are now, so they are split anew only afterwards.
		for _, match := range advice.FindAllStringSubmatch(refusal, -1) {
			if n, _ := strconv.Atoi(match[3]); match[2] == "zone" {
				lines[n-1] += "\n" + match[1]
			} else {
				lines[n-1] = match[1]
			}
		}
		lines = strings.Split(strings.Join(lines, "\n"), "\n")
	}
	zones, refusal := zonesOf(t, strings.Join(lines, "\n"))
	testcaddy.Equal(t, "the error", refusal, "")
	testcaddy.Equal(t, "the zones", strings.ReplaceAll(strings.Join(zones, " "), "auto_fcf833e6", "x"), "x x_2 x_3 x_4 x_5 x_6")
}

func TestALimiterInAnImportedFileIsToldItsNames(t *testing.T) {
	file := filepath.Join(t.TempDir(), "quota")
	write := func(options string) {
		if err := os.WriteFile(file, []byte("sliding_ratelimit 5/30d {\n"+options+"\n}\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	site := func(port int, args string) string { return fmt.Sprintf(":%d {\nimport %q %s\n}\n", port, file, args) }
	expect := func(text, want string) {
		t.Helper()
		if _, refusal := zonesOf(t, text); !strings.Contains(refusal, want) {
			t.Errorf("got %q; want %q in it", refusal, want)
		}
	}
	write("")
	expect(site(8081, ""), "add `zone auto_e5b5a7b7` to the limiter at "+file+":1")
	expect(site(8081, "")+site(8082, ""), "add `zone {args[0]}` to the limiter at "+file+
		":1, and write `import ... auto_e5b5a7b7` at Caddyfile:2, `import ... auto_e5b5a7b7_2` at Caddyfile:5")

	write("zone {args[0]}")
	zones, _ := zonesOf(t, site(8081, "auto_e5b5a7b7")+site(8082, "auto_e5b5a7b7_2"))
	testcaddy.Equal(t, "the zones", zones, []string{"auto_e5b5a7b7", "auto_e5b5a7b7_2"})
}

func TestJSONHandlersAreNeverToldATakenName(t *testing.T) {
	route := func(i int) string {
		return fmt.Sprintf(`{"match": [{"not": [{"path": ["/%d"]}]}], "handle": [{"handler": "sliding_ratelimit", "limit": 5, "window": "30d"<%[1]d>}]}`, i)
	}
	// Caddy provisions a server's routes in order, but servers and named routes in any.
	for name, c := range map[string]struct {
		servers, place string
		inOrder        bool
	}{
		"routes":       {`"s": {"routes": [` + route(0) + "," + route(1) + "," + route(2) + `]}`, `route (\d)`, true},
		"servers":      {`"s0": {"routes": [` + route(0) + `]}, "s1": {"routes": [` + route(1) + `]}, "s2": {"routes": [` + route(2) + `]}`, `server s(\d)`, false},
		"named routes": {`"s": {"named_routes": {"r0": ` + route(0) + `, "r1": ` + route(1) + `, "r2": ` + route(2) + `}}`, `\br(\d)\b`, false},
	} {
		t.Run(name, func(t *testing.T) {
			for range 10 {
				config := `{"apps": {"http": {"servers": {` + c.servers + `}}}}`
				validate := func() error {
					return testcaddy.Validate(t, regexp.MustCompile(`<\d>`).ReplaceAll([]byte(config), nil))
				}
				for i, number := range []string{"", "_2", "_3"} {
					refusal, want := fmt.Sprint(validate()), `"zone": "auto_75b0991c`+number+`"`
					place := regexp.MustCompile(c.place).FindStringSubmatch(refusal)
					if place == nil || !strings.Contains(refusal, want) || c.inOrder && place[1] != strconv.Itoa(i) {
						t.Fatalf("error %d is %s; want %s in it", i+1, refusal, want)
					}
					config = strings.Replace(config, "<"+place[1]+">", ", "+want, 1)
				}
				testcaddy.Equal(t, "the last error", validate(), nil)
			}
		})
	}
}
