package redis

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// resubscribeAfter is the pause before a Sentinel that has hung up is listened to again.
const resubscribeAfter = 5 * time.Second

// sentinels finds a master by asking its Sentinels, for each connection. It also
// listens to all of them, because after a planned failover the old master goes on
// taking writes for some seconds, and then forgets them.
type sentinels struct {
	standalone
	*Options
	master atomic.Pointer[string] // as last reported

	mu        sync.Mutex
	listeners map[string]context.CancelFunc // by address, for every Sentinel that is known
	closed    bool
}

func newSentinels(o *Options) *sentinels {
	return &sentinels{Options: o, listeners: map[string]context.CancelFunc{}}
}

// sentinelView is what one Sentinel reports.
type sentinelView struct {
	master    string
	sentinels []string
}

func (s *sentinels) locate(ctx context.Context, _ string) (string, error) {
	before := s.master.Load()
	seen, err := firstAnswer(ctx, s.known(), s.ask)
	if err != nil {
		return "", fmt.Errorf("asking the Sentinels for %s: %w", s.Sentinel, err)
	}
	s.listenTo(slices.Concat(s.Addresses, seen.sentinels))
	s.master.CompareAndSwap(before, &seen.master) // an announcement that came meanwhile is newer
	return *s.master.Load(), nil
}

func (s *sentinels) replaced(address string) bool { return *s.master.Load() != address }

func (s *sentinels) known() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.listeners) == 0 {
		return s.Addresses
	}
	return slices.Collect(maps.Keys(s.listeners))
}

func (s *sentinels) connect(ctx context.Context, address string) (*goredis.SentinelClient, error) {
	options, err := s.dial(ctx, address, s.logins().SentinelLogin)
	if err != nil {
		return nil, err
	}
	return goredis.NewSentinelClient(options), nil
}

func (s *sentinels) ask(ctx context.Context, address string) (seen sentinelView, err error) {
	client, err := s.connect(ctx, address)
	if err != nil {
		return seen, err
	}
	defer func() { _ = client.Close() }()
	master, err := client.GetMasterAddrByName(ctx, s.Sentinel).Result()
	if errors.Is(err, goredis.Nil) || err == nil && len(master) != 2 {
		return seen, fmt.Errorf("%s knows no master of that name", address)
	}
	if err != nil {
		return seen, err
	}
	seen = sentinelView{net.JoinHostPort(master[0], master[1]), []string{address}}
	// A user who may not list the others makes do with the configured Sentinels.
	for _, other := range client.Sentinels(ctx, s.Sentinel).Val() {
		seen.sentinels = append(seen.sentinels, net.JoinHostPort(other["ip"], other["port"]))
	}
	return seen, nil
}

// listenTo makes addresses the known Sentinels.
func (s *sentinels) listenTo(addresses []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for address, stop := range s.listeners {
		if !slices.Contains(addresses, address) {
			stop()
			delete(s.listeners, address)
		}
	}
	for _, address := range addresses {
		if s.listeners[address] == nil && !s.closed {
			ctx, stop := context.WithCancel(context.Background())
			s.listeners[address] = stop
			go s.keepListening(ctx, address)
		}
	}
}

func (s *sentinels) keepListening(ctx context.Context, address string) {
	for {
		s.listen(ctx, address)
		if !sleep(ctx, resubscribeAfter) {
			return
		}
	}
}

// listen follows one Sentinel's announcements until its connection fails.
func (s *sentinels) listen(ctx context.Context, address string) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	client, err := s.connect(ctx, address)
	if err != nil {
		return
	}
	defer func() { _ = client.Close() }()
	events := client.Subscribe(ctx, "+switch-master")
	defer func() { _ = events.Close() }()
	for {
		message, err := events.ReceiveMessage(ctx)
		if err != nil {
			return
		}
		// The name, the old host and port, and the new ones.
		if words := strings.Fields(message.Payload); len(words) == 5 && words[0] == s.Sentinel {
			s.master.Store(new(net.JoinHostPort(words[3], words[4])))
		}
	}
}

func (s *sentinels) Close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.listenTo(nil)
}
