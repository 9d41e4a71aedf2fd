package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// server is a running store.
type server struct {
	*testserver.Process
	postgres  *testserver.Postgres // nil for another store
	address   string
	namespace string                      // the option that keeps a test apart from others on the server
	line      func(address string) string // opens the store's block in a Caddyfile
	dump      func() string               // all that it holds
}

// patient keeps a busy machine from turning into a store outage.
const patient = "timeout 20s"

// block returns the store's block with the given options, or nothing for memory.
func (s *server) block(options ...string) string {
	if s.line == nil {
		return ""
	}
	return s.line(s.address) + "\n" + s.namespace + "\n" + strings.Join(options, "\n") + "\n}"
}

func redisServer(nodes ...*testserver.Redis) *server {
	return &server{
		Process: nodes[0].Process, address: nodes[0].Address,
		line: func(address string) string {
			if len(nodes) > 1 {
				return "redis " + strings.Join(testserver.Addresses(nodes), " ") + " {\ncluster"
			}
			return "redis " + address + " {"
		},
		dump: func() string { return dumpRedis(nodes, "*") },
	}
}

func sharedRedisServer(nodes ...*testserver.Redis) *server {
	s, prefix := redisServer(nodes...), testserver.Namespace()
	s.namespace, s.dump = "prefix "+prefix, func() string { return dumpRedis(nodes, prefix+":*") }
	return s
}

func dumpRedis(nodes []*testserver.Redis, pattern string) (dump string) {
	for _, node := range nodes {
		dump += node.Do("eval", `local all = ''
			for _, key in ipairs(redis.call('KEYS', ARGV[1])) do all = all .. key .. (redis.call('GET', key) or '') end
			return all`, 0, pattern)
	}
	return dump
}

func postgresServer(p *testserver.Postgres) *server {
	return &server{
		Process: p.Process, postgres: p, address: p.Address,
		line: func(address string) string { return "postgres " + testserver.PostgresURL("postgres", address) + " {" },
		dump: func() string { return dumpPostgres(p, "sliding_ratelimit") },
	}
}

func sharedPostgresServer(p *testserver.Postgres) *server {
	s, table := postgresServer(p), testserver.Namespace()
	s.namespace, s.dump = "table "+table, func() string { return dumpPostgres(p, table) }
	return s
}

func dumpPostgres(p *testserver.Postgres, table string) string {
	return p.Query("SELECT string_agg(key || encode(state, 'escape'), '') FROM " + table)
}

// behindRelay makes the store's block lead through a relay.
func (s *server) behindRelay(t *testing.T) *testserver.Relay {
	relay := testserver.StartRelay(t, s.address)
	s.address = relay.Address
	return relay
}

// sharedServers give each test a namespace on a server that others use too.
var sharedServers = map[string]func(t *testing.T) *server{
	"memory":  func(*testing.T) *server { return &server{dump: func() string { return "" }} },
	"redis":   func(t *testing.T) *server { return sharedRedisServer(testserver.SharedRedis(t)) },
	"cluster": func(t *testing.T) *server { return sharedRedisServer(testserver.SharedCluster(t)...) },
	"sharded": func(t *testing.T) *server {
		proxy := testserver.StartShardingProxy(t, testserver.StartRedis(t), testserver.StartRedis(t))
		return &server{address: proxy, line: func(address string) string { return "redis " + address + " {\nsharded" }}
	},
	"postgres": func(t *testing.T) *server { return sharedPostgresServer(testserver.SharedPostgres(t)) },
}

// ownServers are for tests that stop a server, or look at all that it does.
var ownServers = map[string]func(t *testing.T) *server{
	"redis":    func(t *testing.T) *server { return redisServer(testserver.StartRedis(t)) },
	"postgres": func(t *testing.T) *server { return postgresServer(testserver.StartPostgres(t)) },
}

func forStores(t *testing.T, names string, test func(t *testing.T, s *server)) {
	forServers(t, sharedServers, names, test)
}

// forStoresInTurn is for a test that keeps the cores busy. It runs beside tests that
// wait, but on one store at a time, so that it does not starve them.
func forStoresInTurn(t *testing.T, names string, test func(t *testing.T, s *server)) {
	t.Parallel()
	for name := range strings.FieldsSeq(names) {
		t.Run(name, func(t *testing.T) { test(t, sharedServers[name](t)) })
	}
}

