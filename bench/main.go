// Command bench measures sliding_ratelimit beside its peers, on loopback, and
// prints Markdown tables. It runs on Linux, from its own directory:
//
//	go run -C bench . [flags] [suite...]
//
// The suites are proxy, distance, leases, admitted, waiting, customers, scans, bodies,
// outage, fair, flows, attack, handler, memory, persist, redis, postgres and replay; the default is all.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var (
	rounds      = flag.Int("rounds", 15, "interleaved rounds")
	replicas    = flag.Int("replicas", 3, "processes for each case of the proxy suite, which share its rounds")
	roundTime   = flag.Duration("time", time.Second, "length of one round of one case, in whole seconds")
	only        = flag.String("only", "", "in the proxy, leases and customers suites, run only the cases that match this regular expression, and their baselines")
	chartFile   = flag.String("chart", "", "write the chart of the proxy or the fair suite to this SVG file")
	profiles    = flag.String("profiles", "", "after the proxy suite's rounds, write a CPU profile of each of our cases to this directory")
	against     = flag.String("against", "", "a commit of this repository to compare with, in the proxy and distance suites")
	traefikPath = flag.String("traefik", "", "a Traefik binary to compare with")
	mholtPath   = flag.String("mholt", "", "a Caddy binary with mholt/caddy-ratelimit to compare with")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	suites := map[string]func(*session){
		"proxy": proxySuite, "distance": distanceSuite, "leases": leasesSuite, "admitted": admittedSuite, "waiting": waitingSuite,
		"customers": customersSuite, "scans": scansSuite, "bodies": bodiesSuite, "outage": outageSuite, "fair": fairSuite, "flows": flowsSuite, "attack": attackSuite,
		"handler": handlerSuite, "memory": memorySuite, "persist": persistSuite, "redis": redisSuite, "postgres": postgresSuite, "replay": replaySuite,
	}
	names := flag.Args()
	if len(names) == 0 {
		names = []string{"proxy", "distance", "leases", "admitted", "waiting", "customers", "scans", "bodies", "outage", "fair", "flows", "attack", "handler", "memory", "persist", "redis", "postgres", "replay"}
	}

	s := new(session)
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM, syscall.SIGPIPE)
	go func() { s.Fatal(<-interrupted) }()
	for _, name := range names {
		if suites[name] == nil {
			s.Fatalf("there is no suite %q", name)
		}
		suites[name](s)
		s.cleanUp()
	}
}

// session owns the processes and files of a suite. It implements testserver.T.
type session struct {
	mu       sync.Mutex
	cleanups []func()
}

func (s *session) Cleanup(cleanup func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, cleanup)
}

func (s *session) cleanUp() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	s.cleanups = nil
}

func (s *session) Fatal(args ...any) {
	s.cleanUp()
	log.Fatal(args...)
}

func (s *session) Fatalf(format string, args ...any) { s.Fatal(fmt.Sprintf(format, args...)) }
func (s *session) Skip(args ...any)                  { s.Fatal(args...) }
func (*session) Logf(format string, args ...any)     { log.Printf(format, args...) }
func (*session) Failed() bool                        { return false }
func (*session) Helper()                             {}

func (s *session) check(err error) {
	if err != nil {
		s.Fatal(err)
	}
}

// file writes a temporary file and returns its path.
func (s *session) file(name, content string) string {
	path := filepath.Join(testserver.Dir(s), name)
	s.check(os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (s *session) command(program string, args ...string) {
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	s.check(cmd.Run())
}

func (s *session) buildCaddy() string {
	binary := filepath.Join(testserver.Dir(s), "caddy")
	s.command("go", "build", "-o", binary, "./caddy")
	return binary
}

// buildEarlier builds the commit that -against names, or returns "" if there is none.
func (s *session) buildEarlier() string {
	if *against == "" {
		return ""
	}
	dir := testserver.Dir(s)
	s.command("git", "clone", "--quiet", "--no-checkout", "..", dir)
	s.command("git", "-C", dir, "checkout", "--quiet", *against)
	s.command("go", "build", "-C", filepath.Join(dir, "bench"), "-o", filepath.Join(dir, "earlier"), "./caddy")
	return filepath.Join(dir, "earlier")
}

func replaySuite(s *session) {
	fmt.Print("\n## Replay\n\n")
	s.command("go", "run", "./replay", "-caddy", s.buildCaddy())
}
