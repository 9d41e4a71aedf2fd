package e2e

import (
	"fmt"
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
// them, for enough fresh keys to reach every shard.
func awaitSharedCounting(a, b *node) {
	a.t.Helper()
	a.await("shared counting", func() bool {
		for range 12 {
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
			forStores(t, "redis postgres", func(t *testing.T, s *server) {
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
				a.await("the breaker", func() bool {
					up, present := a.metrics()[`store_up{zone="deny"}`]
					return present && up == 0
				})

				const calls = `store_duration_seconds_count{zone="local"}`
				before := a.metrics()[calls]
				a.expectOnError("during")
				a.reload(site)
				a.expectOnError("after a reload")
				if after := a.metrics()[calls]; after != before || before == 0 {
					t.Errorf("%v requests waited for a store that is down", after-before)
				}
				startCaddy(t, site).awaitLog("store down")

				steps[1](s.Process)
				awaitSharedCounting(a, b)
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
	redis.Do("set", redis.Client.Keys(t.Context(), "srl:v1:deny:*").Val()[0], "nonsense")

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

func TestCountingFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	sentinel, master, replica := testserver.StartSentinel(t, "user caddy on >watch +@all &*")
	block := fmt.Sprintf("redis %s {\nsentinel %s\nsentinel_username caddy\nsentinel_password watch\ntimeout 1s\n}", sentinel.Address, testserver.SentinelMaster)
	underLoad(t, block, func(*node) {
		contains(t, sentinel.Do("client", "list"), "user=caddy")
		master.Kill()
		replica.Await("role:master", "info", "replication")
	})
}

func TestASlotMigrationGoesUnnoticedAndKeepsCounts(t *testing.T) {
	t.Parallel()
	nodes := testserver.StartCluster(t, 0)
	expectUnnoticed(t, underLoad(t, redisServer(nodes...).block(patient), func(n *node) {
		n.expect("/local", []int{200})
		var from, to *testserver.Redis
		var key string
		for i, node := range nodes {
			if keys := node.Client.Keys(t.Context(), "srl:v1:local:*").Val(); len(keys) > 0 {
				from, to, key = node, nodes[(i+1)%3], keys[0]
			}
		}
		slot, target := from.Do("cluster", "keyslot", key), to.Do("cluster", "myid")
		to.Do("cluster", "setslot", slot, "importing", from.Do("cluster", "myid"))
		from.Do("cluster", "setslot", slot, "migrating", target)
		number, _ := strconv.Atoi(slot)
		for _, key := range from.Client.ClusterGetKeysInSlot(t.Context(), number, 1000).Val() {
			from.Do("migrate", "127.0.0.1", to.Port, key, 0, 10_000)
		}
		n.expect("/local", []int{200}) // by way of ASK
		to.Do("cluster", "setslot", slot, "node", target)
		from.Do("cluster", "setslot", slot, "node", target)
		n.expect("/local", []int{429}) // by way of MOVED
	}))
}

func TestCountingOutlivesAClusterMaster(t *testing.T) {
	t.Parallel()
	for fault, strike := range map[string]func(*testserver.Process){"killed": (*testserver.Process).Kill, "frozen": (*testserver.Process).Freeze} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			nodes := testserver.StartCluster(t, 1)
			underLoad(t, redisServer(nodes...).block("timeout 1s"), func(*node) {
				strike(nodes[0].Process)
				nodes[3].Await("role:master", "info", "replication")
			})
		})
	}
}
