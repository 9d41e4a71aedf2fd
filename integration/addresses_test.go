package integration

import (
	"fmt"
	"strings"
	"testing"
)

func TestClientsBehindNAT64CountApart(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "1/1m", "exempt 203.0.113.0/24 private_ranges"))
	for _, address := range []string{"64:ff9b::198.51.100.1", "64:ff9b::198.51.100.2", "64:ff9b:1::198.51.100.1", "64:ff9b:1::198.51.100.2"} {
		f.Expect("200 429", "/", "from", address)
	}
	f.Expect("429", "/", "from", "198.51.100.1")
	f.Expect("200*3", "/", "from", "64:ff9b::203.0.113.1")
	f.Expect("200 429", "/", "from", "64:ff9b::10.0.0.2")

	f.admin("z/reset", `{"ip": "64:ff9b::198.51.100.1"}`)
	f.Expect("200", "/", "from", "198.51.100.1")
}

func TestManyExemptRanges(t *testing.T) {
	var ranges strings.Builder
	for i := range 10_000 {
		fmt.Fprintf(&ranges, " 100.%d.%d.0/25", i/256, i%256)
	}
	f := newFixture(t)
	f.Load(zoneOf("z", "0/1m", "exempt 2001:db8::/48"+ranges.String()))
	for address, want := range map[string]string{
		"100.0.0.0": "200", "100.39.15.127": "200", "100.39.15.128": "429", "100.39.16.0": "429", "2001:db8::1": "200", "2001:db8:1::1": "429",
	} {
		f.Expect(want, "/", "from", address)
	}
}
