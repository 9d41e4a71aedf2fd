package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// These tests keep the default timeout, and so repeat an operator's change until the store takes it.

func (n *node) mustBanSpammer(zone string) {
	const key = "spammer"
	n.t.Helper()
	n.await("the store to ban "+key, func() bool {
		return n.admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/ban", fmt.Sprintf(`{"key": %q, "for": "1h"}`, key)).status == http.StatusOK
	})
}

// startAgain is Start, but also waits until the config has come to serve.
func (n *node) startAgain() {
	n.t.Helper()
	const serving = "serving initial configuration"
	before := len(n.logged(serving))
	n.Start()
	n.await("the node to serve", func() bool { return len(n.logged(serving)) > before })
}

func TestAPaidAPIKeepsItsMonthAndItsBansOverARestart(t *testing.T) {
	t.Parallel()
	site := func(options ...string) string {
		return zoneAt("api", "10/1s 1000/calendar-month", append(options, "rate_from {header.X-Rates}", midMonth())...)
	}
	n := startCaddy(t, site())
	n.expect("/api", slices.Repeat([]int{200}, 30), "X-Key", "ada", "X-Rates", "50/1s 2000000/calendar-month")
	n.mustBanSpammer("api")
	restart := func(when string) {
		n.terminate()
		n.startAgain()
		used, status := n.stored("api", "ada").Windows[1].Used, n.get("/api", "X-Key", "spammer").status
		if used != 30 || status != http.StatusTooManyRequests {
			t.Errorf("%s, %d of the month are used, and the banned key gets %d", when, used, status)
		}
	}
	restart("after a restart")

	// No request follows the reload, so only the move itself can cause a saving.
	moved := site("memory {\npersist moved\n}")
	n.reload(moved)
	n.write("Caddyfile", n.caddyfile(moved))
	restart("in another directory")
}

func TestAnOperatorsBanHoldsOnANodeThatRestartsDuringAnOutage(t *testing.T) {
	t.Parallel()
	s := ownServers["redis"](t)
	site := zoneAt("api", "100/1m", s.block())
	f := fleet{startCaddy(t, site), startCaddy(t, site)}
	f[0].mustBanSpammer("api")
	if f[1].stored("api", "spammer").OperatorBan == nil {
		t.Fatal("the other node has not heard of the ban")
	}
	s.Kill()
	for _, n := range f {
		n.terminate()
		n.startAgain()
		n.expect("/api", []int{429}, "X-Key", "spammer")
		n.expect("/api", []int{200}, "X-Key", "ada")
	}
}

func TestTwoProcessesInOneDataDirectoryKeepTheirOwnCounts(t *testing.T) {
	t.Parallel()
	site := zoneAt("api", "9/1h")
	first := startCaddy(t, site)
	second := startCaddyWith(t, func(n *node) string {
		if err := os.Symlink(filepath.Join(first.dir, "caddy"), filepath.Join(n.dir, "caddy")); err != nil {
			t.Fatal(err)
		}
		return n.caddyfile(site)
	})
	first.expect("/api", []int{200}, "X-Key", "ada")
	second.expect("/api", []int{200, 200}, "X-Key", "ada")
	second.terminate()
	first.terminate()
	for i, n := range []*node{first, second} {
		n.startAgain()
		n.expectStored("api", "ada", i+1)
	}
	contains(t, second.logged("zone ready")[1], "/sliding_ratelimit/2/api.log.counts")
}

// crashPostgres kills a session that has nothing to do with the limiter, after which the server recovers as from any crash.
func crashPostgres(t *testing.T, p *testserver.Postgres) {
	session, err := pgx.Connect(t.Context(), p.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = session.Close(t.Context()) }()
	p.Query("CREATE UNLOGGED TABLE emptied_by_a_crash AS SELECT 1")
	if err := syscall.Kill(int(session.PgConn().PID()), syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	p.Await("0", "SELECT count(*) FROM emptied_by_a_crash")
}

func TestAPostgresCrashEmptiesOnlyATableThatIsToStayUnlogged(t *testing.T) {
	t.Parallel()
	s, zones := ownServers["postgres"](t), []string{"plain", "converted", "volatile"}
	site := func(unlogged ...string) (site string) {
		for _, zone := range zones {
			option := map[bool]string{true: "unlogged"}[slices.Contains(unlogged, zone)]
			site += zoneAt(zone, "100/calendar-month", midMonth(), s.block("table "+zone, option))
		}
		return site
	}
	n, used := startCaddy(t, site("converted", "volatile")), map[string]int{}
	for _, zone := range zones {
		used[zone] = len(n.askStore(zone, "ada"))
	}
	fleet{n}.awaitWriteBack(zones...)
	n.reload(site("volatile"))
	s.postgres.Await("p", "SELECT relpersistence FROM pg_class WHERE relname = 'converted'")
	// A ban waits for the disk, which then has the usage from before it too.
	for _, zone := range zones {
		n.mustBanSpammer(zone)
	}

	crashPostgres(t, s.postgres)
	used["volatile"] = 0
	for _, zone := range zones {
		n.expectStored(zone, "ada", used[zone])
		if n.stored(zone, "spammer").OperatorBan == nil {
			t.Errorf("%s has lost its ban", zone)
		}
		if losses := n.metric(`store_losses_total{zone="` + zone + `"}`); (losses == 1) != (zone == "volatile") {
			t.Errorf("%s reports %v losses", zone, losses)
		}
	}
}

func TestAnIdleNodePutsABanBackWhenRedisRestartsEmpty(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	site := zoneAt("api", "100/1m", redisServer(redis).block())
	n := startCaddy(t, site)
	n.mustBanSpammer("api")

	redis.Kill()
	redis.Start()
	contains(t, n.awaitLog("store lost its data"), `"level":"error"`, redis.Address)
	redis.Await(".overrides.", "keys", "*")

	later := startCaddy(t, site)
	if later.stored("api", "spammer").OperatorBan == nil {
		t.Error("a node that started later does not know of the ban")
	}
	for _, n := range []*node{n, later} {
		n.expect("/api", []int{429}, "X-Key", "spammer")
	}
	if lines := append(n.logged("lost its data"), later.logged("lost its data")...); len(lines) != 1 {
		t.Errorf("want one error; got %q", lines)
	}
}
