package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func (n *node) awaitStatus(status int, path string, headers ...string) {
	n.t.Helper()
	n.await(fmt.Sprint("a ", status), func() bool { return n.get(path, headers...).status == status })
}

func TestOperatorsActOnTheWholeFleet(t *testing.T) {
	forStores(t, "redis cluster sharded postgres", func(t *testing.T, s *server) {
		const token = "5ec2e75ec2e75ec2e75ec2e75ec2e700" // shaped like a fingerprint
		site := zoneAt("api", "3/1h", s.block(patient)) + zoneAt("login", "1/1h", "ban 2h", s.block(patient))
		a, b := startCaddy(t, site), startCaddy(t, site)
		a.expect("/api", []int{200, 200, 200, 429}, "X-Key", token)
		b.expect("/api", []int{429}, "X-Key", token)

		contains(t, a.mustCLI("grant", "api", token, "--rate", "10/1h", "--for", "48h", "--reason", "launch\x1b[2J"), "Granted 10/1h to ", " for 2d0h0m on every node.")
		b.awaitStatus(http.StatusOK, "/api", "X-Key", token)
		a.expect("/api", []int{200, 200, 200}, "X-Key", token)
		b.expect("/api", []int{200, 200, 200, 429}, "X-Key", token)
		contains(t, b.mustCLI("grants"), "10/1h", `"launch\x1b[2J"`)
		contains(t, b.mustCLI("inspect", "api", token), "Granted 10/1h for another", `"launch\x1b[2J"`, "10 of 10")
		contains(t, b.mustCLI("revoke", "api", token), "Revoked")
		contains(t, a.mustCLI("revoke", "api", token), "has no grant")

		contains(t, a.mustCLI("ban", "api", "--ip", "2001:db8::7", "--for", "1h"), "Banned 2001:db8::/64 in api for 1h0m0s on every node.")
		b.awaitStatus(http.StatusTooManyRequests, "/api", "X-Forwarded-For", "2001:db8::8")
		startCaddy(t, site).expect("/api", []int{429}, "X-Forwarded-For", "2001:db8::9")
		a.expect("/login", []int{200, 429}, "X-Forwarded-For", "203.0.113.7")

		if s.dump == nil {
			output, err := b.cli("bans")
			if err == nil {
				t.Error("a partial list passed for a whole one")
			}
			contains(t, output, "zone login", "sharding proxy")
			contains(t, b.mustCLI("bans", "--limit", "0"), "2001:db8::/64")
		} else {
			type ban struct {
				Zone, Key string
				Automatic bool
			}
			if got := fmt.Sprint(decode[[]ban](t, b.mustCLI("bans", "--json"))); got != "[{api 2001:db8::/64 false} {login 203.0.113.7 true}]" {
				t.Errorf("the bans are %s", got)
			}
			inParallel(16, 600, func(i int) reply { return a.get("/api", "X-Key", fmt.Sprint(i)) })
			top := decode[[]struct{ Used int }](t, b.mustCLI("top", "api", "--usage", "--limit", "1000", "--json"))
			if len(top) < 601 || top[0].Used != 10 {
				t.Errorf("top has %d keys, the first being %v", len(top), top[0])
			}
			if strings.Contains(s.dump()+a.Log()+b.Log(), token) {
				t.Error("the token leaked")
			}
		}

		b.mustCLI("reset", "api", "2001:db8::7")
		a.awaitStatus(http.StatusOK, "/api", "X-Forwarded-For", "2001:db8::8")
		a.expectNoTrouble()
		b.expectNoTrouble()
	})
}

func TestABanOutlastsTheStoreAndAChangeWithoutItFails(t *testing.T) {
	forOwnStores(t, func(t *testing.T, s *server) {
		site := zoneAt("api", "1000/1h", "on_error allow", s.block(patient))
		a, b := startCaddy(t, site), startCaddy(t, site)
		a.mustCLI("ban", "api", "spammer", "--for", "1h")
		b.expect("/api", []int{429}, "X-Key", "spammer")
		s.Kill()
		b.expect("/api", []int{200}, "X-Key", "other")
		b.awaitLog("store down")
		b.reload(strings.Replace(site, patient, "timeout 19s", 1))
		for _, args := range [][]string{{"ban", "api", "other", "--for", "1h"}, {"reset", "api", "spammer"}, {"bans"}, {"grants"}, {"top", "--usage"}} {
			if output, err := b.cli(args...); err == nil {
				t.Errorf("%v succeeded with %s", args, output)
			}
		}
		contains(t, b.admin(http.MethodGet, "/sliding_ratelimit/zones/api/bans", "", "Accept", "application/x-ndjson").body, `"ends_in":`, "last heard of")
		for _, n := range []*node{a, b} {
			n.expect("/api", []int{429}, "X-Key", "spammer")
			n.expect("/api", []int{200}, "X-Key", "other")
		}
		if len(b.logged("operator")) > 0 {
			t.Error("a change that failed was logged as made")
		}
	})
}

