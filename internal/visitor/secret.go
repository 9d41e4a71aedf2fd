package visitor

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"hash"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// While there are requests, the places are compared this often.
	compareEvery = 5 * time.Second

	// maxKeys is how many keys a node accepts: the oldest, and any that it used before it heard of the oldest.
	maxKeys = 3

	// keyFormat is a stored format: when the key was made, in Unix milliseconds, and its bytes.
	keyFormat = "v1 %d %x"
)

// Place is somewhere that nodes keep the secret.
type Place interface {
	// Load returns "" if there is none.
	Load() (string, error)
	Store(text string) error
}

// Secret signs cookies. The oldest key in any of its Places signs, and is copied to all
// the others. So nodes agree without a lock, and a place that loses it gets it back.
type Secret struct {
	Now    func() time.Time
	Places []Place

	// Known outlives a config.
	Known *Keys

	first     sync.Once
	compareAt atomic.Int64
}

// Keys are the signing keys that a node has seen, oldest first.
type Keys struct {
	mu   sync.Mutex
	list atomic.Pointer[[]*key]
}

type key struct {
	made  int64
	bytes []byte
	macs  sync.Pool
}

func (k *key) text() string { return fmt.Sprintf(keyFormat, k.made, k.bytes) }

func (k *key) sign(cookie []byte, host string) []byte {
	mac, reused := k.macs.Get().(hash.Hash)
	if !reused {
		mac = hmac.New(sha256.New, k.bytes)
	}
	defer k.macs.Put(mac)
	signed := append(append(make([]byte, 0, 96), cookie...), host...)
	mac.Reset()
	mac.Write(signed)
	return mac.Sum(signed[:0])
}

// keys returns at least one key. Only a node's first request waits for the places.
func (s *Secret) keys() []*key {
	s.first.Do(func() {
		if s.Known.list.Load() == nil {
			s.compareAt.Store(s.Now().Add(compareEvery).UnixMilli())
			s.compare()
		}
	})
	now := s.Now()
	if due := s.compareAt.Load(); now.UnixMilli() >= due && s.compareAt.CompareAndSwap(due, now.Add(compareEvery).UnixMilli()) {
		go s.compare()
	}
	return *s.Known.list.Load()
}

func (s *Secret) compare() {
	s.Known.mu.Lock()
	defer s.Known.mu.Unlock()
	var keys []*key
	if known := s.Known.list.Load(); known != nil {
		keys = slices.Clone(*known)
	}
	texts, errs := make([]string, len(s.Places)), make([]error, len(s.Places))
	for i, place := range s.Places {
		texts[i], errs[i] = place.Load()
		found := new(key)
		if _, err := fmt.Sscanf(texts[i], keyFormat, &found.made, &found.bytes); err == nil && len(found.bytes) == sha256.Size {
			keys = append(keys, found)
		}
	}
	if len(keys) == 0 {
		keys = []*key{{made: s.Now().UnixMilli(), bytes: make([]byte, sha256.Size)}}
		_, _ = rand.Read(keys[0].bytes)
	}
	order := func(a, b *key) int { return cmp.Or(cmp.Compare(a.made, b.made), slices.Compare(a.bytes, b.bytes)) }
	slices.SortStableFunc(keys, order)
	keys = slices.CompactFunc(keys, func(a, b *key) bool { return order(a, b) == 0 })
	s.Known.list.Store(new(keys[:min(len(keys), maxKeys)]))

	for i, place := range s.Places {
		if errs[i] == nil && texts[i] != keys[0].text() {
			_ = place.Store(keys[0].text()) // the next comparison tries again
		}
	}
}
