package e2e

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// expectCountingWithin fails unless the store decides again in the promised time.
// Tests that use it do not run in parallel, so that the time is the node's own.
func (n *node) expectCountingWithin(promised time.Duration) {
	n.t.Helper()
	began := time.Now()
	n.await("the store to decide", func() bool { return n.get("/deny", "X-Key", fmt.Sprint("fresh", freshKeys.Add(1))).status == 200 })
	if took := time.Since(began); took > promised {
		n.t.Errorf("counting resumed after %s; want at most %s", took, promised)
	}
	awaitSharedCounting(n, n)
}

func TestCountingFollowsANameToTheNewPrimary(t *testing.T) {
	primary, successor := testserver.StartReplicated(t)
	s := redisServer(primary)
	name := s.behindRelay(t)
	n := startCaddy(t, eachOnError(s.block()))
	awaitSharedCounting(n, n)
	n.expect("/deny", []int{200}, "X-Key", "kept")
	primary.Do("wait", 1, 10_000)

	successor.Do("replicaof", "no", "one")
	primary.Do("replicaof", "127.0.0.1", successor.Port)
	name.LeadTo(successor.Address)
	n.expectCountingWithin(2 * time.Second)
	n.expect("/deny", []int{200, 429}, "X-Key", "kept")
}

func TestCountingLeavesAPostgresStandby(t *testing.T) {
	primary, standby := testserver.StartPostgres(t), testserver.StartPostgres(t)
	s := postgresServer(standby)
	name := s.behindRelay(t)
	n := startCaddy(t, eachOnError(s.block()))
	awaitSharedCounting(n, n)

	standby.BecomeStandby()
	n.await("the node to meet the standby", func() bool { return n.get("/deny").status == 503 && len(n.logged("store down")) > 0 })
	time.Sleep(time.Second) // lets it connect there, if it went down during the restart
	name.LeadTo(primary.Address)
	n.expectCountingWithin(2 * time.Second)
}

func sentinelBlock(timeout string, sentinels ...*testserver.Redis) string {
	return fmt.Sprintf("redis %s {\nsentinel %s\n%s\n}", strings.Join(testserver.Addresses(sentinels), " "), testserver.SentinelMaster, timeout)
}

func TestCountingOutlivesAFrozenMasterAndItsSentinel(t *testing.T) {
	master, replica := testserver.StartReplicated(t)
	var sentinels []*testserver.Redis
	for range 3 {
		sentinels = append(sentinels, testserver.StartSentinel(t, master))
	}
	for _, sentinel := range sentinels {
		sentinel.Await("num-other-sentinels 2", "sentinel", "master", testserver.SentinelMaster)
	}
	// The node is told of one Sentinel, so it must learn of the others.
	n := startCaddy(t, eachOnError(sentinelBlock("", sentinels[0])))
	awaitSharedCounting(n, n)

	master.Freeze()
	sentinels[0].Freeze()
	n.expect("/deny", []int{503})
	replica.Await("role:master", "info", "replication")
	n.expectCountingWithin(3 * time.Second)
}

// The old master takes writes for some seconds more, and then forgets them.
func TestCountingFollowsAPlannedSentinelFailoverAtOnce(t *testing.T) {
	t.Parallel()
	master, replica := testserver.StartReplicated(t)
	sentinel := testserver.StartSentinel(t, master)
	n := startCaddy(t, eachOnError(sentinelBlock(patient, sentinel)))
	awaitSharedCounting(n, n)

	// Without these commands the old master is never demoted, so only the Sentinel's word can move the node.
	master.Do("acl", "setuser", "default", "-slaveof", "-replicaof", "-client")
	sentinel.Await("OK", "sentinel", "failover", testserver.SentinelMaster)
	replica.Await("role:master", "info", "replication")
	before := replica.Do("dbsize")
	n.await("a count on the new master", func() bool {
		n.expect("/deny", []int{200}, "X-Key", fmt.Sprint("fresh", freshKeys.Add(1)))
		return replica.Do("dbsize") != before
	})
	n.expectNoTrouble()
}

