package integration

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func persisting(directory, name, rates string, options ...string) string {
	return zoneOf(name, rates, append(options, "memory {\npersist "+directory+"\n}")...)
}

func filesIn(directory string) (names []string) {
	entries, _ := os.ReadDir(directory)
	for _, entry := range entries {
		if entry.Name() != ".lock" {
			names = append(names, entry.Name())
		}
	}
	return names
}

func TestUsageAndBansSurviveARestart(t *testing.T) {
	for algorithm, remaining := range map[string]string{"log": `"api";r=1;t=3540`, "counter": `"api";r=1;t=4440`} {
		t.Run(algorithm, func(t *testing.T) {
			f := newFixture(t)
			t.Setenv("XDG_DATA_HOME", f.Dir)
			site := persisting("", "api", "5/1h", "ban 2h", "algorithm "+algorithm)
			f.Load(site)
			f.Expect("200*3", "/")
			f.Expect("200*5 429", "/", "from", "192.0.2.2")
			f.Stop()
			equal(t, "the files", filesIn(filepath.Join(f.Dir, "caddy", "sliding_ratelimit")), []string{"api." + algorithm + ".counts"})

			f.At(time.Minute)
			f.Load(site)
			f.Expect("200", "/").Has("RateLimit", remaining)
			f.Expect("429", "/", "from", "192.0.2.2").Has("Retry-After", "7140")
			equal(t, "complaints", f.Logged("counts cannot"), 0)
		})
	}
}

func TestAReloadNeverBringsOldCountsBack(t *testing.T) {
	f := newFixture(t)
	first, second := filepath.Join(f.Dir, "first"), filepath.Join(f.Dir, "second")
	t.Setenv("SRL_DIRECTORY", second)
	f.Load(persisting(first, "api", "9/1h"))
	f.Expect("200*2", "/")
	f.Load(zoneOf("api", "9/1h"))
	f.Expect("200*2", "/")
	f.Load(persisting(first, "api", "9/1h"))
	f.Expect("200", "/").Has("RateLimit-Remaining", "4")
	f.Load(persisting("{env.SRL_DIRECTORY}", "api", "9/1h"))
	f.Expect("200", "/")

	// A zone that is removed, and comes back, is restarted.
	f.Load("respond 200")
	f.Load(persisting(second, "api", "9/1h"))
	f.Expect("200", "/").Has("RateLimit-Remaining", "2")
}

func TestAFallbackPersistsToo(t *testing.T) {
	f := newFixture(t)
	site := persisting(f.Dir, "api", "2/1h", "redis "+testserver.Address(testserver.Port(t)))
	f.Load(site)
	f.Expect("200*2", "/")
	f.Stop()
	f.Load(site)
	f.Expect("429", "/")
}

func TestAConfigThatNeverServesWritesNothing(t *testing.T) {
	f := newFixture(t)
	directory := t.TempDir()
	if err := os.WriteFile(filepath.Join(directory, "damaged.log.counts"), []byte("SRL"), 0o600); err != nil {
		t.Fatal(err)
	}
	site := persisting(directory, "damaged", "1/1m") + persisting(filepath.Join(directory, "new"), "fresh", "1/1m")
	if err := testcaddy.Validate(t, f.Adapt(f.Site("", site))); err != nil {
		t.Fatal(err)
	}

	taken, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = taken.Close() }()
	// Apps start in any order, and this config fails only when its HTTP app does.
	for range 10 {
		err := caddy.Load(f.Adapt(fmt.Sprintf("http://:%d {\n%s}", taken.Addr().(*net.TCPAddr).Port, site)), true)
		equal(t, "whether the port was in use", err != nil && strings.Contains(err.Error(), "in use"), true)
	}
	equal(t, "the files", filesIn(directory), []string{"damaged.log.counts"})
}

func TestBansAndGrantsSurviveARestart(t *testing.T) {
	f := newFixture(t)
	directory := filepath.Join(f.Dir, "saved") // it must outlast the last config, which saves as it stops
	site := persisting(directory, "api", "1/1h", "ban 3h")
	f.Load(site)
	f.operate("api/grant", `"rates": ["3/1h"], "for": "1h"`)
	f.admin("api/ban", `{"ip": "192.0.2.2", "for": "2h"}`)
	testserver.Eventually(t, "the changes to be saved at once", func() error {
		saved, _ := os.ReadFile(filepath.Join(directory, "api.overrides"))
		return map[bool]error{false: os.ErrNotExist}[strings.Contains(string(saved), "192.0.2.2")]
	})
	f.Expect("200 429", "/", "from", "192.0.2.3")
	f.Stop()
	equal(t, "the files", filesIn(directory), []string{"api.log.counts", "api.overrides"})

	f.At(time.Minute)
	f.Load(site)
	f.Expect("200*3", "/")
	f.Expect("429", "/", "from", "192.0.2.2").Has("Retry-After", "7140")
	equal(t, "whether the automatic ban has its address", strings.Contains(f.admin("api/bans", ""), "192.0.2.3"), true)
	f.Stop()

	if err := os.Truncate(filepath.Join(directory, "api.overrides"), 20); err != nil {
		t.Fatal(err)
	}
	f.Load(site)
	f.Expect("200", "/", "from", "192.0.2.2")
	f.standing("api", "3")
	equal(t, "warnings", f.Logged("saved bans and grants cannot be loaded"), 1)
}
