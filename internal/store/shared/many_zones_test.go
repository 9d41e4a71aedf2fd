package shared_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// serveMany adds log zones with the names many0, many1 and so on.
func serveMany(s *shared.Store, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint("many", i))
		s.Serve(shared.Keyspace{Zone: names[i], Algorithm: algorithms.Log})
	}
	return names
}

func TestCheckingManyZonesHoldsUpNoDecision(t *testing.T) {
	t.Parallel()
	run := func(t *testing.T, relay *testserver.Relay, s *shared.Store) {
		events := new(breaker)
		s.Subscribe(watcher{events})
		testserver.Eventually(t, "a decision", func() error { return s.Do(takeOf(0), new(store.Result)) })
		serveMany(s, 10_000)
		relay.Throttle(100_000) // a probe of every zone at once would take many timeouts
		for _, when := range []string{"at start", "after a reload"} {
			sent := relay.Requests()
			s.Check()
			testserver.Eventually(t, "probes", func() error {
				if relay.Requests() == sent {
					return fmt.Errorf("there are still %d requests", sent)
				}
				return nil
			})
			for key := range 10 {
				if err := s.Do(takeOf(key), new(store.Result)); err != nil {
					t.Errorf("%s: %v", when, err)
				}
			}
		}
		if news := events.heard(); strings.Contains(news, "down") {
			t.Errorf("got %.100s", news)
		}
	}
	t.Run("redis", func(t *testing.T) {
		t.Parallel()
		relay := testserver.StartRelay(t, testserver.StartRedis(t).Address)
		run(t, relay, openRedis(t, relay.Address, 2*time.Second))
	})
	t.Run("postgres", func(t *testing.T) {
		t.Parallel()
		relay := testserver.StartRelay(t, testserver.StartPostgres(t).Address)
		run(t, relay, openPostgres(t, testserver.PostgresURL("postgres", relay.Address), "limits", 2*time.Second))
	})
}

// holdingWatcher keeps the probes from going on after an outage, until the test ends.
type holdingWatcher struct{ watcher }

func (w holdingWatcher) Up(shard string, after time.Duration) {
	w.watcher.Up(shard, after)
	<-w.Context().Done()
}

func TestAnOutageOfManyZonesBeginsAndEndsAfterAFewProbes(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	b.unsubscribe()
	b.Subscribe(holdingWatcher{watcher{b}})
	serveMany(b.Store, 10_000)
	b.server.Do("config", "set", "maxmemory", 1)
	b.Check()
	b.pausesFor(50 * time.Millisecond)
	b.resume()
	b.pausesFor(250 * time.Millisecond)
	b.expect(false, false, "[down []]")
	toBegin := b.server.ScriptCalls()

	b.server.Do("config", "set", "maxmemory", 0)
	b.resume()
	b.awaitNews(2)
	b.expect(true, true, "[down [] up after 300ms]")
	if toEnd := b.server.ScriptCalls() - toBegin; toBegin > 64 || toEnd > 64 {
		t.Errorf("the outage began after %d scripts, and ended after %d", toBegin, toEnd)
	}
}

func TestTheZonesThatLackARightAreNamedAmongMany(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		rights       []any
		log, counter bool
		many         string // the prefix of the other zones that are down
	}{
		"a few zones' keys":      {[]any{"resetkeys", "~srl:v1:[zc]:*", "~srl:v1:many[^7]*"}, true, true, "many7"},
		"nearly all zones' keys": {[]any{"resetkeys", "~srl:v1:z:*"}, true, false, "many"},
		"a command of the log":   {[]any{"-getrange"}, false, true, "many"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBreaker(t)
			down := slices.DeleteFunc(serveMany(b.Store, 500), func(zone string) bool { return !strings.HasPrefix(zone, c.many) })
			for zone, up := range map[string]bool{"z": c.log, "c": c.counter} {
				if !up {
					down = append(down, zone)
				}
			}
			slices.Sort(down)
			b.server.Do(append([]any{"acl", "setuser", "default"}, c.rights...)...)
			b.Check()
			b.pausesFor(50 * time.Millisecond)
			b.resume()
			b.pausesFor(250 * time.Millisecond)
			b.expect(c.log, c.counter, fmt.Sprintf("[down %v]", down))

			// A zone that a reload adds is not presumed to lack the right.
			if added := (shared.Keyspace{Zone: "added"}); !b.Up(added) {
				t.Error("a zone that was never probed is down")
			}
		})
	}
}

func TestARightThatIsMissingAfterAnOutageIsFound(t *testing.T) {
	t.Parallel()
	b := newBreaker(t)
	serveMany(b.Store, 500)
	b.server.Do("config", "set", "maxmemory", 1)
	b.fail()
	b.pausesFor(50 * time.Millisecond)
	b.resume()
	b.pausesFor(250 * time.Millisecond)

	b.server.Do("config", "set", "maxmemory", 0)
	b.server.Do("acl", "setuser", "default", "resetkeys", "~srl:v1:c:*", "~srl:v1:many*")
	b.resume()
	b.pausesFor(50 * time.Millisecond)
	b.resume()
	b.pausesFor(250 * time.Millisecond)
	b.expect(false, true, "[down [] up after 300ms down [z]]")
}
