package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

// leased returns how many of a zone's requests were admitted from leases.
func (f fleet) leased(zone string) (requests float64) {
	for _, n := range f {
		for _, waited := range []bool{false, true} {
			requests += n.metric(fmt.Sprintf(`leased_decisions_total{waited="%t",zone=%q}`, waited, zone))
		}
	}
	return requests
}

func (n *node) awaitUsage(zone, key string, used int) {
	n.t.Helper()
	n.await(fmt.Sprintf("%s to have used %d", key, used), func() bool {
		usage := n.admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/inspect", fmt.Sprintf(`{"key": %q}`, key))
		return strings.Contains(usage.body, fmt.Sprintf(`"used":%d,`, used))
	})
}

func TestAFloodOfBusyKeysIsServedFromLeasesWithinTheLimit(t *testing.T) {
	const keys = 5
	limit := scaled(10_000)
	forFleets(t, func(block string) string {
		return zoneAt("api", fmt.Sprint(limit, "/1h"), "lease", block) +
			"route /refunded {\nsliding_ratelimit 1000000/1h {\nzone all\nkey global\nlease\n" + block + "\n}\n" + zoneAt("refunded", "10/1h") + "}"
	}, func(t *testing.T, f fleet) {
		// What one node holds, another may refuse for. So a second flood gets the rest.
		first, most := f.flood("/api", scaled(4000), keys, 2*limit)
		if most > int64(limit) || f.leased("api") == 0 || len(f) == 1 && first[200] != keys*limit {
			t.Errorf("got %v, %d for one key, and %v from leases", first, most, f.leased("api"))
		}
		passed := first[200]
		f[0].await("the rest of the limit", func() bool {
			more, _ := f.flood("/api", keys, keys, limit/10)
			passed += more[200]
			return passed >= keys*limit
		})
		if more, _ := f.flood("/api", keys, keys, 10); passed+more[200] != keys*limit {
			t.Errorf("%d passed in all; want %d", passed+more[200], keys*limit)
		}

		got, _ := f.flood("/refunded", scaled(4000), 1, scaled(60_000))
		if got[200] != 10*len(f) || f.leased("all") == 0 {
			t.Errorf("got %v, and %v from leases", got, f.leased("all"))
		}
		f[0].awaitUsage("all", "global", got[200])
	})
}

func TestACleanStopGivesLeasesBack(t *testing.T) {
	forStores(t, "redis cluster sharded postgres", func(t *testing.T, s *server) {
		site := zoneAt("api", "1000000/1h", "lease", s.block(patient))
		stopping, other := startCaddy(t, site), startCaddy(t, site)
		sent := 0
		stopping.await("a lease", func() bool {
			sent += inParallel(4, 40, func(int) reply { return stopping.get("/api", "X-Key", "busy") })[200]
			return fleet{stopping}.leased("api") > 0
		})
		stopping.terminate()
		contains(t, other.admin(http.MethodPost, "/sliding_ratelimit/zones/api/inspect", `{"key": "busy"}`).body, fmt.Sprintf(`"used":%d,`, sent))
	})
}
