package integration

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// released holds what that release's binary left in each store while it served site.txt. Never rewrite it.
//
// ada had made three requests to /api and four to /counter, and had a grant. guesser was in a
// first ban, and 192.0.2.2 in an operator's. In the shared stores, a login and a stream of ada's were running.
const released = "testdata/release-fc10425/"

func TestWhatAReleaseStoredOpensWhole(t *testing.T) {
	for name, c := range map[string]struct {
		storedAt int64
		fill     func(t *testing.T, f *fixture) (store string)
	}{
		"files": {1_798_575_781_567, func(t *testing.T, f *fixture) string {
			if err := os.CopyFS(f.Saved(), os.DirFS(released+"files")); err != nil {
				t.Fatal(err)
			}
			return ""
		}},
		"redis": {1_798_575_782_702, func(t *testing.T, _ *fixture) string {
			server, prefix := testserver.SharedRedis(t), testserver.Namespace()
			for line := range strings.Lines(readFile(t, released+"redis.txt")) {
				key, quoted, _ := strings.Cut(strings.TrimSpace(line), " ")
				value, err := strconv.Unquote(quoted)
				if err != nil {
					t.Fatal(err)
				}
				server.Do("set", prefix+strings.TrimPrefix(key, "srl"), value, "ex", 3600)
			}
			return fmt.Sprintf("redis %s {\nprefix %s\ntimeout 20s\n}", server.KeepingKeys(), prefix)
		}},
		"postgres": {1_798_575_791_435, func(t *testing.T, _ *fixture) string {
			server, table := testserver.SharedPostgres(t), testserver.Namespace()
			server.Query(strings.NewReplacer("TABLE sliding_ratelimit", "TABLE "+table, "INTO sliding_ratelimit", "INTO "+table).Replace(readFile(t, released+"postgres.sql")))
			return fmt.Sprintf("postgres %s {\ntable %s\ntimeout 20s\n}", server.URL, table)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f, then := newFixture(t), time.UnixMilli(c.storedAt).Sub(testcaddy.Epoch)
			defer f.Stop()
			f.At(then)
			f.Store = c.fill(t, f)
			f.Load(readFile(t, released+"site.txt") + "respond /login 401")

			f.Expect("200", "/api", "X-Key", "ada").Has("RateLimit-Limit", "70", "RateLimit-Remaining", "66")
			equal(t, "whether the month is whole", strings.Contains(f.admin("api/inspect", `{"key": "ada"}`), `"window":"calendar-month","used":4,`), true)
			f.Expect("200", "/counter", "X-Key", "ada").Has("RateLimit-Remaining", "95")
			f.Expect("429", "/api", "from", "192.0.2.2").Has("Retry-After", "7200")
			equal(t, "whether the ban has its reason", strings.Contains(f.admin("api/bans", ""), `"reason":"spam"`), true)
			f.Expect("429", "/login", "X-Key", "guesser").Has("Retry-After", "600")

			if f.Store != "" {
				f.Expect("429", "/stream", "X-Key", "ada")
				// This failure fills the window, but the other charge is pending and starts no ban.
				f.Expect("401", "/login", "X-Key", "ada").Has("RateLimit-Remaining", "0")
				equal(t, "bans", f.Metric("bans_total", "login"), 0)
			}

			f.At(then + 10*time.Minute)
			f.Expect("401*2 429", "/login", "X-Key", "guesser").Has("Retry-After", "3600")
			equal(t, "complaints", f.Logged("cannot be")+f.Logged("lost its data")+f.Logged("store call failed"), 0)
		})
	}
}
