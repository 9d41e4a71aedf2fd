package e2e

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func contrib(t *testing.T, name string) (path, content string) {
	path, _ = filepath.Abs(filepath.Join("../contrib", name))
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return path, string(data)
}

func TestEveryDashboardQueryHasDataAndEveryAlertCanFire(t *testing.T) {
	t.Parallel()
	program := testserver.Program(t, "PROMETHEUS", "prometheus")
	redis := testserver.StartRedis(t)
	n := startCaddy(t, zoneAt("api", "2/1h", "ban 1h", "memory {\nmax_size 4KiB\n}", redisServer(redis).block("timeout 200ms"))+
		zoneAt("leased", "1000/1h", "lease", redisServer(redis).block("timeout 200ms"))+zoneAt("queued", "1/20ms 2/concurrent", "max_wait 1s", "fair visitors"))

	rules, _ := contrib(t, "prometheus/alerts.yml")
	config := n.write("prometheus.yml", fmt.Sprintf(`
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: caddy, static_configs: [{targets: [%q]}]}]
`, rules, n.adminAddress))
	address := testserver.Address(testserver.Port(t))
	testserver.Run(t, func() *exec.Cmd {
		return exec.Command(program, "--config.file", config, "--web.listen-address", address, "--storage.tsdb.path", filepath.Join(n.dir, "tsdb"))
	}, testserver.Listening(address))

	// Traffic keeps flowing, so that every rate has something to measure.
	keys := 0
	awaitData := func(query string) {
		t.Helper()
		testserver.Eventually(t, "data from "+query, func() error {
			keys++
			inParallel(4, 4, func(int) reply { return n.get("/api", "X-Key", strconv.Itoa(keys)) })
			n.get("/leased")
			inParallel(2, 2, func(int) reply { return n.get("/queued") })
			r := send(adminClient, http.MethodGet, "http://"+address+"/api/v1/query?query="+url.QueryEscape(query), "")
			if !strings.Contains(r.body, `"value":`) || strings.Contains(r.body, "NaN") {
				return fmt.Errorf("got %s", r.body)
			}
			return nil
		})
	}

	_, text := contrib(t, "grafana/dashboard.json")
	dashboard := decode[struct {
		Panels []struct {
			ID      int
			Targets []struct{ Expr string }
		}
	}](t, text)
	queries, taken := 0, map[int]bool{}
	for _, panel := range dashboard.Panels {
		if taken[panel.ID] {
			t.Errorf("two panels have the ID %d", panel.ID)
		}
		taken[panel.ID] = true
		for _, target := range panel.Targets {
			zone := "api"
			for word, other := range map[string]string{"leased": "leased", "wait": "queued", "running": "queued", "visitor": "queued"} {
				if strings.Contains(target.Expr, word) {
					zone = other
				}
			}
			awaitData(strings.NewReplacer("$zone", zone, "$__rate_interval", "1m").Replace(target.Expr))
			queries++
		}
	}
	if queries == 0 || queries != strings.Count(text, `"expr"`) {
		t.Errorf("only %d queries were run", queries)
	}

	// A single loss is enough for its alert.
	redis.Do("flushall")
	awaitData(`ALERTS{alertname="RateLimitStoreLostData", alertstate="firing", zone="api"}`)

	// A frozen store is slow and then down. Its tiny fallback evicts, and its journal overflows.
	redis.Freeze()
	inParallel(200, 200, func(i int) reply { return n.get("/api", "X-Key", fmt.Sprint("slow", i/4)) })
	_, text = contrib(t, "prometheus/alerts.yml")
	alerts := regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(text, -1)
	if len(alerts) == 0 {
		t.Error("no alert was found")
	}
	for _, alert := range alerts {
		awaitData(`ALERTS{alertname="` + alert[1] + `"}`)
	}
}

func TestTheFail2banFilterFindsOnlyRefusedClients(t *testing.T) {
	t.Parallel()
	program := testserver.Program(t, "FAIL2BAN_REGEX", "fail2ban-regex")
	n := startCaddy(t, "log\n"+zoneAt("api", "1/1h", "show_keys")+zoneAt("login", "1/1h", "ban 1h")+zoneAt("observed", "1/1h", "mode observe", "ban 1h"))
	const forged = `","client_ip":"192.0.2.66"`
	n.expect("/api", []int{200, 429, 429}, "X-Forwarded-For", "203.0.113.1", "X-Key", forged, "User-Agent", `"msg":"key refused","zone":"api`+forged)
	n.expect("/login", []int{200, 429}, "X-Forwarded-For", "2001:db8::2")
	n.expect("/observed", []int{200, 200}, "X-Forwarded-For", "203.0.113.3")
	n.awaitLog("key would be banned")

	filter, _ := contrib(t, "fail2ban/caddy-sliding-ratelimit.conf")
	log := n.write("caddy.log", n.Log())
	for options, want := range map[string]string{"": "203.0.113.1 2001:db8::2 2001:db8::2", "[zone=api]": "203.0.113.1"} {
		output, err := exec.Command(program, "--usedns", "no", "--out", "ip", log, filter+options).CombinedOutput()
		if got := strings.Join(strings.Fields(string(output)), " "); err != nil || got != want {
			t.Errorf("with %q: got %s, %v; want %s", options, got, err, want)
		}
	}
}
