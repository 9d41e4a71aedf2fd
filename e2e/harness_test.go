// Package e2e tests the real binary against real servers.
package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// binary is Caddy with the module, built with the race detector if the tests are.
var binary string

func TestMain(m *testing.M) {
	// Most of these tests wait for a timeout or a failover, so three fit on a core. The
	// command line is parsed later, and wins.
	if err := flag.Set("test.parallel", strconv.Itoa(3*runtime.GOMAXPROCS(0))); err != nil {
		panic(err)
	}
	dir, err := os.MkdirTemp("", "srl")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	binary = filepath.Join(dir, "caddy")

	args := []string{"build", "-ldflags=-s -w", "-o", binary}
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race")
	}
	if output, err := exec.Command("go", append(args, "../cmd/caddy")...).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("building Caddy: %v\n%s", err, output))
	}
	testserver.Main(m)
}

// node is a running Caddy with one site. It trusts X-Forwarded-For from
// loopback, so that a test can be any client.
type node struct {
	*testserver.Process
	t            testing.TB
	dir          string
	port         int
	url          string
	adminAddress string
	client       *http.Client
}

// startCaddy serves a site with the given directives.
func startCaddy(t testing.TB, directives string) *node {
	t.Helper()
	return startCaddyWith(t, func(n *node) string { return n.caddyfile(directives) })
}

// startCaddyWith takes the whole Caddyfile, which depends on the node's ports.
func startCaddyWith(t testing.TB, caddyfile func(n *node) string) *node {
	t.Helper()
	n := &node{t: t, dir: testserver.Dir(t), port: testserver.Port(t), adminAddress: testserver.Address(testserver.Port(t))}
	n.url = "http://" + testserver.Address(n.port)
	n.client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: 100}}
	n.write("Caddyfile", caddyfile(n))
	n.Process = testserver.Run(n.t, func() *exec.Cmd { return n.command("run", "--config", "Caddyfile") }, testserver.Listening(testserver.Address(n.port)))
	n.awaitLog("serving initial configuration")
	n.t.Cleanup(func() {
		n.terminate()
		// The log is read after the stop, which has races of its own.
		if _, race, found := strings.Cut(n.Log(), "DATA RACE"); found {
			n.t.Errorf("Caddy has a data race:%s", race[:min(len(race), 6000)])
		}
	})
	return n
}

// terminate stops the node if it runs, and checks that it exits cleanly.
func (n *node) terminate() {
	n.t.Helper()
	n.client.CloseIdleConnections()
	if err := n.Terminate(); err != nil {
		n.t.Errorf("Caddy did not stop cleanly: %v", err)
	}
}

func (n *node) caddyfile(directives string) string {
	return fmt.Sprintf(`{
	admin %s
	persist_config off
	metrics
	servers {
		trusted_proxies static 127.0.0.1/32
		trusted_proxies_strict
		protocols h1 h2c
	}
}

http://:%d {
	bind 127.0.0.1
%s
}
`, n.adminAddress, n.port, directives)
}

// write puts a file into the node's working directory, and returns its path.
func (n *node) write(name, content string) string {
	n.t.Helper()
	path := filepath.Join(n.dir, name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		n.t.Fatal(err)
	}
	return path
}

func (n *node) command(args ...string) *exec.Cmd {
	cmd := exec.Command(binary, args...)
	cmd.Dir = n.dir
	cmd.Env = append(os.Environ(), "XDG_CONFIG_HOME="+n.dir, "XDG_DATA_HOME="+n.dir, "GORACE=atexit_sleep_ms=0")
	return cmd
}

// cli runs caddy sliding-ratelimit against the node, and returns what it printed.
func (n *node) cli(args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := n.command(slices.Concat([]string{"sliding-ratelimit"}, args, []string{"--config", "Caddyfile"})...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		// A crash or a data race has another status, and must not pass for a refusal.
		if cmd.ProcessState.ExitCode() != 1 || strings.Contains(stderr.String(), "DATA RACE") {
			n.t.Errorf("%v broke: %v\n%s", args, err, &stderr)
		}
		return stderr.String(), err
	}
	return stdout.String(), nil
}

// reply is a response. Its status is 0 if the request failed.
type reply struct {
	status int
	header http.Header
	body   string
}

func send(client *http.Client, method, url, body string, headers ...string) reply {
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return reply{body: err.Error()}
	}
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Add(pair[0], pair[1])
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	response, err := client.Do(request)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return reply{body: err.Error()}
	}
	return reply{response.StatusCode, response.Header, string(text)}
}

// get takes headers as names and values in turn.
func (n *node) get(path string, headers ...string) reply {
	return send(n.client, http.MethodGet, n.url+path, "", headers...)
}

