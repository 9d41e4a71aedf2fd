package e2e

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// upstream answers with the status and cost in the query. It keeps a request with hold
// in its query until the test lets it go.
type upstream struct {
	proxy   string // the directive that leads to it
	reached atomic.Int64
	held    chan func()
}

func startUpstream(t *testing.T) *upstream {
	u := &upstream{held: make(chan func(), 100)}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		u.reached.Add(1)
		if r.URL.Query().Has("hold") {
			held, release := context.WithCancel(t.Context())
			defer release()
			u.held <- release
			<-held.Done()
		}
		status, _ := strconv.Atoi(r.URL.Query().Get("status"))
		w.Header()["X-Cost"] = r.URL.Query()["cost"]
		w.WriteHeader(max(status, http.StatusOK))
	}))
	t.Cleanup(server.Close)
	u.proxy = "reverse_proxy " + server.Listener.Addr().String() + "\n"
	return u
}

// hold sends so many requests, and returns when that many of them are at the
// upstream. finish lets those go, and counts the statuses of all.
func (u *upstream) hold(held, sent int, request func(i int) reply) (finish func() map[int]int) {
	statuses := make(chan map[int]int, 1)
	go func() { statuses <- inParallel(sent, sent, request) }()
	var releases []func()
	for range held {
		releases = append(releases, <-u.held)
	}
	return func() map[int]int {
		for _, release := range releases {
			release()
		}
		return <-statuses
	}
}

func (n *node) expectStanding(zone, want string) {
	n.t.Helper()
	contains(n.t, n.admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/inspect", `{"ip": "127.0.0.1"}`).body, strings.Fields(want)...)
}

func (n *node) storeCalls(zone string) float64 {
	return n.metric(`store_duration_seconds_count{zone="` + zone + `"}`)
}

func TestOpenChargesAreKnownOnOtherNodes(t *testing.T) {
	forStores(t, "redis cluster sharded postgres", func(t *testing.T, s *server) {
		u := startUpstream(t)
		site := zoneAt("tokens", "3000/1d", "cost 1000", "cost_header X-Cost", "ban 5s", s.block(patient)) +
			zoneAt("scan", "5/1m", "count status 404", "ban 1h", s.block(patient)) +
			zoneAt("wait", "5/1m", "count status 404", "ban 1h", s.block(patient)) +
			zoneAt("login", "3/5m", "count status 401", "ban 1h", s.block(patient)) + u.proxy
		a, b := startCaddy(t, site), startCaddy(t, site)

		finish := u.hold(3, 3, func(int) reply { return a.get("/tokens?hold&cost=1") })
		if r := b.get("/tokens?cost=1"); r.status != 429 || r.header.Get("Retry-After") != "1" {
			t.Errorf("behind three reservations: %d %v", r.status, r.header)
		}
		finish()
		b.expect("/tokens?cost=1", []int{200})
		b.expectStanding("tokens", `"used":4, "banned":false`)

		finish = u.hold(4, 4, func(int) reply { return a.get("/scan?hold") })
		b.expect("/scan?status=404", []int{404})
		finish()
		b.expectStanding("scan", `"used":1, "banned":false`)

		finish = u.hold(5, 5, func(int) reply { return a.get("/wait?hold") })
		waiter := make(chan reply, 1)
		go func() { waiter <- b.get("/wait") }()
		b.await("the waiter to ask again", func() bool { return b.storeCalls("wait") > 1 })
		finish()
		if r := <-waiter; r.status != 200 {
			t.Errorf("the waiter got %d %v", r.status, r.header)
		}

		before := u.reached.Load()
		got := u.hold(3, 30, func(i int) reply { return []*node{a, b}[i%2].get("/login?hold&status=401") })()
		if want := map[int]int{401: 3, 429: 27}; !maps.Equal(got, want) || u.reached.Load() != before+3 {
			t.Errorf("the guesses got %v, and %d reached the backend", got, u.reached.Load()-before)
		}
		b.expectStanding("login", `"used":3, "banned":true`)
		a.expectNoTrouble()
		b.expectNoTrouble()
	})
}

func TestChargesThatALaterZoneGivesBackBringNoBanOnAnotherNode(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		auth := startUpstream(t)
		site := "route {\n" + zoneAt("api", "2/1d", "ban 1h", s.block(patient)) +
			"forward_auth " + strings.Fields(auth.proxy)[1] + " {\nuri /?{query}\n}\n" +
			"sliding_ratelimit 0/1d {\nzone closed\nstatus 403\n" + s.block(patient) + "\n}\n}"
		a, b := startCaddy(t, site), startCaddy(t, site)

		for key, holders := range map[string]fleet{"both on the other node": {a, a}, "one on each node": {a, b}} {
			finish := auth.hold(2, 2, func(i int) reply { return holders[i].get("/api?hold", "X-Key", key) })
			if r := b.get("/api", "X-Key", key); r.status != 429 || r.header.Get("Retry-After") != "1" {
				t.Errorf("%s: the third request got %d and Retry-After %s; want 429 and 1", key, r.status, r.header.Get("Retry-After"))
			}
			if got := finish(); !maps.Equal(got, map[int]int{403: 2}) {
				t.Errorf("%s: the slow requests got %v", key, got)
			}
			for _, n := range []*node{a, b} {
				n.expect("/api", []int{403}, "X-Key", key)
			}
			contains(t, b.admin(http.MethodPost, "/sliding_ratelimit/zones/api/inspect", fmt.Sprintf(`{"key": %q}`, key)).body, `"used":0,`, `"banned":false`)
		}
		for _, n := range []*node{a, b} {
			if lines := n.logged("key banned"); len(lines) > 0 {
				t.Error(lines[0])
			}
			n.expectNoTrouble()
		}
	})
}

