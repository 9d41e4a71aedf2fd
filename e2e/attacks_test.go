package e2e

import (
	"bufio"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
)

// swarm has 200 addresses of one network ask two nodes, beside a visitor, until the test ends.
func swarm(t *testing.T, nodes ...*node) {
	var over atomic.Bool
	ended := make(chan struct{})
	t.Cleanup(func() { over.Store(true); <-ended })
	go func() {
		defer close(ended)
		for i := 0; !over.Load(); i++ {
			n := nodes[i%len(nodes)]
			n.get(fmt.Sprintf("/blame/%d?token=hunter2", i%3), "X-Forwarded-For", fmt.Sprint("198.51.100.", i%200), "User-Agent", "bot\u009b2J\u202e")
			if i%5 == 0 {
				n.get("/", "X-Forwarded-For", "203.0.113.7", "User-Agent", "browser", "X-Key", "hunter2")
			}
			time.Sleep(5 * time.Millisecond)
		}
	}()
}

func TestS1LiveTrafficNamesTheNetworkAndTheAgent(t *testing.T) {
	t.Parallel()
	site := "sliding_ratelimit 100000/1m {\nzone site\nkey {header.X-Key}\n}\nsliding_ratelimit 100000/1s\n"
	a, b := startCaddy(t, site), startCaddy(t, site)
	swarm(t, a, b)
	a.mustCLI("ban", "site", "198.51.100.0/24", "--for", "1h")

	output := a.mustCLI("top", "--live", "--json", "--address", a.adminAddress, "--address", b.adminAddress)
	sample := decode[live.Sample](t, output)
	network, agent := sample.Networks[0], sample.UserAgents[0]
	if network.Name != "198.51.100.0/24" || agent.Name != `bot\u009b2J\u202e` || sample.Addresses[0].Name != "203.0.113.7" || strings.Contains(output, "hunter2") {
		t.Errorf("the sample is %s", output)
	}
	// Only one of the two nodes has the ban, and each request counts once though it meets two zones.
	if refused, share := network.Refused/network.Requests, network.Requests/sample.Requests; refused < 0.25 || refused > 0.75 || share < 0.7 || share > 0.95 {
		t.Errorf("the network has %.2f of the requests, and %.2f of its own are refused", share, refused)
	}

	cmd := a.command("sliding-ratelimit", "top", "--live", "--address", a.adminAddress, "--address", "127.0.0.1:1")
	screen, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	defer time.AfterFunc(30*time.Second, func() { _ = cmd.Process.Kill() }).Stop()
	text := ""
	for lines := bufio.NewScanner(screen); lines.Scan() && !strings.Contains(text, "bot"); {
		text += lines.Text() + "\n"
	}
	contains(t, text, "on 1 node", "127.0.0.1:1", "198.51.100.0/24", "/blame/1\n", `bot\u009b2J\u202e`)
	_ = cmd.Process.Signal(os.Interrupt)
	if err := cmd.Wait(); err != nil {
		t.Error(err)
	}
}

func TestS3AndS4RangesAndListsReachEveryNodeAndZone(t *testing.T) {
	forStores(t, "redis cluster postgres", func(t *testing.T, s *server) {
		site := zoneAt("api", "900/1h", s.block(patient)) + zoneAt("login", "900/1h", s.block(patient))
		a, b := startCaddy(t, site), startCaddy(t, site)
		from := func(address string) []string { return []string{"X-Forwarded-For", address, "X-Key", "k"} }

		contains(t, a.mustCLI("ban", "api", "198.51.100.0/24", "--for", "1h"), "Banned 198.51.100.0/24 in api")
		b.awaitStatus(http.StatusTooManyRequests, "/api", from("198.51.100.7")...)
		b.expect("/api", []int{200}, from("198.51.101.7")...)
		b.expect("/login", []int{200}, from("198.51.100.7")...)
		contains(t, b.mustCLI("unban", "api", "198.51.100.7"), "no ban", "since 198.51.100.0/24 is banned")
		contains(t, b.mustCLI("unban", "api", "198.51.100.0/24"), "Unbanned 198.51.100.0/24 in api")
		a.awaitStatus(http.StatusOK, "/api", from("198.51.100.7")...)

		list := "\ufeff; a list\r\n\r\n"
		for i := range 10_000 {
			list += fmt.Sprintf("10.%d.%d.0/24 # entry %d\r\n", i/256, i%256, i)
		}
		output, _ := a.cli("ban", "--all-zones", "--file", a.write("bad", strings.Replace(list, "10.39.0.0", "10.39.O.0", 1)), "--for", "1h")
		contains(t, output, "line 9987", `"10.39.O.0/24"`, "nothing was changed")
		contains(t, a.mustCLI("bans"), "Nobody is banned.")

		contains(t, a.mustCLI("ban", "--all-zones", "--file", a.write("good", list), "--for", "1h"), "Banned 10000 ranges in api", "Banned 10000 ranges in login")
		b.awaitStatus(http.StatusTooManyRequests, "/api", from("10.39.15.1")...)
		b.awaitStatus(http.StatusTooManyRequests, "/login", from("10.0.0.1")...)
		b.expect("/api", []int{200}, from("10.39.16.1")...)

		a.mustCLI("unban", "login", "--file", "good")
		output, _ = a.cli("ban", "--all-zones", "192.0.2.0/24", "--for", "1h")
		contains(t, output, "only some zones", "zone api", "over 10000")
		b.awaitStatus(http.StatusTooManyRequests, "/login", from("192.0.2.1")...)
		b.expect("/login", []int{200}, from("10.0.0.1")...)
	})
}

func TestBadRangesAndListsAreRefused(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "2/1h"))
	for want, args := range map[string][]string{
		"the widest is /8":          {"api", "10.0.0.0/7"},
		"::/0 is too wide":          {"--all-zones", "::/0"},
		"line 2: 0.0.0.0/0 is too":  {"api", "--file", n.write("all", "192.0.2.1\r0.0.0.0/0")},
		"has no address or range":   {"api", "--file", n.write("empty", "# nothing\n")},
		`"192.0.2.1 192.0.2.2" is`:  {"api", "--file", n.write("two", "192.0.2.1 192.0.2.2")},
		"takes the place of a key":  {"api", "k", "--file", "two"},
		"no such file":              {"api", "--file", "missing"},
		"only top --live takes sev": {"api", "k", "--address", "127.0.0.1:1", "--address", "127.0.0.1:2"},
	} {
		output, _ := n.cli(append([]string{"ban", "--for", "1h"}, args...)...)
		contains(t, output, want)
	}
	contains(t, n.mustCLI("bans"), "Nobody is banned.")
}
