package e2e

import (
	"fmt"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// eachOnError has a zone for each choice, named after it.
func eachOnError(block string) (site string) {
	for _, choice := range []string{"local", "allow", "deny"} {
		site += zoneAt(choice, "2/1h", "on_error "+choice, block)
	}
	return site
}

func (n *node) expectOnError(key string) {
	n.t.Helper()
	n.expect("/local", []int{200, 200, 429}, "X-Key", key)
	n.expect("/allow", []int{200, 200, 200}, "X-Key", key)
	if r := n.get("/allow", "X-Key", key); r.header.Get("RateLimit") != "" {
		n.t.Errorf("allow sent %v", r.header)
	}
	if r := n.get("/deny", "X-Key", key); r.status != http.StatusServiceUnavailable || r.header.Get("Retry-After") != "1" {
		n.t.Errorf("deny answered %+v", r)
	}
}

var freshKeys atomic.Int64

// awaitSharedCounting waits until the nodes admit the limit of /deny between
// them, for enough fresh keys to reach every shard. Forty miss one of three once in ten million tries.
func awaitSharedCounting(a, b *node) {
	a.t.Helper()
	a.await("shared counting", func() bool {
		for range 40 {
			key := fmt.Sprint("fresh", freshKeys.Add(1))
			for i, n := range []*node{a, b, a, b} {
				if n.get("/deny", "X-Key", key).status != []int{200, 200, 429, 429}[i] {
					return false
				}
			}
		}
		return true
	})
}

func TestAnOutageIsCalmAndEndsUnaided(t *testing.T) {
	t.Parallel()
	for fault, steps := range map[string][2]func(*testserver.Process){
		"killed": {(*testserver.Process).Kill, (*testserver.Process).Start},
		"frozen": {(*testserver.Process).Freeze, (*testserver.Process).Thaw},
	} {
		t.Run(fault, func(t *testing.T) {
			forOwnStores(t, func(t *testing.T, s *server) {
				site := eachOnError(s.block("timeout 1s"))
				a, b := startCaddy(t, site), startCaddy(t, site)
				awaitSharedCounting(a, b)
				downs, ups := len(a.logged("store down")), len(a.logged("store up"))

				steps[0](s.Process)
				// The margin is for a busy machine, and well short of the drivers' own timeouts.
				inParallel(9, 9, func(i int) reply {
					began := time.Now()
					r := a.get([]string{"/local", "/allow", "/deny"}[i%3], "X-Key", "early"+strconv.Itoa(i))
					if took := time.Since(began); took > 3*time.Second || r.status != []int{200, 200, 503}[i%3] {
						t.Errorf("request %d got %d after %s", i, r.status, took)
					}
					return r
				})
				a.await("the breaker", func() bool { return a.metric(`store_up{zone="deny"}`) == 0 })

				const calls = `store_duration_seconds_count{zone="local"}`
				before := a.metric(calls)
				a.expectOnError("during")
				a.reload(site)
				a.expectOnError("after a reload")
				if after := a.metric(calls); after != before || before == 0 {
					t.Errorf("%v requests waited for a store that is down", after-before)
				}
				startCaddy(t, site).awaitLog("store down")

				steps[1](s.Process)
				awaitSharedCounting(a, b)
				a.await("the outage's end in the log", func() bool { return len(a.logged("store up")) > ups })
				if down, up := a.logged("store down")[downs:], a.logged("store up")[ups:]; len(down) != 1 || len(up) != 1 {
					t.Errorf("want one line each way; got %q and %q", down, up)
				}
			})
		})
	}
}

func TestARedisThatRefusesWritesIsNamedOnce(t *testing.T) {
	t.Parallel()
	const password = "s3cret-pw"
	for cause, commands := range map[string][2][]any{
		"OOM":       {{"config", "set", "maxmemory", 1}, {"config", "set", "maxmemory", 0}},
		"READONLY":  {{"replicaof", "127.0.0.1", testserver.Port(t)}, {"replicaof", "no", "one"}},
		"WRONGPASS": {{"acl", "setuser", "caddy", "resetpass", ">other"}, {"acl", "setuser", "caddy", ">" + password}},
	} {
		t.Run(cause, func(t *testing.T) {
			t.Parallel()
			redis := testserver.StartRedis(t, "user caddy on >"+password+" ~* +@all")
			n := startCaddy(t, eachOnError(redisServer(redis).block(patient, "username caddy", "password "+password)))
			awaitSharedCounting(n, n)

			redis.Do(commands[0]...)
			redis.Do("client", "kill", "user", "caddy")
			n.expectOnError("first")
			contains(t, n.awaitLog("store down"), cause)
			n.expectOnError("second")

			redis.Do(commands[1]...)
			awaitSharedCounting(n, n)
			if log := n.Log(); strings.Count(log, cause) != 1 || strings.Contains(log, password) || strings.Contains(log, "redis: ") {
				t.Errorf("the log should name the cause once, in JSON, and never the password:\n%s", log)
			}
		})
	}
}

func TestOneBadKeyDoesNotTakeTheStoreDown(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	n := startCaddy(t, eachOnError(redisServer(redis).block(patient)))
	n.expect("/deny", []int{200}, "X-Key", "bad")
	redis.Do("set", redis.Keys("srl:v1:deny:log:*")[0], "nonsense")

	got := inParallel(10, 400, func(i int) reply { return n.get("/deny", "X-Key", []string{"bad", strconv.Itoa(i)}[i%2]) })
	if got[200] != 200 || got[503] != 200 || len(n.logged("store down")) > 0 {
		t.Errorf("got %v and %q", got, n.logged("store down"))
	}
	contains(t, n.awaitLog("store call failed"), "corrupt")
	n.admin(http.MethodPost, "/sliding_ratelimit/zones/deny/reset", `{"key": "bad"}`)
	n.expect("/deny", []int{200, 200, 429}, "X-Key", "bad")
}

// underLoad runs disturb while requests flow to two nodes. They must share
// counts before it and after, and the statuses of those requests are returned.
func underLoad(t *testing.T, block string, disturb func(n *node)) map[int]int {
	site := eachOnError(block)
	a, b := startCaddy(t, site), startCaddy(t, site)
	awaitSharedCounting(a, b)

	var stop atomic.Bool
	var mu sync.Mutex
	var load sync.WaitGroup
	statuses := map[int]int{}
	for _, n := range []*node{a, b, a, b} {
		load.Go(func() {
			for i := 0; i < 20_000 && !stop.Load(); i++ {
				status := n.get("/deny", "X-Key", fmt.Sprint("load", freshKeys.Add(1))).status
				mu.Lock()
				statuses[status]++
				mu.Unlock()
				time.Sleep(5 * time.Millisecond) // leaves the servers some of the machine
			}
		})
	}
	finish := func() { stop.Store(true); load.Wait() }
	defer finish()
	disturb(a)
	awaitSharedCounting(a, b)
	finish()
	return statuses
}

func expectUnnoticed(t *testing.T, statuses map[int]int) {
	t.Helper()
	if len(statuses) != 1 || statuses[http.StatusOK] == 0 {
		t.Errorf("clients saw %v; want only 200", statuses)
	}
}

func TestFlushedScriptsGoUnnoticed(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	expectUnnoticed(t, underLoad(t, redisServer(redis).block(patient), func(n *node) {
		for i := range 30 {
			redis.Do("script", "flush")
			n.expect("/deny", []int{200, 200, 429}, "X-Key", strconv.Itoa(i))
		}
	}))
}

func TestAKeyThatTheStoreRefusedStaysRefusedWithoutIt(t *testing.T) {
	forOwnStores(t, func(t *testing.T, s *server) {
		block := s.block(patient)
		site := zoneAt("banned", "1/1h", "ban 2h", block) + zoneAt("refused", "1/1h", block) +
			zoneAt("login", "1/1h", "count status 401", "ban 2h", block) + "respond /login 401"
		n := startCaddy(t, site)
		n.expect("/banned", []int{200, 429})
		n.expect("/refused", []int{200, 429})
		n.expect("/login", []int{401})

		s.Kill()
		n.reload(site) // so the store is asked again, though a second may not have passed
		for path, least := range map[string]int{"/banned": 7000, "/refused": 3400, "/login": 7000} {
			r := n.get(path)
			if wait, _ := strconv.Atoi(r.header.Get("Retry-After")); r.status != http.StatusTooManyRequests || wait < least {
				t.Errorf("%s: got %+v", path, r)
			}
			if n.metric(`fallback_decisions_total{zone="`+path[1:]+`"}`) != 1 {
				t.Errorf("%s was not decided by the fallback", path)
			}
		}
		n.expect("/banned", []int{200, 429}, "X-Key", "another")
	})
}

func TestANodeThatStallsDoesNotBlameItsStore(t *testing.T) {
	forOwnStores(t, func(t *testing.T, s *server) {
		const timeout = 2 * time.Second
		relay := s.behindRelay(t)
		n := startCaddy(t, eachOnError(s.block("timeout "+timeout.String())))
		awaitSharedCounting(n, n)

		// The node stops between its question and the store's answer.
		relay.SetRoundTrip(timeout / 16)
		asked := relay.Requests()
		statuses := make(chan map[int]int)
		go func() {
			statuses <- inParallel(20, 20, func(int) reply { return n.get("/deny", "X-Key", "stalled") })
		}()
		n.await("the question", func() bool { return relay.Requests() > asked })
		stall := func() {
			n.Freeze()
			time.Sleep(timeout + timeout/4)
			n.Thaw()
		}
		stall()
		if s.postgres != nil {
			// It has hung up by now, so the node runs the batch again on a new connection.
			s.postgres.Await("t", "SELECT count(*) > 0 FROM pg_stat_activity WHERE state = 'idle in transaction'")
			stall()
		}
		relay.SetRoundTrip(0)

		if got, want := <-statuses, map[int]int{200: 2, 429: 18}; !maps.Equal(got, want) {
			t.Errorf("got %v; want %v", got, want)
		}
		n.expectNoTrouble()
	})
}

func TestAConnectionClosedWhileIdleFailsNoRequest(t *testing.T) {
	t.Parallel()
	t.Run("redis over TLS", func(t *testing.T) {
		t.Parallel()
		redis, address, tls := startTLSRedis(t)
		n := startCaddy(t, zoneAt("api", "2/1h", "on_error deny", "redis "+address+" {\n"+patient+"\n"+tls+"\n}"))
		redis.Do("config", "set", "timeout", 1)
		for _, want := range []int{200, 200, 429} {
			n.expect("/api", []int{want})
			redis.Await("connected_clients:1\r", "info", "clients")
		}
		n.expectNoTrouble()
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		postgres := testserver.StartPostgres(t)
		postgres.Query("ALTER DATABASE postgres SET idle_session_timeout = 300")
		n := startCaddy(t, zoneAt("api", "2/1h", "on_error deny", postgresServer(postgres).block(patient)))
		for _, want := range []int{200, 200, 429} {
			n.expect("/api", []int{want})
			postgres.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")
		}
		n.expectNoTrouble()
	})
}

func TestAnIdleNodeLeavesItsStoreAlone(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		relay := s.behindRelay(t)
		n := startCaddy(t, zoneAt("api", "2/1h", s.block(patient)))
		n.expect("/api", []int{200})
		if relay.Requests() == 0 {
			t.Fatal("the node has not used the relay")
		}
		// The node may still tidy up after its start.
		testserver.Eventually(t, "six seconds without a request", func() error {
			before := relay.Requests()
			time.Sleep(6 * time.Second)
			if sent := relay.Requests() - before; sent > 0 {
				return fmt.Errorf("the relay got %d, and the last was %q", sent, relay.LastRequest())
			}
			return nil
		})
	})
}
