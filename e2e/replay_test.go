package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
)

// The window outlasts the test, so the refusals do not depend on its speed.
const replayedSite = `
	sliding_ratelimit /api/* 12/1h {
		zone api
		key  {header.X-Api-Key}
	}
	error /api/broken 502
	respond ok`

// The access log goes where Caddy's other messages do, among them errors that
// repeat their request.
func TestReplayGivesTheRefusalsOfTheServer(t *testing.T) {
	t.Parallel()
	t.Run("json", func(t *testing.T) { testReplay(t, "log") })
	t.Run("console", func(t *testing.T) { testReplay(t, "log {\nformat console {\nduration_format nanos\n}\n}") })
}

func testReplay(t *testing.T, logDirective string) {
	t.Parallel()
	n := startCaddy(t, logDirective+replayedSite)

	// Each client is what the admin API is asked about it, and the headers it sends.
	clients := []struct {
		identity string
		headers  []string
	}{
		{`{"key":"alpha"}`, []string{"X-Api-Key", "alpha", "X-Forwarded-For", "192.0.2.1"}},
		{`{"key":"alpha"}`, []string{"X-Api-Key", "alpha", "X-Forwarded-For", "192.0.2.2"}},
		{`{"key":"bêta \"2\""}`, []string{"X-Api-Key", `bêta "2"`, "Authorization", "Bearer secret"}},
		{`{"ip":"192.0.2.1"}`, []string{"X-Forwarded-For", "192.0.2.1"}},
		{`{"ip":"192.0.2.1"}`, []string{"X-Forwarded-For", "192.0.2.1", "X-Api-Key", "one", "X-Api-Key", "two"}},
		{`{"ip":"2001:db8::1"}`, []string{"X-Forwarded-For", "2001:db8::1"}},
		{`{"ip":"2001:db8::1"}`, []string{"X-Forwarded-For", "2001:db8::2"}},
	}
	paths := []string{"/api/a", "//API/b?c=d", "/%61pi/c", "/api/broken", "/api", "/static/../api/d"}
	const requests = 7 * 6 * 5

	var mu sync.Mutex
	refusedByIdentity := map[string]int{}
	statuses := inParallel(8, requests, func(i int) reply {
		client := clients[i%len(clients)]
		r := n.get(paths[i%len(paths)], client.headers...)
		if r.status == http.StatusTooManyRequests {
			mu.Lock()
			defer mu.Unlock()
			refusedByIdentity[client.identity]++
		}
		return r
	})
	if len(refusedByIdentity) != 4 || statuses[0] > 0 {
		t.Fatalf("the server answered %v, and refused %v", statuses, refusedByIdentity)
	}
	want := map[string]int{}
	for identity, refused := range refusedByIdentity {
		want[n.shownKey(identity)] = refused
	}

	n.await("every request to be logged", func() bool { return strings.Count(n.Log(), "handled request") == requests })
	log := n.write("caddy.log", n.Log())
	refused, byKey := n.replay("--rate", "12/1h", "--key", "{header.X-Api-Key}", "--path", "/api/*", log)
	if refused != statuses[http.StatusTooManyRequests] || !maps.Equal(byKey, want) {
		t.Errorf("replay refuses %d, %v; the server refused %d, %v", refused, byKey, statuses[http.StatusTooManyRequests], want)
	}

	output, err := n.command("sliding-ratelimit", "replay", "--key", "{header.Authorization}", log).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
		t.Errorf("a redacted key ended with %v, not with status 1", err)
	}
	contains(t, string(output), "the log redacts {http.request.header.Authorization}")
}

// The server trusts its sender, and its log is then made to read as if it had not.
func TestReplayFindsTheClientThatCaddyFinds(t *testing.T) {
	t.Parallel()
	n := startCaddyWith(t, func(n *node) string {
		return strings.Replace(n.caddyfile("log\nrespond ok"), "trusted_proxies_strict", "", 1)
	})
	forwarded := [][]string{
		{"192.0.2.1"}, {"192.0.2.2, 10.0.0.1"}, {"unknown , 192.0.2.3"}, {"192.0.2.4:4711"}, {"unknown, 192.0.2.5:4711"},
		{"[2001:db8::1]:4711"}, {"fe80::1%eth0"}, {"::ffff:192.0.2.6"}, {"unknown", "192.0.2.7"}, {"unknown"}, {},
	}
	for _, values := range forwarded {
		var headers []string
		for _, value := range values {
			headers = append(headers, "X-Forwarded-For", value)
		}
		n.get("/", headers...)
	}
	n.await("every request to be logged", func() bool { return strings.Count(n.Log(), "handled request") == len(forwarded) })
	_, want := n.replay("--rate", "0/1s", n.write("trusting.log", n.Log()))

	log := n.write("doubting.log", regexp.MustCompile(`"client_ip":"[^"]*"`).ReplaceAllString(n.Log(), `"client_ip":"127.0.0.1"`))
	_, without := n.replay("--rate", "0/1s", log)
	_, with := n.replay("--rate", "0/1s", "--trusted-proxies", "private_ranges", log)
	if len(without) != 1 || len(want) != 10 || !maps.Equal(with, want) {
		t.Errorf("replay finds %v without the flag and %v with it; Caddy found %v", without, with, want)
	}
}

func TestReplayKnowsTheFilesThatCaddyRolls(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, "log {\noutput file access.log {\nroll_size 1MiB\n}\n}\nrespond ok")
	const requests = 150
	for range requests {
		n.get("/", "Padding", strings.Repeat("x", 10_000))
	}
	n.await("the log to be rolled and compressed", func() bool {
		files, _ := filepath.Glob(filepath.Join(n.dir, "access*"))
		return len(files) == 2 && strings.HasSuffix(files[0], ".gz")
	})
	n.await("replay to count every request", func() bool {
		refused, _ := n.replay("--rate", "0/1s", "access*")
		return refused == requests
	})

	output, err := n.command("sliding-ratelimit", "replay", "access.log*").Output()
	if err != nil {
		t.Fatal(err)
	}
	contains(t, string(output), "access.log has 1 rolled file that you did not name")
}

// shownKey returns a key of the zone api as the admin API shows it.
func (n *node) shownKey(identity string) string {
	n.t.Helper()
	var inspected struct{ Key string }
	r := n.admin(http.MethodPost, "/sliding_ratelimit/zones/api/inspect", identity, "Content-Type", "application/json")
	if err := json.Unmarshal([]byte(r.body), &inspected); err != nil || inspected.Key == "" {
		n.t.Fatalf("inspecting %s: %d %s", identity, r.status, r.body)
	}
	return inspected.Key
}

// replay returns the refusals of a single candidate, in all and by key.
func (n *node) replay(args ...string) (refused int, byKey map[string]int) {
	n.t.Helper()
	output, err := n.command(append([]string{"sliding-ratelimit", "replay", "--json"}, args...)...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, exit.Stderr)
	}
	var report struct {
		Candidates [1]struct {
			Refused int
			TopKeys []struct {
				Key     string
				Refused int
			} `json:"top_keys"`
		}
	}
	if err := errors.Join(err, json.Unmarshal(output, &report)); err != nil {
		n.t.Fatal(err)
	}
	byKey = map[string]int{}
	for _, key := range report.Candidates[0].TopKeys {
		byKey[key.Key] = key.Refused
	}
	return report.Candidates[0].Refused, byKey
}
