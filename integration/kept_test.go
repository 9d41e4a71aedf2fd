package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestWhatARestartKeeps(t *testing.T) {
	const off, all = "memory {\npersist off\n}", "memory {\npersist\n}"
	for name, c := range map[string]struct{ global, own, want string }{
		"by default":                 {want: "0 1 429 429 200"},
		"with a global persist":      {global: all, want: "1 1 429 429 200"},
		"with persist off":           {own: off, want: "0 0 200 200 429"},
		"with a global persist off":  {global: off, want: "0 0 200 200 429"},
		"off under a global persist": {global: all, own: off, want: "0 0 200 200 429"},
		"on under a global off":      {global: off, own: all, want: "1 1 429 429 200"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Store = c.global
			site := zoneOf("short", "/windows 9/59m", c.own) + zoneOf("long", "/windows 9/1h", c.own) +
				zoneOf("login", "/login 1/1s", "ban 1m", c.own) + zoneOf("open", "/open 9/1s", c.own) + zoneOf("closed", "/closed 0/1s", c.own)
			f.Load(site)
			f.Expect("200", "/windows")
			f.Expect("200 429", "/login")
			f.operate("open/ban", `"for": "1m"`)
			f.operate("closed/grant", `"rates": ["9/1s"], "for": "1m"`)
			f.Stop()
			equal(t, "whether it wrote nothing", filesIn(f.Saved()) == nil, strings.HasPrefix(c.want, "0 0"))

			f.At(30 * time.Second)
			f.Load(site)
			got := fmt.Sprint(f.used("short"), f.used("long"), f.Get("/login").Code, f.Get("/open").Code, f.Get("/closed").Code)
			equal(t, "the short and long windows, the two bans and the grant", got, c.want)
		})
	}
}

func TestAShortLimitWritesNothing(t *testing.T) {
	f := newFixture(t)
	f.Load("sliding_ratelimit 100/1m")
	f.Expect("200*100 429", "/")
	f.Stop()
	if _, err := os.Stat(f.Saved()); !os.IsNotExist(err) {
		t.Errorf("the directory has %v: %v", filesIn(f.Saved()), err)
	}
}

func TestADataDirectoryThatCannotBeWrittenGivesOneWarning(t *testing.T) {
	f := newFixture(t)
	// A file in its place stops even root.
	writeFile(t, f.Saved(), "")
	site := zoneOf("a", "1/1h") + zoneOf("b", "9/1d")
	f.Load(site)
	equal(t, "warnings at the start", f.Logged("data directory cannot be written"), 1)
	f.Expect("200 429", "/")
	f.Load(site)
	if reply := f.admin("b/ban", `{"ip": "192.0.2.2", "for": "1h"}`); !strings.Contains(reply, `"unsaved":"`) || !strings.Contains(reply, "not a directory") {
		t.Errorf("the ban's reply is %s", reply)
	}
	f.Expect("429", "/", "from", "192.0.2.2")
	equal(t, "all warnings", len(f.warnings()), 1)
	equal(t, "errors", f.Logged("cannot be saved"), 0)

	if err := os.Remove(f.Saved()); err != nil {
		t.Fatal(err)
	}
	equal(t, "whether a later ban is unsaved", strings.Contains(f.operate("b/ban", `"for": "1h"`), "unsaved"), false)
}

func writeFile(t testing.TB, path, content string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
		t.Fatal(err)
	}
}

func TestAFloodAtMaxSizeSparesACustomerAndNamesTheZone(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "100/calendar-month", "memory {\nmax_size 16KiB\n}"))
	f.Expect("200*90", "/")
	f.warns()
	for i := range 2000 {
		f.Expect("200", "/", "from", fmt.Sprintf("198.18.%d.%d", i/256, i%256))
	}
	if evictions := f.Metric("evictions_total"); evictions < 1800 {
		t.Errorf("only %v keys were evicted, so the flood was not ten times max_size", evictions)
	}
	f.standing("z", "90")
	f.warns("at max_size")
}

