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

	// largestOf so many clients gives way, so that a flood costs little to turn away.
	largestOf = 64
)

var held atomic.Int64

// arriving has the shares of the bodies that are still being read, by client and oldest first.
var arriving = struct {
	sync.Mutex
	byClient map[store.Key]*clientShares
}{byClient: map[store.Key]*clientShares{}}

type clientShares struct {
	shares []*share
	bytes  int64
}

// share is one buffer's part of the budget. The lock of arriving guards it.
type share struct {
	// Client is whose body it is.
	Client store.Key

	reserved  int64
	interrupt func() // set while it is arriving, and can give way
	listed    bool
	gaveWay   bool
}

// reserve makes it so many bytes, unless the node would then hold more than room. For a body that
// is arriving, a client that has more gives up its newest instead.
func (s *share) reserve(size, room int64) bool {
	arriving.Lock()
	defer arriving.Unlock()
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
	if s.reserved, s.listed = size, s.interrupt != nil; s.listed {
		own := cmp.Or(arriving.byClient[s.Client], new(clientShares))
		own.shares, own.bytes, arriving.byClient[s.Client] = append(own.shares, s), own.bytes+size, own
	}
	return true
}

func (s *share) takeFromLargest(size int64) bool {
	var largest *clientShares
	most, seen := size, 0
	if own := arriving.byClient[s.Client]; own != nil {
		most += own.bytes
	}
	for _, other := range arriving.byClient {
		if other.bytes > most {
			largest, most = other, other.bytes
		}
		if seen++; seen == largestOf {
			break
		}
	}
	if largest == nil {
		return false
	}
	newest := largest.shares[len(largest.shares)-1]
	newest.gaveWay = true
	newest.interrupt()
	newest.releaseLocked()
	return true
}

func (s *share) unlist() {
	if !s.listed {
		return
	}
	own := arriving.byClient[s.Client]
	own.shares, own.bytes, s.listed = slices.DeleteFunc(own.shares, func(other *share) bool { return other == s }), own.bytes-s.reserved, false
	if len(own.shares) == 0 {
		delete(arriving.byClient, s.Client)
	}
}

// arrived ends the time in which it can give way, and reports whether it has.
func (s *share) arrived() (gaveWay bool) {
	arriving.Lock()
	defer arriving.Unlock()
	s.unlist()
	s.interrupt = nil
	return s.gaveWay
}

func (s *share) release() {
	arriving.Lock()
	defer arriving.Unlock()
	s.releaseLocked()
}

func (s *share) releaseLocked() {
	s.unlist()
	held.Add(-s.reserved)
	s.reserved = 0
}
