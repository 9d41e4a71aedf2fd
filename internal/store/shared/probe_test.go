package shared_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// breaker is a store on a real Redis, and its clock. Probes wait for the test at each pause.
type breaker struct {
	*testing.T
	*shared.Store
	server *testserver.Redis
	pauses chan pause
	paused pause

	unsubscribe func()

	mu   sync.Mutex
	now  time.Time
	news []string
}

type pause struct {
	length time.Duration
	over   chan time.Time
}

var counterLimits = &store.Limits{Zone: "c", Algorithm: algorithms.Counter, Windows: limits.Windows}

func newBreaker(t *testing.T) *breaker {
	b := &breaker{T: t, server: testserver.StartRedis(t), pauses: make(chan pause, 1)}
	o := redis.Options{Addresses: []string{b.server.Address}, Prefix: "srl"}
	b.Store = closing(t, shared.New(shared.Options{Timeout: time.Minute, Clock: b}, o.Open))
	b.Serve(shared.KeyspaceOf(limits))
	b.Serve(shared.KeyspaceOf(counterLimits))
	b.unsubscribe = b.Subscribe(watcher{b})
	return b
}

func (b *breaker) Now() time.Time {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.now
}

func (b *breaker) After(length time.Duration) <-chan time.Time {
	p := pause{length, make(chan time.Time)}
	b.pauses <- p
	return p.over
}

type watcher struct{ *breaker }

func (w watcher) Down(_ string, zones []string, _ error) { w.hear(fmt.Sprint("down ", zones)) }
func (w watcher) Up(_ string, after time.Duration)       { w.hear(fmt.Sprint("up after ", after)) }
func (w watcher) LostData()                              { w.hear("lost") }
func (w watcher) CallFailed(error)                       { w.hear("hiccup") }
func (w watcher) Overloaded(zone string)                 { w.hear(zone + " gave way") }
func (watcher) Advice(string)                            {}

func (b *breaker) hear(news string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.news = append(b.news, news)
}

func (b *breaker) heard() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return fmt.Sprint(b.news)
}

// pausesFor waits until the probes pause, and checks for how long.
func (b *breaker) pausesFor(want time.Duration) {
	b.Helper()
	select {
	case b.paused = <-b.pauses:
	case <-time.After(30 * time.Second):
		b.Fatal("the probes do not pause")
	}
	if b.paused.length != want {
		b.Fatalf("a pause of %s; want %s", b.paused.length, want)
	}
}

func (b *breaker) resume() {
	b.mu.Lock()
	b.now = b.now.Add(b.paused.length)
	b.mu.Unlock()
	close(b.paused.over)
}

// expect checks which zones are up, and all the news so far.
func (b *breaker) expect(log, counter bool, news string) {
	b.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	got := fmt.Sprint(b.Up(shared.KeyspaceOf(limits)), b.Up(shared.KeyspaceOf(counterLimits)), b.news)
	if want := fmt.Sprint(log, counter, " ", news); got != want {
		b.Errorf("got %s; want %s", got, want)
	}
}

// awaitNews is for the end of an outage, which no pause follows.
func (b *breaker) awaitNews(items int) {
	testserver.Eventually(b, "the news", func() error {
		b.mu.Lock()
		defer b.mu.Unlock()
		if len(b.news) < items {
			return fmt.Errorf("there is only %q", b.news)
		}
		return nil
	})
}

func (b *breaker) fail() {
	b.Helper()
	if err := b.Do(takeOf(1), new(store.Result)); err == nil || errors.Is(err, shared.ErrDown) {
		b.Fatalf("got %v; want the server's own error", err)
	}
}

func TestTwoFailedProbesTakeAStoreDownAndOneBringsItBack(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	b.server.Do("config", "set", "maxmemory", 1)
	b.fail()
	b.pausesFor(50 * time.Millisecond)
	b.expect(true, true, "[]")

	for range 3 {
		b.resume()
		b.pausesFor(250 * time.Millisecond)
		b.expect(false, false, "[down []]")
	}
	b.server.Do("config", "set", "maxmemory", 0)
	calls := b.server.ScriptCalls()
	if err := b.Do(takeOf(1), new(store.Result)); !errors.Is(err, shared.ErrDown) || b.server.ScriptCalls() != calls {
		t.Errorf("a request was spent on a store that is down: %v", err)
	}

	b.resume()
	b.awaitNews(2)
	b.expect(true, true, "[down [] up after 800ms]")
	if ago := b.SinceOutage(takeOf(1).Key); ago != 0 {
		t.Errorf("the outage ended %s ago", ago)
	}
}

func TestOneFailedProbeIsATransientFailure(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	b.server.Do("config", "set", "maxmemory", 1)
	b.fail()
	b.pausesFor(50 * time.Millisecond)
	b.server.Do("config", "set", "maxmemory", 0)
	b.resume()
	b.pausesFor(50 * time.Millisecond)
	b.expect(true, true, "[hiccup]")
}

func TestAFloodOnABadKeyIsProbedOnceInEachPause(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	b.server.Do("rpush", "srl:v1:z:log:{AQAAAAAAAAAAAAAAAAAAAA}", "another type")
	b.fail()
	b.pausesFor(50 * time.Millisecond)

	calls := b.server.ScriptCalls()
	for range 100 {
		b.fail()
	}
	b.resume()
	b.pausesFor(50 * time.Millisecond)
	b.expect(true, true, "[hiccup hiccup]")
	if probing := b.server.ScriptCalls() - calls - 100; probing != 2 {
		t.Errorf("%d scripts probed; want the two of one probe", probing)
	}
}

func TestZonesGoDownAndComeBackApart(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	b.server.Do("acl", "setuser", "default", "-set")
	b.fail()
	b.pausesFor(50 * time.Millisecond)
	b.resume()
	b.pausesFor(250 * time.Millisecond)
	b.expect(false, false, "[down []]")

	// The counter needs no GETRANGE.
	b.server.Do("acl", "setuser", "default", "+set", "-getrange")
	b.resume()
	b.pausesFor(250 * time.Millisecond)
	b.expect(false, true, "[down []]")

	b.server.Do("acl", "setuser", "default", "+getrange")
	b.resume()
	b.awaitNews(2)
	b.expect(true, true, "[down [] up after 550ms]")
}
