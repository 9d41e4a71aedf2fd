package body

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A node holds no more than budget bytes of large bodies. A small one takes about what
// its connection does, and is not counted, so that uploads cannot lock out logins.
const (
	budget     = 256 << 20
	smallBytes = 16 << 10

	// maxClientsCompared bounds the search for the client that holds most, so that a flood costs little to
	// turn away.
	maxClientsCompared = 64
)

var held atomic.Int64

// clients has the shares of each client, oldest first.
var clients = struct {
	sync.Mutex
	byClient map[store.Key]*clientShares
}{byClient: map[store.Key]*clientShares{}}

type clientShares struct {
	shares []*share
	bytes  int64
}

// share is one buffer's part of the budget. The lock of clients guards it.
type share struct {
	// Client is whose body it is.
	Client store.Key

	reserved  int64
	interrupt func() // set while it is arriving, and can give way
	gaveWay   bool
}

// reserve resizes the share to size bytes, and reports false if the node would then hold more than
// room. For a body that is still arriving, it first tries to make room by interrupting the newest
// arriving body of a client that holds more.
func (s *share) reserve(size, room int64) bool {
	clients.Lock()
	defer clients.Unlock()
	// Bodies that have arrived cannot give way, so the client with most leaves a part to the others.
	if own := clients.byClient[s.Client]; own != nil && own.bytes > budget/2 {
		room = min(room, budget-budget/8)
	}
	for !s.gaveWay && held.Load()+size-s.reserved > room {
		if s.interrupt == nil || !s.takeFromLargest(size) {
			return false
		}
	}
	if s.gaveWay {
		return false
	}
	s.unlist()
	held.Add(size - s.reserved)
	own := cmp.Or(clients.byClient[s.Client], new(clientShares))
	s.reserved, own.shares, own.bytes, clients.byClient[s.Client] = size, append(own.shares, s), own.bytes+size, own
	return true
}

func (s *share) takeFromLargest(size int64) bool {
	var largest *clientShares
	most, seen := size, 0
	if own := clients.byClient[s.Client]; own != nil {
		most += own.bytes
	}
	for _, other := range clients.byClient {
		if other.bytes > most {
			largest, most = other, other.bytes
		}
		if seen++; seen == maxClientsCompared {
			break
		}
	}
	if largest == nil {
		return false
	}
	for _, newest := range slices.Backward(largest.shares) {
		if newest.interrupt != nil {
			newest.gaveWay = true
			newest.interrupt()
			newest.releaseLocked()
			return true
		}
	}
	return false
}

func (s *share) unlist() {
	if s.reserved == 0 {
		return
	}
	own := clients.byClient[s.Client]
	own.shares, own.bytes = slices.DeleteFunc(own.shares, func(other *share) bool { return other == s }), own.bytes-s.reserved
	if len(own.shares) == 0 {
		delete(clients.byClient, s.Client)
	}
}

// arrived marks the body as read, so that it can no longer be interrupted to make room. It reports
// whether that has happened already.
func (s *share) arrived() (gaveWay bool) {
	clients.Lock()
	defer clients.Unlock()
	s.interrupt = nil
	return s.gaveWay
}

func (s *share) release() {
	clients.Lock()
	defer clients.Unlock()
	s.releaseLocked()
}

func (s *share) releaseLocked() {
	s.unlist()
	held.Add(-s.reserved)
	s.reserved = 0
}