func TestAFrozenClusterMasterAffectsOnlyItsOwnKeys(t *testing.T) {
	t.Parallel()
	masters := testserver.StartCluster(t, 0)
	for _, master := range masters {
		master.Do("config", "set", "cluster-require-full-coverage", "no")
	}
	n := startCaddy(t, eachOnError(redisServer(masters...).block("timeout 1s")))
	awaitSharedCounting(n, n)

	frozen := masters[0]
	stored := func() int { return len(frozen.Keys("srl:v1:deny:log:*")) }
	var its, others []string
	for i := range 30 {
		key, before := strconv.Itoa(i), stored()
		if n.expect("/deny", []int{200}, "X-Key", key); stored() > before {
			its = append(its, key)
		} else {
			others = append(others, key)
		}
	}

	frozen.Freeze()
	n.expect("/deny", []int{503}, "X-Key", its[0])
	contains(t, n.awaitLog("store down"), frozen.Address)
	const waits = `store_duration_seconds_count{zone="deny"}`
	before := n.metric(waits)
	for _, key := range its {
		n.expect("/deny", []int{503}, "X-Key", key)
	}
	if n.metric(waits) != before || n.metric(`store_up{zone="deny"}`) != 0 {
		t.Errorf("with a master down: %v", n.metrics())
	}
	for _, key := range others {
		n.expect("/deny", []int{200, 429}, "X-Key", key)
	}
	masters[1].Await("cluster_slots_fail:5461", "cluster", "info")
	got := inParallel(4, 4*len(others), func(i int) reply { return n.get("/deny", "X-Key", others[i/4]) })
	if !slices.Equal(slices.Collect(maps.Keys(got)), []int{429}) || len(n.logged("store up")) > 0 {
		t.Errorf("the other masters' keys got %v, and the log has %q", got, n.logged("store up"))
	}

	frozen.Thaw()
	awaitSharedCounting(n, n)
	n.awaitLog("store up")
	if down, up := n.logged("store down"), n.logged("store up"); len(down) != 1 || len(up) != 1 {
		t.Errorf("want one line each way; got %q and %q", down, up)
	}
}

func TestCountingFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	master, replica := testserver.StartReplicated(t)
	sentinel := testserver.StartSentinel(t, master, "user caddy on >watch +@all &*")
	block := fmt.Sprintf("redis %s {\nsentinel %s\nsentinel_username caddy\nsentinel_password watch\ntimeout 1s\n}", sentinel.Address, testserver.SentinelMaster)
	underLoad(t, block, func(*node) {
		contains(t, sentinel.Do("client", "list"), "user=caddy")
		master.Kill()
		replica.Await("role:master", "info", "replication")
	})
}

// slotMove is a Cluster slot on its way from one master to the next.
type slotMove struct {
	t            *testing.T
	from, to     *testserver.Redis
	slot, target string
}

// beginSlotMove picks the slot of a key that matches the pattern.
func beginSlotMove(t *testing.T, nodes []*testserver.Redis, pattern string) *slotMove {
	m := &slotMove{t: t}
	for i, node := range nodes {
		keys := slices.DeleteFunc(node.Keys(pattern), func(key string) bool { return strings.Contains(key, ".probe") })
		if len(keys) > 0 {
			m.from, m.to, m.slot = node, nodes[(i+1)%len(nodes)], node.Do("cluster", "keyslot", keys[0])
		}
	}
	m.target = m.to.Do("cluster", "myid")
	m.to.Do("cluster", "setslot", m.slot, "importing", m.from.Do("cluster", "myid"))
	m.from.Do("cluster", "setslot", m.slot, "migrating", m.target)
	return m
}

func (m *slotMove) keys() {
	number, _ := strconv.Atoi(m.slot)
	for _, key := range m.from.Client.ClusterGetKeysInSlot(m.t.Context(), number, 1000).Val() {
		m.from.Do("migrate", "127.0.0.1", m.to.Port, key, 0, 10_000)
	}
}

func (m *slotMove) finish() {
	m.to.Do("cluster", "setslot", m.slot, "node", m.target)
	m.from.Do("cluster", "setslot", m.slot, "node", m.target)
}

func TestASlotMigrationGoesUnnoticedAndKeepsCounts(t *testing.T) {
	t.Parallel()
	nodes := testserver.StartCluster(t, 0)
	expectUnnoticed(t, underLoad(t, redisServer(nodes...).block(patient), func(n *node) {
		n.expect("/local", []int{200})
		move := beginSlotMove(t, nodes, "srl:v1:local:*")
		move.keys()
		n.expect("/local", []int{200}) // by way of ASK
		move.finish()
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