func TestChangesAndListsInAFloodDisturbNoCount(t *testing.T) {
	forFleets(t, func(block string) string { return zoneAt("api", "3/1h", "ban 1h", block) }, func(t *testing.T, f fleet) {
		var flooded atomic.Bool
		changed := make(chan struct{})
		go func() {
			defer close(changed)
			for i := 0; !flooded.Load() || i == 0; i++ {
				n := f[i%len(f)]
				for _, r := range []reply{
					n.admin(http.MethodPost, "/sliding_ratelimit/zones/api/ban", fmt.Sprintf(`{"key": "unseen %d", "for": "1h"}`, i)),
					n.admin(http.MethodGet, "/sliding_ratelimit/zones/api/top?by=usage", ""),
				} {
					if r.status != http.StatusOK {
						t.Error(r.body)
					}
				}
			}
		}()
		statuses, most := f.flood("/api", 300, 1000, 5)
		flooded.Store(true)
		<-changed
		if statuses[http.StatusOK] != 3000 || most != 3 {
			t.Errorf("got %v, and at most %d for a key", statuses, most)
		}
	})
}

func TestBadChangesAreRefusedAndChangeNothing(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "2/1h", "exempt 10.0.0.0/8")+zoneAt("leased", "2/1h", "algorithm counter", "lease"))
	for _, c := range [][3]string{
		{"api/ban", `{"key": "hunter2"}`, `\"for\" is missing`},
		{"api/ban", `{"key": "hunter2", "for": 3600}`, "must be JSON"},
		{"api/ban", `{"key": "hunter2", "for": "24"}`, "has no unit"},
		{"api/ban", `{"key": "hunter2", "for": "-1h"}`, "not a duration"},
		{"api/ban", `{"key": "hunter2", "for": "367d"}`, "the most is 366d"},
		{"api/ban", `{"key": "hunter2", "for": "` + strings.Repeat("1s", 100_000) + `"}`, "too long"},
		{"api/ban", `{"key": "hunter2", "for": "1h", "reason": "` + strings.Repeat("é", 129) + `"}`, "258 bytes long; the most is 256"},
		{"api/ban", `{"key": "hunter2", "for": "1h", "rates": ["1/1m"]}`, "must be JSON"},
		{"api/ban", `{"for": "1h"}`, "exactly one"},
		{"api/ban", `{"ip": "10.1.2.3", "for": "1h"}`, "is exempt"},
		{"api/grant", `{"key": "hunter2", "for": "1h"}`, "either rates"},
		{"api/grant", `{"key": "hunter2", "for": "1h", "rates": ["9/1m"], "unlimited": true}`, "either rates"},
		{"api/grant", `{"key": "hunter2", "for": "1h", "rates": [""]}`, "holds no rate"},
		{"api/grant", `{"key": "hunter2", "for": "1h", "rates": ["9/month"]}`, "calendar-month"},
		{"api/grant", `{"key": "hunter2", "for": "1h", "rates": ["9/1m", "8/60s"]}`, "same window"},
		{"api/grant", `{"key": "hunter2", "rates": ["9/1m"]}`, "is missing"},
		{"leased/grant", `{"key": "hunter2", "for": "1h", "rates": ["9/calendar-day"]}`, "needs the algorithm log"},
		{"leased/grant", `{"key": "hunter2", "for": "1h", "rates": ["9/concurrent"]}`, "does not go with lease"},
		{"api/revoke", `{"key": "hunter2", "for": "1h"}`, "must be JSON"},
		{"api/top?by=size", "", "refusals or usage"},
		{"api/top?by=usage&limit=100001", "", "the most is 100000"},
		{"api/bans?limit=x", "", "above 0"},
	} {
		method := map[bool]string{true: http.MethodGet, false: http.MethodPost}[c[1] == ""]
		if r := n.admin(method, "/sliding_ratelimit/zones/"+c[0], c[1]); r.status != http.StatusBadRequest || !strings.Contains(r.body, c[2]) {
			t.Errorf("%s %.80s: got %d %.300s; want %s", c[0], c[1], r.status, r.body, c[2])
		}
	}
	for _, args := range [][]string{{"ban", "api", "k"}, {"grant", "api", "k", "--for", "1h"}, {"top", "--usage", "--watch"}, {"bans", "nope"}, {"bans", "--limit", "-1"}} {
		if output, err := n.cli(args...); err == nil {
			t.Errorf("%v succeeded with %s", args, output)
		}
	}
	contains(t, n.mustCLI("bans")+n.mustCLI("grants")+n.mustCLI("top", "--usage"), "Nobody is banned.", "Nobody has a grant.", "No key has any usage.")
	if strings.Contains(n.Log(), "hunter2") {
		t.Error("a key reached the log")
	}
}

func TestOnlyScansNeedANewRight(t *testing.T) {
	t.Parallel()
	const releasedRights = "~srl:* +evalsha +eval +time +get +set +getrange +setrange +pexpire +del +info"
	redis := testserver.StartRedis(t, "user caddy on >secret "+releasedRights)
	n := startCaddy(t, zoneAt("api", "1/1h", "ban 1h", redisServer(redis).block(patient, "username caddy", "password secret")))
	n.expect("/api", []int{200, 429})
	n.mustCLI("ban", "api", "a", "--for", "1h")
	n.mustCLI("grant", "api", "b", "--unlimited", "--for", "1h")
	n.mustCLI("reset", "api", "127.0.0.1")
	contains(t, n.mustCLI("grants")+n.mustCLI("inspect", "api", "a"), "unlimited", "Banned by an operator")
	expectNoDenials(t, redis)
	output, _ := n.cli("bans")
	contains(t, output, "give the user +scan")
	n.expectNoTrouble()

	redis.Do("acl", "setuser", "caddy", "+scan")
	contains(t, n.mustCLI("bans"), "operator")
}
