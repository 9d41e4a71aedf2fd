package e2e

import (
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// These tests keep the default timeout. On a busy machine the store may then seem
// to fail at any other moment too, which must change no count.

var awayFor = flag.Duration("away", time.Second, "how long the store is away while streams end; scripts/soak gives it a minute")

// savesAtStop is a line of Redis's config.
const savesAtStop = "save 86400 1"

// keepingServers are ownServers that still have their data after shutDown.
var keepingServers = map[string]func(t *testing.T) *server{
	"redis":    func(t *testing.T) *server { return redisServer(testserver.StartRedis(t, savesAtStop)) },
	"postgres": ownServers["postgres"],
}

// shutDown stops the server cleanly, and does not wait for its clients to leave.
func (s *server) shutDown() { s.Stop(syscall.SIGINT) }

// midMonth returns the option for a time zone whose month does not end during a test.
func midMonth() string {
	if now := time.Now().UTC(); now.Add(time.Hour).Month() != now.Month() {
		return "timezone Etc/GMT+12"
	}
	return ""
}

// awaitWriteBack waits until the store is up for every node, and has all that they owe it.
func (f fleet) awaitWriteBack(zones ...string) {
	f[0].t.Helper()
	for _, n := range f {
		for _, zone := range zones {
			n.await("the journal of "+zone+" to be written", func() bool {
				return n.metric(`store_up{zone="`+zone+`"}`) == 1 && n.metric(`journal_changes{zone="`+zone+`"}`) == 0
			})
		}
	}
}

// stored returns what the store has of a key. It asks again if the store is slow.
func (n *node) stored(zone, key string) admin.Usage {
	n.t.Helper()
	return decode[admin.Usage](n.t, n.mustAdmin(zone, "inspect", key))
}

func (n *node) mustAdmin(zone, action, key string) string {
	n.t.Helper()
	var r reply
	testserver.Eventually(n.t, "the store to "+action+" "+key, func() error {
		r = n.admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/"+action, fmt.Sprintf(`{"key": %q}`, key))
		if r.status != http.StatusOK {
			return fmt.Errorf("got %d %s", r.status, r.body)
		}
		return nil
	})
	return r.body
}

func (n *node) expectStored(zone, key string, used int) {
	n.t.Helper()
	if got := n.stored(zone, key).Windows[0].Used; got != int64(used) {
		n.t.Errorf("the store says that %s has used %d; want %d", key, got, used)
	}
}

// askStore repeats a request to a zoneAt until the store decides it, and returns all the statuses.
func (n *node) askStore(zone, key string) (statuses []int) {
	n.t.Helper()
	fallbacks := `fallback_decisions_total{zone="` + zone + `"}`
	n.await("the store to decide", func() bool {
		fleet{n}.awaitWriteBack(zone)
		before := n.metric(fallbacks)
		statuses = append(statuses, n.get("/"+zone, "X-Key", key).status)
		return n.metric(fallbacks) == before
	})
	return statuses
}

// gate holds a backend's requests until it is opened.
type gate struct {
	reached atomic.Int64
	opened  chan struct{}
}

func newGate() *gate { return &gate{opened: make(chan struct{})} }

func (g *gate) pass(t *testing.T) {
	g.reached.Add(1)
	select {
	case <-g.opened:
	case <-t.Context().Done():
	}
}

// hold sends so many requests, and returns when at least held of them are at the gate.
// finish opens it for good, and counts the statuses.
func (g *gate) hold(n *node, held, sent int, request func(i int) reply) (finish func() map[int]int) {
	n.t.Helper()
	statuses := make(chan map[int]int, 1)
	go func() { statuses <- inParallel(sent, sent, request) }()
	n.await("the requests to reach the backend", func() bool { return g.reached.Load() >= int64(held) })
	return func() map[int]int {
		close(g.opened)
		return <-statuses
	}
}

func TestGoodLoginsDuringAnOutageLeaveNoFailure(t *testing.T) {
	t.Parallel()
	const clients, limit, each = 20, 5, 6
	restart := func(s *server) (end func()) { s.shutDown(); return s.Start }
	freeze := func(s *server) (end func()) {
		s.Freeze()
		over := time.After(1500 * time.Millisecond)
		return func() { <-over; s.Thaw() }
	}
	for name, outage := range map[string]func(*server) (end func()){"redis restarts": restart, "redis freezes": freeze, "postgres restarts": restart} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, g := keepingServers[strings.Fields(name)[0]](t), newGate()
			site := fmt.Sprintf("sliding_ratelimit %d/10m {\nzone login\ncount status 401\nban 15m\n%s\n}\n", limit, s.block()) +
				startBackend(t, func(http.ResponseWriter, *http.Request) { g.pass(t) })
			f := fleet{startCaddy(t, site), startCaddy(t, site)}
			address := func(i int) string { return fmt.Sprint("192.0.2.", 1+i%clients) }
			login := func(i int) reply { return f[i/clients%2].get("/", "X-Forwarded-For", address(i)) }
			for _, n := range f {
				n.expectStored("login", address(0), 0)
			}

			finish := g.hold(f[0], clients*limit, clients*each, login)
			end := outage(s)
			finish()
			end()
			// These meet the store while it still has the charges of the first.
			inParallel(clients*each, clients*each, login)

			f.awaitWriteBack("login")
			for i := range clients {
				if usage := f[0].stored("login", address(i)); usage.Windows[0].Used != 0 || usage.Banned {
					t.Errorf("%s has %d failures, and banned is %t", address(i), usage.Windows[0].Used, usage.Banned)
				}
			}
			if got := inParallel(2, 2*clients, login); got[http.StatusOK] != 2*clients {
				t.Errorf("afterwards logins got %v", got)
			}
		})
	}
}

