package backend

import (
	"cmp"
	"encoding/json"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file shares a key's slots among the nodes that have waiters. A node hears of its own free
// slot first, and would keep it for ever. So nodes with waiters write a claim to the store, and the others give way.

// These are in milliseconds.
const (
	claimLife    = 1000
	claimRenewal = 250
	claimsFresh  = 50
)

const claimsName, claimsVersion = "waiting", 1

// Claim is how a node stands with a key's slots. Its JSON is a stored format, with times on the store's clock.
type Claim struct {
	Held    int64 `json:"held"`
	Waiting int64 `json:"waiting"`

	Since int64 `json:"since"` // when the node began to wait without getting a slot
	Ends  int64 `json:"ends"`
}

type storedClaims struct {
	Version int              `json:"version"`
	ByNode  map[string]Claim `json:"nodes"`
}

// claims are what this node knows of the claims on one key. Times outside byNode are on the node's clock.
type claims struct {
	sync.Mutex
	text    string
	byNode  map[string]Claim
	skew    int64
	readAt  int64
	since   int64 // 0 while the node has no waiter
	wroteAt int64

	// taking counts the waiters that are about to take a slot while others are due to another node.
	taking atomic.Int64
}

// lockClaims returns a key's claims, which the caller must unlock.
func (r *Remote) lockClaims(key store.Key) *claims {
	const heapBytes = 512
	shard := r.claims.Lock(key)
	c := shard.Get(key)
	if c == nil {
		c = new(claims)
		shard.Put(key, c, heapBytes)
	}
	shard.Unlock()
	c.Lock()
	return c
}

func (c *claims) isStale(now int64) bool {
	if !c.TryLock() {
		return false
	}
	defer c.Unlock()
	return now-c.readAt > claimLife
}

// readClaims refreshes c from the store. If the store fails, c is left with no claims.
func (r *Remote) readClaims(key store.Key, limits *store.Limits, c *claims) (answered bool) {
	found, err := r.metadata(key, limits, store.MetadataOp{Names: []string{claimsName}, Timed: true})
	if c.readAt, c.byNode = r.clock(), map[string]Claim{}; err != nil {
		return false
	}
	c.text, c.skew = found.Texts[0], found.Clock-c.readAt
	var stored storedClaims
	if json.Unmarshal([]byte(c.text), &stored) == nil && stored.Version == claimsVersion {
		maps.Copy(c.byNode, stored.ByNode)
	}
	maps.DeleteFunc(c.byNode, func(_ string, claim Claim) bool { return claim.Ends <= found.Clock })
	return true
}

func (r *Remote) writeClaim(key store.Key, limits *store.Limits, c *claims, own Claim) {
	for try := 0; try < 2 && r.readClaims(key, limits, c); try++ {
		own.Since, own.Ends = c.since+c.skew, c.readAt+c.skew+claimLife
		if c.byNode[r.node] = own; own.Waiting == 0 {
			delete(c.byNode, r.node)
		}
		text, _ := json.Marshal(storedClaims{claimsVersion, c.byNode})
		written, err := r.metadata(key, limits, store.MetadataOp{
			Names: []string{claimsName}, Writes: []store.Write{{Text: string(text), Life: claimLife}}, Guarded: true, Expected: c.text,
		})
		if err != nil || written.OK {
			break
		}
	}
	c.wroteAt = r.clock()
}

// TakeSlotInTurn calls take, unless the free slots are all due to other nodes' waiters. A node comes
// first if it holds fewer, or as many and has waited longer.
func (r *Remote) TakeSlotInTurn(key store.Key, limits *store.Limits, own Claim, take func()) {
	c := r.lockClaims(key)
	now := r.clock()
	if c.since = cmp.Or(c.since, now); now-c.readAt >= claimsFresh {
		r.readClaims(key, limits, c)
	}
	var due int64
	for node, other := range c.byNode {
		if node != r.node && (other.Held < own.Held || other.Held == own.Held && other.Since < c.since+c.skew) {
			due += min(other.Waiting, max(1, own.Held-other.Held))
		}
	}
	c.Unlock()
	if due > 0 {
		// Waiters that wake together would each see the same spare slot.
		ahead := c.taking.Add(1) - 1
		defer c.taking.Add(-1)
		if d, err := Inspect(r, key, limits, 1); err == nil && d.Slots().Remaining <= due+ahead {
			return
		}
	}
	take()
}

// WaitsForSlot writes or renews this node's claim, when its next waiter has found no slot.
func (r *Remote) WaitsForSlot(key store.Key, limits *store.Limits, own Claim) {
	c := r.lockClaims(key)
	defer c.Unlock()
	if r.clock()-c.wroteAt >= claimRenewal {
		r.writeClaim(key, limits, c, own)
	}
}

// StopsWaiting is for a waiter that leaves. If the node has a claim, it is corrected in the background.
func (r *Remote) StopsWaiting(key store.Key, limits *store.Limits, own Claim, gotSlot bool) {
	if !gotSlot && own.Waiting > 0 || r.claims.Load(key) == nil {
		return
	}
	go func() {
		c := r.lockClaims(key)
		defer c.Unlock()
		_, claimed := c.byNode[r.node]
		if c.since = r.clock(); claimed && (own.Waiting == 0 || len(c.byNode) > 1 && c.since-c.wroteAt >= claimsFresh) {
			r.writeClaim(key, limits, c, own)
		}
		if own.Waiting == 0 {
			c.since, c.wroteAt = 0, 0
		}
	}()
}
