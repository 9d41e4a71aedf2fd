package e2e

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// This file is the faults of TestTheBooksBalance.

// faultyStore is a store behind a relay. None of its faults loses a write that it has acknowledged.
type faultyStore struct {
	block func(options ...string) string

	// The server and the relay are those of the master.
	*server
	relay *testserver.Relay

	// failOver begins a failover. It is nil for a store that has none.
	failOver func() (end func())
}

func startFaultyPostgres(t *testing.T) *faultyStore {
	s := keepingServers["postgres"](t)
	return &faultyStore{block: s.block, server: s, relay: s.behindRelay(t)}
}

// relayedRedis is known to its Sentinel, and so to the nodes, by its relay's port.
type relayedRedis struct {
	*testserver.Redis
	relay     *testserver.Relay
	relayPort string
}

func startRelayedRedis(t *testing.T) relayedRedis {
	redis := testserver.StartRedis(t, savesAtStop)
	relay := testserver.StartRelay(t, redis.Address)
	_, port, _ := strings.Cut(relay.Address, ":")
	return relayedRedis{redis, relay, port}
}

// follow lasts until the server stops, so it comes back as a master.
func (r relayedRedis) follow(master relayedRedis) {
	r.Await("OK", "config", "set", "replica-announce-port", r.relayPort)
	r.Await("OK", "replicaof", "127.0.0.1", master.relayPort)
	r.Await("master_link_status:up", "info", "replication")
}

var replicationOffset = regexp.MustCompile(`master_repl_offset:\d+`)

func (r relayedRedis) offset() string {
	return replicationOffset.FindString(r.Do("info", "replication"))
}

func startFaultyRedis(t *testing.T) *faultyStore {
	master, replica := startRelayedRedis(t), startRelayedRedis(t)
	replica.follow(master)
	sentinel := testserver.StartSentinelAt(t, master.relay.Address)
	// It is to fail over only when it is told to, or a freeze could lose writes.
	sentinel.Do("sentinel", "set", testserver.SentinelMaster, "down-after-milliseconds", 600_000, "failover-timeout", 20_000)

	s := &faultyStore{server: redisServer(master.Redis), relay: master.relay}
	s.block = func(options ...string) string { return sentinelBlock(strings.Join(options, "\n"), sentinel) }
	s.failOver = func() (end func()) {
		replica.Await("master_link_status:up", "info", "replication")
		master.Do("client", "pause", 60_000, "write")
		testserver.Eventually(t, "the replica to have every write", func() error {
			if has, want := replica.offset(), master.offset(); has != want {
				return fmt.Errorf("it has %s, and not %s", has, want)
			}
			return nil
		})
		master.Kill()
		return func() {
			sentinel.Await("OK", "sentinel", "failover", testserver.SentinelMaster)
			sentinel.Await("port "+replica.relayPort+" ", "sentinel", "master", testserver.SentinelMaster)
			master, replica = replica, master
			s.server, s.relay = redisServer(master.Redis), master.relay
			replica.Start()
			replica.follow(master)
		}
	}
	return s
}

// disturber brings faults on a fleet and its store.
type disturber struct {
	t         *testing.T
	random    *rand.Rand
	store     *faultyStore
	fleet     fleet
	site      func(options ...string) string
	customers *customers

	done     map[string]int     // how many of each fault
	counters map[string]float64 // the fleet's metrics by name, summed over the nodes' lives
}

// round has each of the store's faults once, in any order. A node reloads or restarts during each, and again after it.
func (d *disturber) round() {
	faults := map[string]func() (end func()){
		"restart":      func() func() { d.store.shutDown(); return d.store.Start },
		"freeze":       func() func() { d.store.Freeze(); return d.store.Thaw },
		"lost replies": func() func() { d.loseReplies(); return d.loseReplies },
	}
	if d.store.failOver != nil {
		faults["failover"] = d.store.failOver
	}
	names := slices.Sorted(maps.Keys(faults))
	for _, i := range d.random.Perm(len(names)) {
		d.pause(1500 * time.Millisecond)
		end := faults[names[i]]()
		d.pause(time.Second)
		d.disturbNode()
		d.pause(time.Second)
		end()
		d.done[names[i]]++
		d.pause(time.Second)
		d.disturbNode()
	}
}

func (d *disturber) pause(most time.Duration) { time.Sleep(upTo(d.random, most)) }

// loseReplies cuts the answers to some calls of each zone. A batch for PostgreSQL names its keys twice, and only the second commits.
func (d *disturber) loseReplies() {
	for _, zone := range slices.Repeat(bookZones, 2) {
		d.store.relay.CutReplyTo(zone+":log:", 1+d.random.IntN(4))
		d.fleet[0].await("a reply to be lost", func() bool { return !d.store.relay.Armed() })
	}
}

func (d *disturber) disturbNode() {
	n := d.fleet[d.random.IntN(len(d.fleet))]
	if d.random.IntN(3) > 0 {
		// A changed timeout makes new connections, and an unchanged one keeps them.
		n.reload(d.site(fmt.Sprintf("timeout %dms", 250+d.random.IntN(2))))
		d.done["reload"]++
		return
	}
	// Caddy's stop waits only for the requests of its last config.
	d.customers.awaitRunning()
	d.keepCounters(n)
	const serving = "serving initial configuration"
	starts := len(n.logged(serving))
	n.terminate()
	n.Start()
	n.await("the node to serve again", func() bool { return len(n.logged(serving)) > starts })
	d.done["node restart"]++
}

func (d *disturber) keepCounters(n *node) {
	for series, value := range n.metrics() {
		name, _, _ := strings.Cut(series, "{")
		d.counters[name] += value
	}
}