func onRedis(server *testserver.Redis) string {
	return "redis " + server.KeepingKeys() + " {\ntimeout 20s\n}"
}

func TestALossIsReportedOnceForAStoreAndCountedForEachZone(t *testing.T) {
	f, redis := newFixture(t), testserver.StartRedis(t)
	defer f.Stop()
	// Neither zone has a ban or a grant, so only their markers can tell.
	f.LoadJSON(testcaddy.WithEventRecorder(f.Adapt(f.Site("", zoneOf("a", "9/1m", onRedis(redis))+zoneOf("b", "9/1m", onRedis(redis))))))
	check := func(at time.Duration) {
		f.At(at)
		f.admin("a/grants", "")
		f.admin("b/grants", "")
	}
	check(0)
	for losses := 1; losses <= 2; losses++ {
		redis.Do("flushall")
		check(time.Duration(losses) * time.Minute)
		check(time.Duration(losses)*time.Minute + time.Second)
		if event := testcaddy.NextEvent(); !strings.Contains(event, "store_lost_data") {
			t.Errorf("the event is %s", event)
		}
		got := []float64{float64(f.Logged("store lost its data")), f.Metric("store_losses_total", "a"), f.Metric("store_losses_total", "b")}
		equal(t, "the errors, and each zone's losses", fmt.Sprint(got), fmt.Sprint([]int{losses, losses, losses}))
	}
}

func TestARedisThatSavesNothingIsWarnedOfWhereAWindowIsLong(t *testing.T) {
	f := newFixture(t)
	defer f.Stop()
	short, volatile := testserver.StartRedis(t), testserver.StartRedis(t)
	saving := []*testserver.Redis{testserver.StartRedis(t, "appendonly yes"), testserver.StartRedis(t, "save 86400 1")}
	site := zoneOf("short", "9/59m", onRedis(short)) + zoneOf("aof", "9/1h", onRedis(saving[0])) + zoneOf("rdb", "9/1h", onRedis(saving[1]))
	f.Load(site)
	for _, server := range saving {
		server.Await("cmdstat_config", "info", "commandstats")
	}

	site += zoneOf("a", "9/1s", "plan {query.plan} {\npro 99/1h\n}", onRedis(volatile)) + zoneOf("b", "9/1s", onRedis(volatile))
	f.Load(site)
	testserver.Eventually(t, "the warning", func() error {
		return map[bool]error{false: os.ErrNotExist}[f.Logged("saves nothing to disk") > 0]
	})
	f.Load(site)
	f.Expect("200", "/")
	for line := range strings.Lines(f.LogText()) {
		if strings.Contains(line, "saves nothing to disk") && !strings.Contains(line, volatile.KeepingKeys()) {
			t.Errorf("another server is warned of: %s", line)
		}
	}
	equal(t, "warnings", f.Logged("saves nothing to disk"), 1)
}

func TestResetWorksOnAFullRedis(t *testing.T) {
	f, redis := newFixture(t), testserver.StartRedis(t)
	defer f.Stop()
	f.Store = onRedis(redis) + "\non_error deny"
	site := zoneOf("z", "1/1h", "ban 2h 1d")
	f.Load(site)
	f.Expect("200 429", "/")
	f.operate("z/ban", `"for": "1h"`)
	// The grant stays, so the reset must rewrite the ban's page and cannot just delete it.
	f.operate("z/grant", `"rates": ["1/1h"], "for": "1h"`)

	redis.Do("config", "set", "maxmemory", 1)
	f.Expect("503", "/", "from", "192.0.2.2")
	testserver.Eventually(t, "the store to be down", func() error {
		return map[bool]error{false: os.ErrNotExist}[f.Metric("store_up") == 0]
	})
	f.operate("z/reset", "")

	f.Stop()
	redis.Do("config", "set", "maxmemory", 0)
	f.OnAnotherNode(site)
	f.Expect("200 429", "/").Has("Retry-After", "7200")
}
