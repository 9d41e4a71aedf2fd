package e2e

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var fullFloods = flag.Bool("floods", false, "flood with thousands of connections and the default timeouts, as scripts/soak does")

// scaled returns the size that a flood has in scripts/soak, or a fraction of it.
func scaled(full int) int {
	if *fullFloods {
		return full
	}
	return full / 20
}

// fleet is nodes that share a store.
type fleet []*node

// forFleets runs a flood against each store, one at a time. In full it also sends
// all of it to one node, where the backlog is deepest.
func forFleets(t *testing.T, site func(block string) string, test func(t *testing.T, f fleet)) {
	sizes, timeout, servers := []int{3}, "timeout 5s", sharedServers
	if *fullFloods {
		sizes, timeout, servers = []int{3, 1}, "", ownServers
	}
	for _, name := range []string{"redis", "postgres"} {
		for _, size := range sizes {
			t.Run(fmt.Sprintf("%s/%d nodes", name, size), func(t *testing.T) {
				block := servers[name](t).block(timeout)
				var f fleet
				for range size {
					f = append(f, startCaddy(t, site(block)))
				}
				test(t, f)
				for _, n := range f {
					n.expectNoTrouble()
				}
			})
		}
	}
}

// flood opens all its connections first. Then it asks for path, so many times
// for each key, as fast as the answers come. It returns the statuses in all,
// and the most that any key had admitted.
func (f fleet) flood(path string, connections, keys, times int) (statuses map[int]int, most int64) {
	t := f[0].t
	conns := make([]net.Conn, connections)
	for i := range conns {
		conn, err := net.Dial("tcp", testserver.Address(f[i%len(f)].port))
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		_ = conn.SetDeadline(time.Now().Add(5 * time.Minute))
		conns[i] = conn
	}

	statuses = map[int]int{}
	admitted := make([]int64, keys)
	var sent atomic.Int64
	var mu sync.Mutex
	var wg sync.WaitGroup
	began := time.Now()
	for _, conn := range conns {
		wg.Go(func() {
			replies := bufio.NewReaderSize(conn, 1024)
			for n := int(sent.Add(1)); n <= keys*times; n = int(sent.Add(1)) {
				key, status := n%keys, 0
				_, _ = fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: flood\r\nX-Key: %d\r\n\r\n", path, key)
				if response, err := http.ReadResponse(replies, nil); err == nil {
					_, _ = io.Copy(io.Discard, response.Body)
					status = response.StatusCode
				}
				mu.Lock()
				if statuses[status]++; status == http.StatusOK {
					admitted[key]++
					most = max(most, admitted[key])
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	t.Logf("%d connections, %.0f requests a second: %v", connections, float64(keys*times)/time.Since(began).Seconds(), statuses)
	return statuses, most
}

// expectExact floods keys that are all new, and have the given limit.
func (f fleet) expectExact(path string, connections, keys, times, limit int) {
	t := f[0].t
	t.Helper()
	got, most := f.flood(path, connections, keys, times)
	if want := map[int]int{200: keys * limit, 429: keys * (times - limit)}; !maps.Equal(got, want) || most != int64(limit) {
		t.Errorf("got %v, and %d for one key; want %v", got, most, want)
	}
}

// meanwhile repeats do until the function that it returns is called.
func meanwhile(do func(i int)) (stop func()) {
	var stopped atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for i := 0; !stopped.Load(); i++ {
			do(i)
			time.Sleep(time.Millisecond)
		}
	})
	return func() { stopped.Store(true); wg.Wait() }
}

func TestAFloodOfManyKeysIsCountedExactly(t *testing.T) {
	forFleets(t, func(block string) string {
		return zoneAt("large", "3/1h", block) + zoneAt("huge", "3/1h", block)
	}, func(_ *testing.T, f fleet) {
		f.expectExact("/large", scaled(3000), scaled(20_000), 5, 3)
		f.expectExact("/huge", scaled(8000), scaled(20_000), 5, 3)
	})
}

func TestAFloodLiftsNeitherItsOwnLimitNorAnotherZonesBans(t *testing.T) {
	const banned = 50
	forFleets(t, func(block string) string {
		return zoneAt("api", "5/1h", "on_error allow", block) +
			zoneAt("login", "1/1h", "ban 1h", block) + zoneAt("strict", "1/1h", "ban 1h", "on_error deny", block)
	}, func(t *testing.T, f fleet) {
		for _, path := range []string{"/login", "/strict"} {
			for key := range banned {
				f[0].expect(path, []int{200, 429}, "X-Key", strconv.Itoa(key))
			}
			defer meanwhile(func(i int) {
				got := inParallel(banned, banned, func(key int) reply { return f[(i+key)%len(f)].get(path, "X-Key", strconv.Itoa(key)) })
				if got[429] != banned {
					t.Errorf("%s: banned keys got %v", path, got)
				}
			})()
		}
		f.expectExact("/api", scaled(4000), scaled(16_000), 8, 5)
	})
}

func TestAFloodOfRefusalsGivesEveryChargeBack(t *testing.T) {
	forFleets(t, func(block string) string {
		return "route {\nsliding_ratelimit 1000000/1h {\nzone all\nkey global\n" + block + "\n}\n" + zoneAt("api", "10/1h", block) + "}"
	}, func(t *testing.T, f fleet) {
		f.expectExact("/api", scaled(4000), 1, scaled(100_000), 10)
		contains(t, f[0].admin(http.MethodPost, "/sliding_ratelimit/zones/all/inspect", `{"key": "global"}`).body, `"used":10,`)
	})
}

// The store here really cannot keep up. The test does not run in parallel, so that the node can.
func TestTheZoneThatOverloadsItsStoreGivesWay(t *testing.T) {
	const keys, times = 1500, 2
	s := ownServers["redis"](t)
	relay := s.behindRelay(t)
	block := s.block("timeout 1s")
	n := startCaddy(t, zoneAt("api", "0/1h", "on_error allow", block)+zoneAt("login", "1000000/1h", "count status 401", "on_error deny", block))
	n.expect("/login", []int{200})
	relay.Throttle(20_000) // about 400 decisions a second
	fleet{n}.flood("/api", 100, 200, 1)

	stop := meanwhile(func(int) { n.expect("/login", []int{200}) })
	got, _ := fleet{n}.flood("/api", keys, keys, times)
	stop()
	if got[429] != keys*times {
		t.Errorf("the flood got %v; want none through", got)
	}
	contains(t, n.awaitLog("store cannot keep up"), `"zone":"api"`)
	contains(t, n.admin(http.MethodPost, "/sliding_ratelimit/zones/login/inspect", `{"ip": "127.0.0.1"}`).body, `"used":0,`)
	if n.metric(`fallback_decisions_total{zone="api"}`) == 0 || n.metric(`store_errors_total{zone="login"}`) > 0 || len(n.logged("store down")) > 0 {
		t.Errorf("got %v and %q", n.metrics(), n.logged("store down"))
	}
}
