package redis

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	slotCount = 16384

	// refreshPause lies between two readings of the slots, and refreshTimeout bounds one.
	refreshPause   = 250 * time.Millisecond
	refreshTimeout = 5 * time.Second
)

// cluster routes each key to its master, whose address names the pipeline. A key with
// no known master takes the pipeline "", whose server redirects or refuses it.
type cluster struct {
	*Options
	slots atomic.Pointer[slotMap]

	stale  chan struct{} // asks for the slots to be read again
	cancel context.CancelFunc
}

// slotMap is one node's view of the Cluster. It never changes.
type slotMap struct {
	masters [slotCount]string
	nodes   []string // replicas too

	// shards returns each master with a key that it holds.
	shards func() map[string]store.Key
}

func newCluster(o *Options) *cluster {
	ctx, cancel := context.WithCancel(context.Background())
	c := &cluster{Options: o, stale: make(chan struct{}, 1), cancel: cancel}
	c.slots.Store(newSlotMap(nil, ""))
	go c.keepFresh(ctx)
	return c
}

func (c *cluster) Route(key store.Key) string { return c.slots.Load().masters[slotOf(key)] }

func (c *cluster) Shards() map[string]store.Key { return c.slots.Load().shards() }

func (c *cluster) Connections(pipeline string) int {
	if slices.Contains(c.slots.Load().nodes, pipeline) {
		return maxConnections
	}
	return 0
}

func (c *cluster) Close() { c.cancel() }

func (c *cluster) locate(ctx context.Context, pipeline string) (string, error) {
	if pipeline == "" {
		return c.refresh(ctx)
	}
	c.invalidate() // the last connection may have ended with the master
	return pipeline, nil
}

func (*cluster) replaced(string) bool { return false }

func (c *cluster) failed(address string, err error) error {
	// A redirect is MOVED or ASK, the slot, and the server.
	words := strings.Fields(err.Error())
	redirect := len(words) == 3 && (words[0] == "MOVED" || words[0] == "ASK")
	if !redirect || words[0] == "MOVED" {
		c.invalidate()
	}
	if !redirect {
		return err
	}
	return &shared.Retry{Cause: err, Pipeline: reachable(words[2], address), Temporary: words[0] == "ASK"}
}

func (c *cluster) invalidate() {
	select {
	case c.stale <- struct{}{}:
	default: // a refresh is already due
	}
}

func (c *cluster) keepFresh(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.stale:
		}
		bounded, cancel := context.WithTimeout(ctx, refreshTimeout+c.Timeout)
		_, _ = c.refresh(bounded) // calls meet the same trouble, and report it
		cancel()
		sleep(ctx, refreshPause)
	}
}

// refresh reads the slots from any node, and returns the address of the node that answered.
func (c *cluster) refresh(ctx context.Context) (string, error) {
	type view struct {
		slots  *slotMap
		origin string
	}
	addresses := slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.Addresses, c.slots.Load().nodes))))
	v, err := firstAnswer(ctx, addresses, func(ctx context.Context, address string) (view, error) {
		ranges, err := c.readSlots(ctx, address)
		if err != nil {
			return view{}, err
		}
		return view{newSlotMap(ranges, address), address}, nil
	})
	if err != nil {
		return "", fmt.Errorf("reading the Cluster's slots: %w", err)
	}
	c.slots.Store(v.slots)
	return v.origin, nil
}

func (c *cluster) readSlots(ctx context.Context, address string) ([]goredis.ClusterSlot, error) {
	options, err := c.dial(ctx, address, c.logins().Login)
	if err != nil {
		return nil, err
	}
	client := goredis.NewClient(options)
	defer func() { _ = client.Close() }()
	ranges, err := client.ClusterSlots(ctx).Result() //nolint:staticcheck // Redis 6.2 lacks its successor
	if err == nil && len(ranges) == 0 {
		return nil, errors.New(address + " knows of no slots")
	}
	return ranges, err
}

// newSlotMap takes the ranges that the node at origin gave.
func newSlotMap(ranges []goredis.ClusterSlot, origin string) *slotMap {
	m := new(slotMap)
	for _, r := range ranges {
		for i, node := range r.Nodes {
			address := reachable(node.Addr, origin)
			m.nodes = append(m.nodes, address)
			for slot := max(r.Start, 0); i == 0 && slot <= min(r.End, slotCount-1); slot++ {
				m.masters[slot] = address
			}
		}
	}
	m.nodes = slices.Compact(slices.Sorted(slices.Values(m.nodes)))
	m.shards = sync.OnceValue(m.findShards)
	return m
}

// findShards tries keys until each master has a key.
func (m *slotMap) findShards() map[string]store.Key {
	wanted := map[string]bool{}
	for _, master := range m.masters {
		wanted[master] = true
	}
	delete(wanted, "")

	shards := map[string]store.Key{}
	for n := uint64(0); len(shards) < len(wanted); n++ {
		var key store.Key
		binary.LittleEndian.PutUint64(key[:], n)
		if master := m.masters[slotOf(key)]; master != "" {
			shards[master] = key
		}
	}
	return shards
}

// reachable completes an address that the node at origin gave. Nodes leave out a
// host or port that is the same as their own, and one in a container may know
// itself only by loopback.
func reachable(address, origin string) string {
	colon := strings.LastIndexByte(address, ':') // a redirect has no brackets around IPv6
	if colon < 0 {
		return address
	}
	host, port := strings.Trim(address[:colon], "[]"), address[colon+1:]
	originHost, originPort, _ := net.SplitHostPort(origin)
	if host == "" || isLoopback(host) && !isLoopback(originHost) {
		host = originHost
	}
	if n, _ := strconv.Atoi(port); n == 0 {
		port = originPort
	}
	return net.JoinHostPort(host, port)
}

func isLoopback(host string) bool {
	ip, _ := netip.ParseAddr(host)
	return ip.IsLoopback() || host == "localhost"
}

func slotOf(key store.Key) uint16 {
	tag := tagOf(key)
	return slotOfTag(tag[:])
}

// slotOfTag is Redis's CRC-16.
func slotOfTag(tag []byte) uint16 {
	var crc uint16
	for _, b := range tag {
		x := crc>>8 ^ uint16(b)
		x ^= x >> 4
		crc = crc<<8 ^ x<<12 ^ x<<5 ^ x
	}
	return crc % slotCount
}
