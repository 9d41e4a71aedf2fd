package integration

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var fence = regexp.MustCompile("(?s)```(caddyfile|json)\n(.*?)```")

// pages returns the README, the changelog and the pages under docs.
func pages(t *testing.T) []string {
	found, err := filepath.Glob("../docs/*.md")
	if len(found) == 0 {
		t.Fatal("there are no pages: ", err)
	}
	return append(found, "../README.md", "../CHANGELOG.md")
}

// warningsOf returns what caddy validate would warn of, or fail with.
func warningsOf(t *testing.T, text string) ([]string, error) {
	f := &fixture{Fixture: &testcaddy.Fixture{TB: t, Dir: t.TempDir()}}
	config, err := testcaddy.AsConfig(text)
	if err == nil {
		err = testcaddy.ValidateWithLog(t, config, caddy.BaseLog{
			WriterRaw:  fmt.Appendf(nil, `{"output": "file", "filename": %q}`, filepath.Join(f.Dir, "log")),
			EncoderRaw: []byte(`{"format": "json"}`),
		})
	}
	if err != nil {
		return nil, err
	}
	return f.warnings(), nil
}

func TestEveryExampleLoadsWithNoWarning(t *testing.T) {
	examples := 0
	for _, page := range pages(t) {
		for _, match := range fence.FindAllStringSubmatch(readFile(t, page), -1) {
			example := strings.ReplaceAll(match[2], "/var/log/caddy", t.TempDir())
			if match[1] == "caddyfile" {
				example = testcaddy.AsCaddyfile(example)
			} else if !strings.Contains(example, `"handler"`) {
				continue // output, not config
			}
			examples++
			if warnings, err := warningsOf(t, example); err != nil {
				t.Errorf("%s: %v\n%s", page, err, example)
			} else if warnings != nil {
				t.Errorf("%s: %q of\n%s", page, warnings, example)
			}
		}
	}
	equal(t, "whether any example was found", examples > 0, true)
}

func TestTheExampleCaddyfile(t *testing.T) {
	example := readFile(t, "../example.Caddyfile")
	config, err := testcaddy.AsConfig(example)
	if err == nil {
		err = testcaddy.Validate(t, config)
	}
	if err != nil {
		t.Fatal(err)
	}
	equal(t, "zones in the file", strings.Count(string(config), `"zone"`), 5)

	f := newFixture(t)
	_, site, _ := strings.Cut(example, "http://localhost:8080 {")
	f.Load(strings.TrimSuffix(site, "}\n"))
	f.warns()
	f.Expect("200*3 429", "/")
	f.Expect("200*2 429", "/api/x", "X-Api-Key", "any")
	f.Expect("200*20 429", "/api/x", "X-Api-Key", "demo-pro")
	f.Expect("200*5", "/login", login("ada", "lovelace")...)
	f.Expect("401*5", "/login")
	f.Expect("401*3 429", "/login", login("ada", "wrong")...).Has("Retry-After", "900")
	f.posts("200*3 429", "/v1/chat/completions", `{"model": "small"}`)
	f.posts("200", "/v1/chat/completions", `{"model": "large"}`)
	f.Expect("200", "/reports/1").Has("RateLimit-Policy", `"reports";q=1;w=1`)
	if usage := f.Get("/api/usage", "X-Api-Key", "demo-pro").Body.String(); !strings.Contains(usage, `"window":"calendar-month","used":20,`) {
		t.Errorf("the usage is %s", usage)
	}
}

// exampleUnder returns the first config after a heading.
func exampleUnder(t *testing.T, page, heading string) string {
	_, section, found := strings.Cut(readFile(t, page), heading+"\n")
	if !found {
		t.Fatalf("%s has no %q", page, heading)
	}
	return fence.FindStringSubmatch(section)[2]
}

func TestTheComposeFilesNodesShareOneCount(t *testing.T) {
	example := readFile(t, "../contrib/docker/Caddyfile")
	if warnings, err := warningsOf(t, example); err != nil || warnings != nil {
		t.Fatal(warnings, err)
	}
	f := newFixture(t)
	parts := regexp.MustCompile(`(?s)sliding_ratelimit \{(.*?)\}.*:8080 \{(.*)\}`).FindStringSubmatch(example)
	f.Store = strings.ReplaceAll(parts[1], "redis:6379", testserver.StartRedis(t).KeepingKeys()+" {\ntimeout 20s\n}")
	f.Load(parts[2])
	f.Expect("200*2", "/")
	f.OnAnotherNode(parts[2])
	f.Expect("200 429", "/")
}

var (
	link        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\w -]`)
)

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	links := 0
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(readFile(t, page), -1) {
			links++
			target, anchor := filepath.Join(filepath.Dir(page), cmp.Or(match[1], filepath.Base(page))), match[2]
			isMeant := func(title []string) bool {
				return strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(title[1]), ""), " ", "-") == anchor
			}
			if _, err := os.Stat(target); err != nil || anchor != "" && !slices.ContainsFunc(heading.FindAllStringSubmatch(readFile(t, target), -1), isMeant) {
				t.Errorf("%s: %s leads nowhere", page, match[0])
			}
		}
	}
	equal(t, "whether any link was found", links > 0, true)
}

func TestTheReadmesLoginLimitsAnyBackend(t *testing.T) {
	_, section, _ := strings.Cut(readFile(t, "../README.md"), "(docs/logins.md).**")
	f := newFixture(t)
	f.Load(f.deploy("index.php") + "try_files {path} /index.php\n" + fence.FindStringSubmatch(section)[2])
	f.warns()
	for _, path := range []string{"/login", "/login/", "/LOGIN", "//login", "/index.php/login", "/accounts/login/", "/login.json"} {
		f.admin("login/reset", `{"key": "192.0.2.1"}`)
		f.posts("200*20 429", path, "username=ada")
		f.Expect("200", path)
	}
}

func TestTheReferencesOrder(t *testing.T) {
	f := newFixture(t)
	f.Load(f.deploy("index.php") + exampleUnder(t, "../docs/reference.md", "## Order"))
	f.Expect("200*5 429", "/login")
}

func TestTheFail2banLogHasEveryBanAndTakesNothingFromTheMainLog(t *testing.T) {
	f := newFixture(t)
	global := strings.ReplaceAll(exampleUnder(t, "../docs/operating.md", "## fail2ban"), "/var/log/caddy", f.Dir)
	f.Options = strings.TrimSuffix(strings.TrimPrefix(global, "{"), "}\n")
	f.Load("log\n" + zoneOf("z", "1/1m", "ban 1h") + zoneOf("down", "/down 1/1m", "redis "+testserver.Address(testserver.Port(t))))
	for i := range 30 {
		f.Expect("200 429", "/", "from", fmt.Sprint("203.0.113.", i))
	}
	f.Get("/down")
	testserver.Eventually(t, "the main log to say that the store is down", func() error {
		if f.Logged("store down") == 0 {
			return errors.New("no such line")
		}
		return nil
	})

	watched := readFile(t, filepath.Join(f.Dir, "limiter.log"))
	equal(t, "bans", strings.Count(watched, `"key banned"`), 30)
	equal(t, "lines of the access log", strings.Count(watched, "handled request"), 0)
}