// expect sends a request for each wanted status.
func (n *node) expect(path string, want []int, headers ...string) {
	n.t.Helper()
	var got []int
	for range want {
		got = append(got, n.get(path, headers...).status)
	}
	if !slices.Equal(got, want) {
		n.t.Errorf("%s %v: got %v; want %v", path, headers, got, want)
	}
}

// Caddy replaces its admin endpoint at each reload, so no connection is kept.
var adminClient = &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}

func (n *node) admin(method, path, body string, headers ...string) reply {
	return send(adminClient, method, "http://"+n.adminAddress+path, body, headers...)
}

func (n *node) tryLoad(caddyfile string) reply {
	return n.admin(http.MethodPost, "/load", caddyfile, "Content-Type", "text/caddyfile", "Cache-Control", "must-revalidate")
}

func (n *node) reload(directives string) {
	n.t.Helper()
	n.load(n.caddyfile(directives))
}

func (n *node) load(caddyfile string) {
	n.t.Helper()
	// After a load of over ten seconds, Caddy says that it has given up on the old endpoint.
	stops := func() int {
		return len(n.logged("stopped previous server")) + len(n.logged("stopping current admin endpoint"))
	}
	before := stops()
	if r := n.tryLoad(caddyfile); r.status != http.StatusOK {
		n.t.Fatalf("reloading: %d %s", r.status, r.body)
	}
	n.client.CloseIdleConnections()
	n.await("the old admin endpoint to stop", func() bool { return stops() > before })
}

// scrape returns the text of the node's metrics.
func (n *node) scrape() string {
	n.t.Helper()
	r := n.admin(http.MethodGet, "/metrics", "")
	// An admin endpoint that a reload is replacing may drop a connection.
	for tries := 1; r.status == 0 && tries < 3; tries++ {
		time.Sleep(100 * time.Millisecond)
		r = n.admin(http.MethodGet, "/metrics", "")
	}
	if r.status != http.StatusOK {
		n.t.Fatalf("scraping: %d %s", r.status, r.body)
	}
	return r.body
}

// metrics returns the module's series, without the prefix of their names. Use
// metric to read one, since the map gives 0 for a series that is missing.
func (n *node) metrics() map[string]float64 {
	n.t.Helper()
	series := map[string]float64{}
	for line := range strings.Lines(n.scrape()) {
		if line, ours := strings.CutPrefix(line, "caddy_sliding_ratelimit_"); ours {
			name, text, _ := strings.Cut(strings.TrimSpace(line), " ")
			value, err := strconv.ParseFloat(text, 64)
			if err != nil {
				n.t.Fatalf("%s: %v", name, err)
			}
			series[name] = value
		}
	}
	return series
}

// metric returns the value of a series that must exist.
func (n *node) metric(series string) float64 {
	n.t.Helper()
	value, found := n.metrics()[series]
	if !found {
		n.t.Fatalf("there is no series %s", series)
	}
	return value
}

// logged returns the log lines whose message contains the given text.
func (n *node) logged(message string) (lines []string) {
	for line := range strings.Lines(n.Log()) {
		var entry struct{ Msg string }
		if strings.Contains(line, message) && json.Unmarshal([]byte(line), &entry) == nil && strings.Contains(entry.Msg, message) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (n *node) await(what string, done func() bool) {
	n.t.Helper()
	testserver.Eventually(n.t, what, func() error {
		if !done() {
			return os.ErrDeadlineExceeded
		}
		return nil
	})
}

// awaitLog returns the first line with the message.
func (n *node) awaitLog(message string) string {
	n.t.Helper()
	n.await("a log line with "+message, func() bool { return len(n.logged(message)) > 0 })
	return n.logged(message)[0]
}

// expectNoTrouble checks that the store decided every request, and was blamed for nothing.
func (n *node) expectNoTrouble() {
	n.t.Helper()
	metrics := n.metrics()
	for _, name := range []string{"fallback_decisions_total", "store_errors_total"} {
		found := false
		for series, value := range metrics {
			if strings.HasPrefix(series, name+"{") {
				found = true
				if value > 0 {
					n.t.Errorf("%s is %v", series, value)
				}
			}
		}
		if !found {
			n.t.Errorf("there is no series of %s", name)
		}
	}
	if lines := n.logged("store "); len(lines) > 0 {
		n.t.Errorf("the log has %d lines about the store, the first being %s", len(lines), lines[0])
	}
}

// inParallel shares requests among workers, and counts the statuses.
func inParallel(workers, requests int, request func(i int) reply) map[int]int {
	statuses := map[int]int{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for worker := range workers {
		wg.Go(func() {
			for i := worker; i < requests; i += workers {
				status := request(i).status
				mu.Lock()
				statuses[status]++
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return statuses
}

func contains(t testing.TB, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in:\n%s", want, text)
		}
	}
}