func TestStreamsThatEndDuringAnOutageAreChargedInFull(t *testing.T) {
	forServers(t, keepingServers, "redis postgres", func(t *testing.T, s *server) {
		const streams, tokens = 5, 5000
		g := newGate()
		n := startCaddy(t, zoneAt("tokens", "1000000/1d", "cost 100", "cost_body llm", s.block())+startBackend(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			_, _ = io.WriteString(w, `data: {"choices": [{"delta": {"content": "Hi"}}]}`+"\n\n")
			_ = http.NewResponseController(w).Flush()
			g.pass(t)
			_, _ = fmt.Fprintf(w, `data: {"usage": {"prompt_tokens": 10, "completion_tokens": %d, "total_tokens": %d}}`+"\n\ndata: [DONE]\n\n", tokens-10, tokens)
		}))
		n.expectStored("tokens", "ada", 0)
		finish := g.hold(n, streams, streams, func(int) reply {
			return send(n.client, http.MethodPost, n.url+"/tokens", "{}", "X-Key", "ada", "Content-Type", "application/json")
		})

		s.shutDown()
		back := time.After(*awayFor)
		if got := finish(); got[http.StatusOK] != streams {
			t.Errorf("the streams got %v", got)
		}
		<-back
		s.Start()
		fleet{n}.awaitWriteBack("tokens")
		n.expectStored("tokens", "ada", streams*tokens)
	})
}

func TestLeasesThroughAFreezeAreChargedAsTheyWereSpent(t *testing.T) {
	forOwnStores(t, func(t *testing.T, s *server) {
		n := startCaddy(t, zoneAt("api", "100000000/calendar-month", "lease", midMonth(), s.block()))
		var admitted atomic.Int64
		stop := sync.OnceFunc(meanwhile(func(int) {
			admitted.Add(int64(inParallel(4, 4, func(int) reply { return n.get("/api", "X-Key", "busy") })[http.StatusOK]))
			time.Sleep(10 * time.Millisecond) // leaves other tests some of the machine
		}))
		defer stop()
		awaitLease := func() {
			before := fleet{n}.leased("api")
			n.await("a lease", func() bool { return fleet{n}.leased("api") > before })
		}

		awaitLease()
		s.Freeze()
		time.Sleep(2 * time.Second) // outlasts the lease, so that its renewal gets no answer
		s.Thaw()
		fleet{n}.awaitWriteBack("api")
		awaitLease()
		stop()

		// The last lease is given back once the key has gone quiet.
		testserver.Eventually(t, "the usage to be what was admitted", func() error {
			fleet{n}.awaitWriteBack("api")
			if used := n.stored("api", "busy").Windows[0].Used; used != admitted.Load() {
				return fmt.Errorf("the store has %d, and %d were admitted", used, admitted.Load())
			}
			return nil
		})
	})
}

func TestAnOutageGivesNoFreshQuotaAndLeavesNoStaleCount(t *testing.T) {
	forServers(t, keepingServers, "redis postgres", func(t *testing.T, s *server) {
		const limit, key = 300, "ada"
		site := zoneAt("api", fmt.Sprint(limit, "/calendar-month"), midMonth(), s.block())
		f := fleet{startCaddy(t, site), startCaddy(t, site), startCaddy(t, site)}
		ask := func(n *node, times int) map[int]int {
			return inParallel(4, times, func(int) reply { return n.get("/api", "X-Key", key) })
		}

		used := ask(f[0], 287)[http.StatusOK]
		var left []int // by what each node has last heard
		for _, n := range f {
			used += len(n.askStore("api", key))
			left = append(left, limit-used)
		}

		s.shutDown()
		for i, n := range f {
			got := ask(n, 40)
			if want := map[int]int{200: left[i], 429: 40 - left[i]}; !maps.Equal(got, want) {
				t.Errorf("without the store, node %d gave %v; want %v", i, got, want)
			}
			used += got[http.StatusOK]
		}
		s.Start()
		f.awaitWriteBack("api")
		f[0].expectStored("api", key, used)

		// The other nodes hear nothing of the reset.
		f[0].mustAdmin("api", "reset", key)
		f[0].expect("/api", []int{200, 200}, "X-Key", key)
		s.shutDown()
		for _, n := range f {
			n.expect("/api", []int{200}, "X-Key", key)
		}
	})
}

func TestANodeKeepsToItsCapWhenRedisRestartsEmpty(t *testing.T) {
	t.Parallel()
	const slots = 6
	s, g := ownServers["redis"](t), newGate()
	n := startCaddy(t, zoneAt("api", fmt.Sprint(slots, "/concurrent"), s.block())+startBackend(t, func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("hold") {
			g.pass(t)
		}
	}))
	n.expectStored("api", "ada", 0)
	finish := g.hold(n, slots, slots, func(int) reply { return n.get("/api?hold", "X-Key", "ada") })

	s.Kill()
	s.Start()
	for _, status := range n.askStore("api", "ada") {
		if status != http.StatusTooManyRequests {
			t.Errorf("a request beyond the cap got %d", status)
		}
	}

	finish()
	n.await("the slots to be free", func() bool { return n.stored("api", "ada").Windows[0].Used == 0 })
	n.expect("/api", []int{200}, "X-Key", "ada")
}
