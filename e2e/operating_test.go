package e2e

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

const everyStore = "memory redis postgres"

func TestMetricsCountOnAndStayBounded(t *testing.T) {
	forStoresInTurn(t, everyStore, func(t *testing.T, s *server) {
		site := zoneAt("api", "3/1h", s.block(patient))
		n := startCaddy(t, site+zoneAt("old", "1/1h"))
		n.expect("/api", []int{200, 200, 200, 429, 429})
		n.reload(site)
		n.expect("/api", []int{429})

		before := n.metrics()
		for series, want := range map[string]float64{
			`decisions_total{decision="allowed",zone="api"}`: 3,
			`decisions_total{decision="refused",zone="api"}`: 3,
			`refusals_total{window="1h",zone="api"}`:         3,
			`near_misses_total{zone="api"}`:                  1,
		} {
			if before[series] != want {
				t.Errorf("%s is %v; want %v", series, before[series], want)
			}
		}
		fleet{n}.flood("/api", 32, 10_000, 1)
		after := n.metrics()
		if len(after) != len(before) || after[`decisions_total{decision="allowed",zone="api"}`] != 10_003 {
			t.Errorf("the series went from %v to %v", before, after)
		}
		if _, kept := after[`keys{zone="old"}`]; kept {
			t.Error("a removed zone still has series")
		}
	})
}

func TestFloodsLogAHandfulOfLines(t *testing.T) {
	forStoresInTurn(t, everyStore, func(t *testing.T, s *server) {
		site := zoneAt("one", "1/1h", s.block(patient)) + zoneAt("many", "0/1h", s.block(patient))
		n := startCaddy(t, site)
		fleet{n}.flood("/one", 32, 1, 10_001)
		if lines := n.logged("key refused"); len(lines) != 1 {
			t.Errorf("one key logged %d lines", len(lines))
		}

		began := time.Now()
		fleet{n}.flood("/many", 32, 10_000, 1)
		allowed := 11 + int(time.Since(began).Seconds())
		n.reload(site) // brings the totals out early
		logged := len(n.logged("key refused")) - 1
		total := logged
		for _, line := range n.logged("refusals not logged") {
			total += decode[struct{ Count int }](t, line).Count
		}
		if logged > allowed || total != 10_000 {
			t.Errorf("many keys logged %d lines, which with the totals account for %d", logged, total)
		}
	})
}

func decode[T any](t testing.TB, text string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		t.Fatalf("%v in %q", err, text)
	}
	return value
}

func (n *node) mustCLI(args ...string) string {
	n.t.Helper()
	output, err := n.cli(args...)
	if err != nil {
		n.t.Fatalf("%v: %v\n%s", args, err, output)
	}
	return output
}

func TestAnOperatorFindsAndFreesATokenThatNothingStores(t *testing.T) {
	forStores(t, everyStore, func(t *testing.T, s *server) {
		const token = "5ec2e75ec2e75ec2e75ec2e75ec2e700" // shaped like a fingerprint
		site := zoneAt("api", "100/1s 2/1h", "ban 2h", s.block(patient))
		nodes := []*node{startCaddy(t, site)}
		if s.line != nil {
			nodes = append(nodes, startCaddy(t, site))
		}
		a, b := nodes[0], nodes[len(nodes)-1]
		a.expect("/api", []int{200, 200, 429}, "X-Key", token)
		a.expect("/api", []int{200, 200, 429}, "X-Key", "other")
		b.expect("/api", []int{429, 429}, "X-Key", token)
		a.expect("/api", []int{429}, "X-Key", token)

		table := a.mustCLI("inspect", "api", token)
		contains(t, table, "banned for another", "2 of 2", "(refusing)")
		leader := decode[[]struct{ Key string }](t, a.mustCLI("top", "--json"))[0].Key
		contains(t, table, leader)
		contains(t, a.mustCLI("inspect", "api", leader, "--json"), `"used": 2`, `"window": "1h"`)
		contains(t, a.awaitLog("key refused"), leader, `"window":"1h"`, `"wait":7200`, `"client_ip":"127.0.0.1"`)
		stored := s.dump()

		contains(t, a.mustCLI("reset", "api", token), "Reset "+leader)
		b.await("the reset to take hold", func() bool { return b.get("/api", "X-Key", token).status == http.StatusOK })
		a.expect("/api", []int{200}, "X-Key", token)
		b.expect("/api", []int{429}, "X-Key", "other")

		for _, n := range nodes {
			if strings.Contains(stored+n.Log()+n.scrape()+n.mustCLI("top"), token) {
				t.Error("the token leaked")
			}
		}
	})
}