// A Cluster runs nothing on two keys of a slot that is on the move.
func TestAZoneThatSettlesStaysExactWhileItsSlotMoves(t *testing.T) {
	t.Parallel()
	nodes := testserver.StartCluster(t, 0)
	n := startCaddy(t, zoneAt("login", "3/1h", "count status 401", "on_error deny", redisServer(nodes...).block(patient))+startUpstream(t).proxy)
	n.expect("/login?status=401", []int{401})

	move := beginSlotMove(t, nodes, "srl:v1:login:*")
	n.expect("/login", []int{200})
	n.expect("/login?status=401", []int{401})
	move.keys()
	n.expect("/login", []int{200})
	n.expect("/login?status=401", []int{401})
	move.finish()
	n.expect("/login", []int{429})
	n.expectNoTrouble()
}

func TestAFloodOfGoodRequestsBansNobody(t *testing.T) {
	forFleets(t, func(block string) string {
		return zoneAt("login", "2/1h", "count status 401", "ban 1h", block) +
			zoneAt("tokens", "2000/1h", "cost 1000", "cost_header X-Cost", "ban 1h", block) +
			"route /stacked {\n" + zoneAt("stacked", "2/1h", "ban 1h") + "sliding_ratelimit 0/1h {\nstatus 403\n" + block + "\n}\n}\n" +
			"header X-Cost 0\nrespond 200"
	}, func(t *testing.T, f fleet) {
		// Each key has about eight requests under way at once, and room for two. A request
		// makes two calls or more, so these ask as much of the store as twice as many plain ones.
		connections := scaled(2000)
		keys := connections / 8
		for path, passed := range map[string]int{"/login": 200, "/tokens": 200, "/stacked": 403} {
			got, _ := f.flood(path, connections, keys, 40)
			if got[passed] == 0 || got[passed]+got[429] != 40*keys || path == "/login" && got[429] > 0 {
				t.Errorf("%s: got %v", path, got)
			}
		}
		for _, n := range f {
			if lines := n.logged("key banned"); len(lines) > 0 {
				t.Error(lines[0])
			}
		}
		for _, zone := range []string{"login", "tokens"} {
			for key := range keys {
				contains(t, f[0].admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/inspect", fmt.Sprintf(`{"key": "%d"}`, key)).body, `"used":0,`)
			}
		}
	})
}
