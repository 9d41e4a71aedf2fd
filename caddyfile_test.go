package slidingratelimit

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

var update = flag.Bool("update", false, "rewrite the results in testdata")

// caddysWrapping is what Caddy puts before the module's own message.
var caddysWrapping = regexp.MustCompile(`^(?s).*(for 'sliding_ratelimit(_usage)?'|provision http.handlers.sliding_ratelimit(_usage)?|config: http.handlers.sliding_ratelimit): `)

// outcomeOf loads a config, and returns the error or else each limiter's JSON.
func outcomeOf(t *testing.T, text string) string {
	config, err := testcaddy.AsConfig(text)
	if err == nil {
		err = testcaddy.Validate(t, config)
	}
	if err != nil {
		return "error: " + caddysWrapping.ReplaceAllString(err.Error(), "") + "\n"
	}
	var tree any
	_ = json.Unmarshal(config, &tree)
	return strings.Join(limitersIn(tree), "")
}

func limitersIn(tree any) (found []string) {
	switch node := tree.(type) {
	case []any:
		for _, child := range node {
			found = append(found, limitersIn(child)...)
		}
	case map[string]any:
		switch node["handler"] {
		case moduleName:
			delete(node, "handler")
			fallthrough
		case usageName:
			return []string{asJSON(node) + "\n"}
		}
		for _, name := range slices.Sorted(maps.Keys(node)) {
			found = append(found, limitersIn(node[name])...)
		}
	}
	return found
}

// Each case in testdata is "=== name", a config, "---", and its outcome.
func TestGoldenConfigs(t *testing.T) {
	t.Setenv("SRL_ADDRESS", "redis://:hunter2@localhost:6379")
	t.Setenv("SRL_BAD_ADDRESS", "redis://:hunter2@localhost:port")
	files, err := filepath.Glob("testdata/*.txt")
	if len(files) == 0 {
		t.Fatal("there are no golden files: ", err)
	}
	for _, file := range files {
		content, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		var updated strings.Builder
		sections := strings.Split("\n"+string(content), "\n=== ")[1:]
		if len(sections) == 0 {
			t.Errorf("%s has no case", file)
		}
		for _, section := range sections {
			name, rest, _ := strings.Cut(section, "\n")
			config, want, _ := strings.Cut(rest, "---")
			t.Run(filepath.Base(file)+"/"+name, func(t *testing.T) {
				whole := config
				if !strings.HasPrefix(config, `{"`) {
					whole = testcaddy.AsCaddyfile(config)
					if windows := "\ufeff" + strings.ReplaceAll(whole, "\n", "\r\n"); outcomeOf(t, windows) != outcomeOf(t, whole) {
						t.Errorf("with CRLF and a byte-order mark:\n%s", outcomeOf(t, windows))
					}
				}
				got := outcomeOf(t, whole)
				fmt.Fprintf(&updated, "=== %s\n%s---\n%s\n", name, config, got)
				if strings.TrimSpace(got) != strings.TrimSpace(want) && !*update {
					t.Errorf("got\n%swant%s", got, want)
				}
				if failed := strings.HasPrefix(got, "error: "); failed != strings.Contains(file, "mistakes") || failed && strings.Contains(got, "hunter2") {
					t.Errorf("unfit for this file, or holds a password: %s", got)
				}
			})
		}
		if *update {
			if err := os.WriteFile(file, []byte(strings.TrimSuffix(updated.String(), "\n")), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestTenThousandPlansAreTheMost(t *testing.T) {
	for plans, want := range map[int]string{maxPlans: "<nil>", maxPlans + 1: "plan: 10001 plans are too many; the most is 10000, at Testfile:2"} {
		var text strings.Builder
		for i := range plans {
			fmt.Fprintf(&text, "p%d %[1]d/1m\n", i)
		}
		err := new(Handler).UnmarshalCaddyfile(caddyfile.NewTestDispenser("sliding_ratelimit 1/1m {\nplan {vars.plan} {\n" + text.String() + "}\n}"))
		testcaddy.Equal(t, "the error", fmt.Sprint(err), want)
	}
}