func TestTheAdminAPIAnswersMistakesClearly(t *testing.T) {
	t.Parallel()
	down := "redis redis://:hunter2@" + testserver.Address(testserver.Port(t))
	n := startCaddy(t, zoneAt("api", "2/1h", "plan {vars.plan} {\npro 5/1h\nstaff unlimited\n}")+zoneAt("down", "2/1h", down)+
		"sliding_ratelimit /pair 2/1h {\nzone pair\nkey {client_ip}{path}\n}")
	n.expect("/api", []int{200}, "X-Forwarded-For", "2001:db8::1")
	n.expect("/pair", []int{200})

	for _, c := range []struct {
		method, path, body string
		status             int
		want               string
	}{
		{"GET", "", "", 200, `"plans":{"pro":[{"limit":5,"window":"1h"}],"staff":[]}`},
		{"GET", "/api/top", "", 200, "[]"},
		{"POST", "/api/inspect", `{"ip": "2001:db8::2"}`, 200, `"windows":[{"limit":2,"window":"1h","used":1,"remaining":1,`},
		{"POST", "/api/inspect", `{"ip": "2001:db8::/64", "plan": "pro"}`, 200, `"used":1,"remaining":4`},
		{"POST", "/api/inspect", `{"key": "k", "plan": "staff"}`, 200, `"unlimited":true`},
		{"POST", "/pair/inspect", `{"key": ["127.0.0.1", "//PAIR"]}`, 200, `"used":1`},
		{"POST", "/pair/inspect", `{"key": "hunter2"}`, 400, "takes 2 values"},
		{"POST", "/api/reset", `{"ip": "2001:db8::/32"}`, 400, "spans many keys"},
		{"POST", "/api/reset", `{"ip": "hunter2"}`, 400, "not an IP address"},
		{"POST", "/api/reset", `{"fingerprint": "hunter2"}`, 400, "32 hexadecimal"},
		{"POST", "/api/reset", `{"key": "hunter2", "ip": "::1"}`, 400, "exactly one"},
		{"POST", "/api/reset", `{"key": "a", "key_base64": ["YQ=="]}`, 400, "not both"},
		{"POST", "/api/reset", `{"key": null}`, 400, "exactly one"},
		{"POST", "/api/reset", `{"hunter2": 1}`, 400, "must be JSON"},
		{"POST", "/api/reset", `{"key": "a"} hunter2`, 400, "must be JSON"},
		{"POST", "/api/reset", `{"key": "` + strings.Repeat("k", 300_000) + `"}`, 413, "over"},
		{"GET", "/api/top?limit=0", "", 400, "above 0"},
		{"GET", "/api/reset", "", 405, "takes POST"},
		{"DELETE", "", "", 405, "takes GET"},
		{"GET", "/nope/top", "", 404, "there is no zone"},
		{"GET", "/api", "", 404, "no such route"},
		{"POST", "/down/reset", `{"key": "k"}`, 503, "on this node only"},
	} {
		r := n.admin(c.method, "/sliding_ratelimit/zones"+c.path, c.body)
		if r.status != c.status || !strings.Contains(r.body, c.want) || strings.Contains(r.body, "hunter2") {
			t.Errorf("%s %s %.40s: got %d %s; want %d with %s", c.method, c.path, c.body, r.status, r.body, c.status, c.want)
		}
	}
	if r := n.admin("GET", "/sliding_ratelimit/zones", "", "Origin", "http://elsewhere.example"); r.status != http.StatusForbidden {
		t.Errorf("a foreign origin got %d", r.status)
	}
	if strings.Contains(n.Log(), "hunter2") {
		t.Errorf("a secret reached the log:\n%s", n.Log())
	}
	for _, args := range [][]string{{"inspect", "nope", "k"}, {"inspect", "api"}, {"reset", "down", "192.0.2.1"}, {"zones", "--address", down[len(down)-15:]}, {"zone"}} {
		if output, err := n.cli(args...); err == nil {
			t.Errorf("%v succeeded with %s", args, output)
		}
	}
}

