package testserver

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	goredis "github.com/redis/go-redis/v9"
)

// Redis is a running redis-server, or whichever server REDIS_SERVER names.
type Redis struct {
	*Process
	Port    int
	Address string
	Client  *goredis.Client

	relays struct {
		sync.Mutex
		byPrelude map[string]*preludeRelay
	}
}

// KeepKeys is a prelude for scripts that gives every key an hour more to live, so
// that none expires under a test whose clock runs slower than the server's.
const KeepKeys = `
local function keeping(call)
  return function(...)
    local args = { ... }
    if args[1] == 'PEXPIRE' or args[4] == 'PX' then
      args[#args] = args[#args] + 3600000
    end
    return call(unpack(args))
  end
end
local redis = { call = keeping(redis.call), pcall = keeping(redis.pcall) }
`

// StartRedis starts a standalone server with the given extra lines of config.
func StartRedis(t T, config ...string) *Redis {
	t.Helper()
	if program := redisProgram(t); filepath.Base(program) == "kvrocks" {
		return startRedis(t, config, func(file string) *exec.Cmd { return exec.Command(program, "-c", file) })
	}
	config = append([]string{`save ""`, "repl-diskless-sync no"}, config...)
	return startRedis(t, config, func(file string) *exec.Cmd { return exec.Command(redisProgram(t), file) })
}

func redisProgram(t T) string {
	t.Helper()
	return Program(t, "REDIS_SERVER", "redis-server", "valkey-server")
}

func startRedis(t T, config []string, command func(configFile string) *exec.Cmd) *Redis {
	t.Helper()
	r := &Redis{Port: Port(t)}
	r.Address = Address(r.Port)
	dir := Dir(t)
	file := filepath.Join(dir, "redis.conf")
	text := fmt.Sprintf("bind 127.0.0.1\nport %d\ndir %s\n%s\n", r.Port, dir, strings.Join(config, "\n"))
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	r.Process = Run(t, func() *exec.Cmd { return command(file) }, Listening(r.Address))
	r.Client = goredis.NewClient(&goredis.Options{Addr: r.Address, Protocol: 2, DisableIdentity: true})
	t.Cleanup(func() { _ = r.Client.Close() })
	return r
}

// Do runs a command that must succeed, and returns its reply as text.
func (r *Redis) Do(args ...any) string {
	r.t.Helper()
	reply, err := r.Client.Do(context.Background(), args...).Result()
	if err != nil {
		r.t.Fatalf("%v: %v", args, err)
	}
	return fmt.Sprint(reply)
}

// Keys returns the names that match a pattern.
func (r *Redis) Keys(pattern string) []string {
	r.t.Helper()
	keys, err := r.Client.Keys(context.Background(), pattern).Result()
	if err != nil {
		r.t.Fatalf("listing %s: %v", pattern, err)
	}
	return keys
}

// Await waits until the reply to a command contains want.
func (r *Redis) Await(want string, args ...any) {
	r.t.Helper()
	Eventually(r.t, fmt.Sprintf("%q from %v", want, args), func() error {
		reply, err := r.Client.Do(context.Background(), args...).Result()
		if err == nil && !strings.Contains(fmt.Sprint(reply), want) {
			return fmt.Errorf("got %v", reply)
		}
		return err
	})
}

// ScriptCalls returns how many scripts the server has run.
func (r *Redis) ScriptCalls() int { return r.Calls("eval") + r.Calls("evalsha") }

// Calls returns how often the server has run a command, in scripts too.
func (r *Redis) Calls(command string) (n int) {
	r.t.Helper()
	_, stats, _ := strings.Cut(r.Do("info", "commandstats"), "cmdstat_"+command+":calls=")
	_, _ = fmt.Sscanf(stats, "%d", &n) // one that has never run is not listed
	return n
}

// SentinelMaster is the name under which StartSentinel's master is watched.
const SentinelMaster = "limits"

// StartReplicated starts a master and its replica.
func StartReplicated(t T) (master, replica *Redis) {
	t.Helper()
	master = StartRedis(t)
	replica = StartRedis(t, fmt.Sprintf("replicaof 127.0.0.1 %d", master.Port))
	replica.Await("master_link_status:up", "info", "replication")
	return master, replica
}

// StartSentinel starts a Sentinel that can fail over from master to its replica,
// with the given extra lines of config.
func StartSentinel(t T, master *Redis, config ...string) *Redis {
	t.Helper()
	return StartSentinelAt(t, master.Address, config...)
}

// StartSentinelAt is StartSentinel for the master at an address, which may be a relay's.
func StartSentinelAt(t T, master string, config ...string) *Redis {
	t.Helper()
	sentinel := startRedis(t, append([]string{
		fmt.Sprintf("sentinel monitor %s %s 1", SentinelMaster, strings.Replace(master, ":", " ", 1)),
		"sentinel down-after-milliseconds " + SentinelMaster + " 1000",
		"sentinel failover-timeout " + SentinelMaster + " 3000",
	}, config...), func(file string) *exec.Cmd { return exec.Command(redisProgram(t), file, "--sentinel") })
	sentinel.Await("master-link-status ok", "sentinel", "replicas", SentinelMaster)
	return sentinel
}

const clusterSlots = 16384

// TakeSlots gives a Cluster node the slots from first up to end.
func (r *Redis) TakeSlots(first, end int) {
	r.t.Helper()
	args := []any{"cluster", "addslots"}
	for slot := first; slot < end; slot++ {
		args = append(args, slot)
	}
	r.Do(args...)
}

// TakeAllSlots makes a Cluster node a whole Cluster.
func (r *Redis) TakeAllSlots() {
	r.t.Helper()
	r.TakeSlots(0, clusterSlots)
	r.Await("cluster_state:ok", "cluster", "info")
}

// StartCluster starts three masters that share the slots evenly, followed by
// replicas of the first master.
func StartCluster(t T, replicas int) []*Redis {
	t.Helper()
	const masters = 3
	nodes := make([]*Redis, masters+replicas)
	for i := range nodes {
		nodes[i] = StartRedis(t, "cluster-enabled yes", "cluster-node-timeout 2000", "cluster-replica-validity-factor 0", "repl-ping-replica-period 1")
		nodes[i].Do("cluster", "set-config-epoch", i+1)
		if i < masters {
			nodes[i].TakeSlots(i*clusterSlots/masters, (i+1)*clusterSlots/masters)
		}
		for _, other := range nodes[:i] {
			nodes[i].Do("cluster", "meet", "127.0.0.1", other.Port)
		}
	}
	first := nodes[0].Do("cluster", "myid")
	for _, replica := range nodes[masters:] {
		replica.Await("OK", "cluster", "replicate", first)
		replica.Await("master_link_status:up", "info", "replication")
	}
	for _, node := range nodes {
		node.Await("cluster_state:ok", "cluster", "info")
		if replicas > 0 {
			node.Await("slave "+first, "cluster", "nodes")
		}
	}
	return nodes
}

// Addresses returns the servers' addresses.
func Addresses(servers []*Redis) []string {
	addresses := make([]string, len(servers))
	for i, server := range servers {
		addresses[i] = server.Address
	}
	return addresses
}
