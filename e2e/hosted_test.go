package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// These tests reproduce, on real servers, what hosted ones are documented to do.

// expectExactInParallel has clients ask at once, so that batches hold several keys.
func (n *node) expectExactInParallel() {
	n.t.Helper()
	got := inParallel(16, 400, func(i int) reply { return n.get("/deny", "X-Key", strconv.Itoa(i%50)) })
	if want := map[int]int{200: 100, 429: 300}; !maps.Equal(got, want) {
		n.t.Errorf("got %v; want %v", got, want)
	}
	n.expectNoTrouble()
}

func TestAServerThatEnforcesSlotsInSecretNeedsNoOption(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t, "cluster-enabled yes", "user caddy on >pw ~* +@all -cluster -info")
	redis.TakeAllSlots()
	s := redisServer(redis)
	s.behindRelay(t).SetRoundTrip(5 * time.Millisecond)
	startCaddy(t, eachOnError(s.block(patient, "username caddy", "password pw"))).expectExactInParallel()
	contains(t, redis.Do("info", "errorstats"), "CROSSSLOT")
}

func TestShardedIsExactBehindAProxyThatRoutesByTheFirstKey(t *testing.T) {
	t.Parallel()
	shards := []*testserver.Redis{testserver.StartRedis(t), testserver.StartRedis(t)}
	startCaddy(t, eachOnError("redis "+testserver.StartShardingProxy(t, shards...)+" {\nsharded\n"+patient+"\n}")).expectExactInParallel()
	keys := func(shard int) int { return len(shards[shard].Keys("srl:v1:deny:log:*")) }
	if keys(0) == 0 || keys(1) == 0 || keys(0)+keys(1) != 50 {
		t.Errorf("the shards hold %d and %d of 50 keys", keys(0), keys(1))
	}
}

func TestAMissingRightTakesDownTheZonesThatNeedItAndIsNamed(t *testing.T) {
	t.Parallel()
	for rights, c := range map[string]struct{ down, up, advice string }{
		"~* +@all -getrange":      {"log", "counter", "+getrange"},
		"~* +@all -setrange":      {"log", "counter", "+setrange"},
		"~* +@all -pexpire":       {"log", "counter", "+pexpire"},
		"~* +@all -get":           {"counter", "log", "+get"},
		"~* +@all -time":          {"log counter", "", "clock local"},
		"~srl:v1:counter:* +@all": {"log", "counter", "NOPERM"},
		"~* +@all -evalsha":       {"log counter", "", "evalsha"},
	} {
		t.Run(rights, func(t *testing.T) {
			t.Parallel()
			redis := testserver.StartRedis(t, "user caddy on >pw "+rights)
			block := redisServer(redis).block(patient, "username caddy", "password pw")
			n := startCaddy(t, zoneAt("log", "2/1h", "on_error deny", block)+zoneAt("counter", "2/366d", "algorithm counter", "on_error deny", block))
			expect := func(zones string, up float64, statuses ...int) {
				t.Helper()
				for zone := range strings.FieldsSeq(zones) {
					n.await(fmt.Sprint("store_up of ", zone, " to be ", up), func() bool { return n.metric(`store_up{zone="`+zone+`"}`) == up })
					n.expect("/"+zone, statuses)
				}
			}
			expect(c.down, 0, 503, 503)
			expect(c.up, 1, 200, 200, 429)
			contains(t, n.awaitLog("store down"), c.advice)

			redis.Do("acl", "setuser", "caddy", "~*", "+@all")
			expect(c.down, 1, 200, 200, 429)
			if n.awaitLog("store up"); len(n.logged("store ")) != 2 {
				t.Errorf("want one line each way; got %q", n.logged("store "))
			}
		})
	}
}

// It does not run in parallel, since the default timeout leaves little to spare.
func TestTLSComesUpFarAwayAndOutlastsTheIdleTimeout(t *testing.T) {
	redis, address, tls := startTLSRedis(t)
	relay := testserver.StartRelay(t, address)
	relay.SetRoundTrip(130 * time.Millisecond)
	block := "redis " + relay.Address + " {\n" + tls + "\n}"
	n := startCaddy(t, zoneAt("log", "2/1h", "on_error deny", block)+zoneAt("counter", "2/366d", "algorithm counter", "on_error deny", block))

	redis.Await("cmdstat_del", "info", "commandstats") // a probe ends with it
	time.Sleep(time.Second)                            // for the other connections
	n.expect("/log", []int{200, 200, 429})
	n.expect("/counter", []int{200})

	redis.Do("config", "set", "timeout", 1)
	redis.Await("connected_clients:1\r", "info", "clients")
	time.Sleep(130 * time.Millisecond) // for the news to travel
	n.expect("/counter", []int{200})
	n.expectNoTrouble()
}

func TestAPasswordFileIsReadForEachConnection(t *testing.T) {
	t.Parallel()
	for form, block := range map[string]string{
		"option": "redis %[1]s {\nusername caddy\npassword {file.%[2]s}\n%[3]s\n}",
		"URL":    "redis redis://caddy:{file.%[2]s}@%[1]s {\n%[3]s\n}",
	} {
		t.Run(form, func(t *testing.T) {
			t.Parallel()
			redis, file := testserver.StartRedis(t), filepath.Join(t.TempDir(), "token")
			write := func(token string) {
				if err := os.WriteFile(file, []byte(token), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			rotate := func(token string) {
				write(token + "\r\n")
				redis.Do("acl", "setuser", "caddy", "on", "resetpass", ">"+token, "~*", "+@all")
			}
			rotate("first")
			n := startCaddy(t, zoneAt("api", "3/1h", "on_error deny", fmt.Sprintf(block, redis.Address, file, patient)))
			redis.Await("cmdstat_del", "info", "commandstats") // a probe ends with it
			n.expect("/api", []int{200})

			rotate("second")
			redis.Do("client", "kill", "user", "caddy")
			n.expect("/api", []int{200})
			redis.Await(".heavy", "keys", "*") // it is written in the background, and the next kill must not cut that off

			// A file that is being rewritten is empty for a moment.
			write("")
			redis.Do("client", "kill", "user", "caddy")
			n.expect("/api", []int{200, 429})
			n.expectNoTrouble()
		})
	}
}