func TestTextFromAClientStaysText(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, "log\nsliding_ratelimit 0/1h {\nzone shown\nkey {query.k}\nshow_keys\n}")
	n.expect("/?k=a%1b[2J%0d%0a%c2%9b%e2%80%ae%ffz", []int{429})
	const shown = `a\x1b[2J\r\n\u009b\u202e\xffz`
	contains(t, n.mustCLI("top"), shown)
	if key := decode[struct{ Key string }](t, n.awaitLog("key refused")).Key; key != shown {
		t.Errorf("the log has %q", key)
	}
	contains(t, n.awaitLog("handled request"), fmt.Sprintf(`"sliding_ratelimit":{"zone":"shown","decision":"refused","key":%q}`, shown))
	contains(t, n.mustCLI("zones"), "shown", "0/1h", "memory")
}

func TestTheCommandsSayWhenTheyFindNothing(t *testing.T) {
	forStores(t, everyStore, func(t *testing.T, s *server) {
		n := startCaddy(t, zoneAt("api", "1/1h", "plan {vars.plan} {\npro 5/1d\n}", s.block(patient))+zoneAt("idle", "1/1h"))
		const notUTF8, nothing = "caf\xe9", "nothing to reset"
		n.expect("/api", []int{200, 429, 429}, "X-Key", notUTF8)

		zones := decode[[]struct{ Decided, Refused int }](t, n.mustCLI("zones", "--json"))
		if got := fmt.Sprint(zones); got != "[{3 2} {0 0}]" {
			t.Errorf("the zones have decided and refused %s", got)
		}
		contains(t, n.mustCLI("zones"), "DECIDED")
		withNotes, err := n.command("sliding-ratelimit", "inspect", "api", notUTF8, "--plan", "Pro", "--config", "Caddyfile").CombinedOutput()
		if err != nil {
			t.Fatal(err)
		}
		contains(t, string(withNotes), `no plan "Pro"`, `["pro"]`, "1 of 1")
		contains(t, n.mustCLI("reset", "api", "café"), nothing)
		n.expect("/api", []int{429}, "X-Key", notUTF8)
		contains(t, n.mustCLI("reset", "api", notUTF8), "Reset ")
		contains(t, n.mustCLI("reset", "api", notUTF8), nothing)
		n.expect("/api", []int{200}, "X-Key", notUTF8)

		n.mustCLI("ban", "api", "unused", "--for", "1h")
		contains(t, n.mustCLI("reset", "api", "unused"), "Reset ")
	})
}

func TestTopWatchesUntilInterrupted(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "0/1h"))
	cmd := n.command("sliding-ratelimit", "top", "--watch", "--address", n.adminAddress)
	output, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer time.AfterFunc(30*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
	lines := bufio.NewScanner(output)
	lines.Scan()
	contains(t, lines.Text(), "nobody")
	n.expect("/api", []int{429})
	for lines.Scan() && !strings.Contains(lines.Text(), "127.0.0.1") {
	}
	_ = cmd.Process.Signal(os.Interrupt)
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

func TestCurlGetsThroughOnItsFirstRetry(t *testing.T) {
	t.Parallel()
	curl := testserver.Program(t, "CURL", "curl")
	n := startCaddy(t, zoneAt("log", "2/3s")+zoneAt("counter", "2/2s", "algorithm counter"))
	for _, zone := range []string{"log", "counter"} {
		// On a slow machine the window can pass before curl is first refused.
		refused := func() float64 { return n.metric(`decisions_total{decision="refused",zone="` + zone + `"}`) }
		n.await("curl to be refused once", func() bool {
			for n.get("/"+zone).status == http.StatusOK {
			}
			before := refused()
			if output, err := exec.Command(curl, "--silent", "--show-error", "--fail", "--noproxy", "*", "--retry", "1", n.url+"/"+zone).CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, output)
			}
			return refused() == before+1
		})
	}
}
