package body

import "sync/atomic"

// A node holds no more than budget bytes of large bodies. A small one takes about what
// its connection does, and is not counted, so that uploads cannot lock out logins.
const (
	budget     = 256 << 20
	smallBytes = 16 << 10
)

var held atomic.Int64

// share is one buffer's part of the budget.
type share struct{ reserved int64 }

// reserve makes it so many bytes, unless the node would then hold more than room.
func (s *share) reserve(size, room int64) bool {
	if held.Add(size-s.reserved) > room {
		held.Add(s.reserved - size)
		return false
	}
	s.reserved = size
	return true
}

func (s *share) release() {
	if s.reserved > 0 {
		held.Add(-s.reserved)
		s.reserved = 0
	}
}