func forOwnStores(t *testing.T, test func(t *testing.T, s *server)) {
	forServers(t, ownServers, "redis postgres", test)
}

func forServers(t *testing.T, servers map[string]func(*testing.T) *server, names string, test func(t *testing.T, s *server)) {
	t.Parallel()
	for name := range strings.FieldsSeq(names) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, servers[name](t))
		})
	}
}

// zoneAt limits /name by the header X-Key, in a zone of that name.
func zoneAt(name, rates string, options ...string) string {
	return fmt.Sprintf("sliding_ratelimit /%s %s {\nzone %[1]s\nkey {header.X-Key}\n%[3]s\n}\n", name, rates, strings.Join(options, "\n"))
}

func TestThreeNodesAdmitExactlyTheLimit(t *testing.T) {
	forStoresInTurn(t, "redis cluster postgres", func(t *testing.T, s *server) {
		// The counter's window is long, so that no bucket ends during the test.
		site := zoneAt("log", "100/1m", s.block(patient)) + zoneAt("counter", "100/366d", "algorithm counter", s.block(patient))
		nodes := []*node{startCaddy(t, site), startCaddy(t, site), startCaddy(t, site)}
		for _, path := range []string{"/log", "/counter"} {
			got := inParallel(100, 1000, func(i int) reply { return nodes[i%3].get(path) })
			if want := map[int]int{200: 100, 429: 900}; !maps.Equal(got, want) {
				t.Errorf("%s: got %v; want %v", path, got, want)
			}
		}
	})
}

func TestAnIdleStoreForgetsItsKeys(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		n := startCaddy(t, zoneAt("log", "5/5s", s.block(patient))+zoneAt("counter", "5/5s", "algorithm counter", s.block(patient)))
		n.expect("/log", []int{200})
		n.expect("/counter", []int{200})
		contains(t, s.dump(), "log:log:", "counter:counter:")
		n.await("the keys to go", func() bool {
			dump := s.dump()
			return !strings.Contains(dump, "log:log:") && !strings.Contains(dump, "counter:counter:")
		})
	})
}

func TestARequestWhoseReplyIsLostIsChargedOnce(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		relay := s.behindRelay(t)
		n := startCaddy(t, zoneAt("lossy", "10/1h", s.block(patient)))
		n.expect("/lossy", []int{200, 200})

		// Redis runs the first message that names the key. PostgreSQL commits with the second.
		relay.CutReplyTo("lossy:log:", strings.Count(s.block(), "postgres ")+1)
		n.expect("/lossy", []int{200})
		if relay.Armed() || n.metric(`fallback_decisions_total{zone="lossy"}`) != 1 {
			t.Fatal("no reply was lost")
		}
		if remaining := n.get("/lossy").header.Get("RateLimit-Remaining"); remaining != "6" {
			t.Errorf("%s remain after four requests; want 6", remaining)
		}
	})
}

func TestAFloodFromARefusedKeyBarelyReachesRedis(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	n := startCaddy(t, zoneAt("api", "1/1h", redisServer(redis).block(patient)))
	n.expect("/api", []int{200, 429}, "X-Key", "0")

	before, began := redis.ScriptCalls(), time.Now()
	got, _ := fleet{n}.flood("/api", 16, 1, 10_000)
	calls, seconds := redis.ScriptCalls()-before, int(time.Since(began).Seconds())+1
	if got[http.StatusTooManyRequests] != 10_000 || before == 0 || calls > 5*seconds {
		t.Errorf("got %v with %d calls in %d s", got, calls, seconds)
	}
}

func TestParallelGuessesOnThreeNodesReachTheBackendThreeTimes(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		site := zoneAt("login", "3/5m", "count status 401", "ban 1h", s.block(patient)) + "respond 401"
		nodes := []*node{startCaddy(t, site), startCaddy(t, site), startCaddy(t, site)}
		got := inParallel(30, 30, func(i int) reply { return nodes[i%3].get("/login") })
		if want := map[int]int{401: 3, 429: 27}; !maps.Equal(got, want) {
			t.Errorf("got %v; want %v", got, want)
		}
		for _, n := range nodes {
			n.await("the ban", func() bool {
				wait, _ := strconv.Atoi(n.get("/login").header.Get("Retry-After"))
				return wait > 3000
			})
		}
	})
}
