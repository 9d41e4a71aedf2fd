package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"
)

// scripts/soak runs this with 10,000 zones and the default timeout. The race detector is
// too slow for that, so otherwise there are fewer zones and a slower Redis. Either way, a
// script for each zone takes longer than the timeout.
func TestManyZonesStartAndReloadWithoutAnOutage(t *testing.T) {
	s := ownServers["redis"](t)
	zones, timeout := 10_000, 250*time.Millisecond
	if !*fullFloods {
		zones, timeout = 200, time.Second
		s.behindRelay(t).SlowDown("evalsha", 10*time.Millisecond)
	}
	const zonesASite = 20
	caddyfile := func(n *node, timeout time.Duration) string {
		var sites strings.Builder
		for site := range zones / zonesASite {
			fmt.Fprintf(&sites, "http://s%d.example:%d {\nbind 127.0.0.1\n", site, n.port)
			for i := range zonesASite {
				sites.WriteString(zoneAt(fmt.Sprint("z", site*zonesASite+i), "1000000/1h", "on_error deny", s.block("timeout "+timeout.String())))
			}
			sites.WriteString("}\n")
		}
		return n.caddyfile("") + sites.String()
	}
	n := startCaddyWith(t, func(n *node) string { return caddyfile(n, timeout) })

	linesSeen := 0
	// It takes two failed probes in a row to declare an outage, so this watches for three timeouts.
	expectServed := func(when string, change func()) {
		t.Helper()
		statuses := map[int]int{}
		stop := meanwhile(func(int) {
			zone := rand.IntN(zones)
			r := n.get(fmt.Sprint("/z", zone), "Host", fmt.Sprintf("s%d.example", zone/zonesASite))
			if statuses[r.status]++; r.status == http.StatusOK && r.header.Get("RateLimit") == "" {
				t.Errorf("the request for z%d met no zone", zone)
			}
			time.Sleep(20 * time.Millisecond)
		})
		defer stop()
		change()
		time.Sleep(max(3*timeout, 2*time.Second))
		stop()
		delete(statuses, 0) // a reload closes idle connections
		if len(statuses) != 1 || statuses[http.StatusOK] == 0 {
			t.Errorf("%s, clients saw %v; want only 200", when, statuses)
		}
		for _, line := range n.logged("store ")[linesSeen:] {
			t.Errorf("%s, the log has %.300s", when, line)
			linesSeen++
		}
	}
	expectServed("at the start", func() {})
	expectServed("at a reload", func() { n.load(caddyfile(n, timeout)) })
	expectServed("at a reload that opens new connections", func() { n.load(caddyfile(n, timeout+time.Millisecond)) })
}
