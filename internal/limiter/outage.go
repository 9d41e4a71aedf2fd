package limiter

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// longOutage milliseconds without the store can let the marks of running requests
	// expire. It allows for a renewal that was nearly due, and for noticing the failure.
	longOutage = markLife / 2

	// remarkWithin is how many milliseconds nodes then get to renew them.
	remarkWithin = 1000
)

// outages remembers when a shared store was last down for this zone.
type outages struct {
	ongoing atomic.Bool // spares a healthy store's calls the lock

	mu         sync.Mutex
	began      int64
	doubtUntil int64
}

func (o *outages) note(err error, clock func() int64) {
	down := errors.Is(err, shared.ErrDown)
	if down == o.ongoing.Load() || !down && err != nil {
		return
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	switch now := clock(); {
	case o.ongoing.Swap(down) == down:
	case down:
		o.began = now
	case now-o.began >= longOutage:
		o.doubtUntil = now + remarkWithin
	}
}

// marksInDoubt reports whether charges that are open may lack their marks.
func (o *outages) marksInDoubt(now int64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return now < o.doubtUntil
}
