package integration

import (
	"fmt"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/dunglas/httpsfv"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestHeaderStyles(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("api", "/default 100/1m") + zoneOf("x", "/x 1/1m", "headers x-ratelimit") + zoneOf("off", "/off 1/1m", "headers off") +
		zoneOf("many", "/many 9/1d 8/90s 7/1h 2/1500ms", "headers draft-10"))

	f.Expect("200*57", "/default")
	f.At(43*time.Second + time.Millisecond)
	f.Expect("200", "/default").Has("RateLimit-Policy", `"api";q=100;w=60`, "RateLimit", `"api";r=42;t=17`,
		"RateLimit-Limit", "100", "RateLimit-Remaining", "42", "RateLimit-Reset", "17", "X-RateLimit-Limit", "", "Retry-After", "")

	f.Expect("200", "/many").Has(
		"RateLimit-Policy", `"many_1500ms";q=2, "many_90s";q=8;w=90, "many_1h";q=7;w=3600, "many_1d";q=9;w=86400`,
		"RateLimit", `"many_1500ms";r=1;t=2, "many_90s";r=7;t=90, "many_1h";r=6;t=3600, "many_1d";r=8;t=86400`, "RateLimit-Limit", "")
	f.Expect("200 429", "/many").Has("RateLimit", `"many_1500ms";r=0;t=2`, "Retry-After", "2")

	f.Expect("200 429", "/off").Has("RateLimit", "", "RateLimit-Policy", "", "RateLimit-Limit", "", "Retry-After", "60")

	before := time.Now().Unix()
	x := f.Expect("200", "/x").Has("X-RateLimit-Limit", "1", "X-RateLimit-Remaining", "0", "RateLimit", "")
	if reset, _ := strconv.ParseInt(x.Header().Get("X-RateLimit-Reset"), 10, 64); reset < before+60 || reset > time.Now().Unix()+61 {
		t.Errorf("X-RateLimit-Reset is %d at %d", reset, before)
	}
}

func TestDraft12(t *testing.T) {
	f := newFixture(t)
	f.Load("route {\n" + zoneOf("new", "/new 2/1m 9/1h", "headers draft-12") + zoneOf("both", "/both 2/1m", "headers draft-10 draft-12 draft-6") +
		zoneOf("API", "/twice 5/1m", "headers draft-10") + zoneOf("api", "/twice 2/1m", "headers draft-12") + f.Backend(obedient) + "\n}")
	const policy = `"new_1m";q=2;w=60, "new_1h";q=9;w=3600`
	f.Expect("200", "/new").Has("RateLimit-Policy", policy, "RateLimit", `"new_1m";a=1;w=60, "new_1h";a=8;w=3600`, "RateLimit-Limit", "")
	f.Expect("303", "/new?status=303").Has("RateLimit-Policy", "", "RateLimit", "")
	f.Expect("429", "/new").Has("RateLimit-Policy", policy, "RateLimit", `"new_1m";a=0;w=60`, "Retry-After", "60")
	f.Expect("200", "/both").Has("RateLimit", `"both";r=1;t=60;a=1;w=60`, "RateLimit-Remaining", "1")
	f.Expect("303", "/both?status=303").Has("RateLimit", `"both";r=0;t=60`, "RateLimit-Remaining", "0")
	f.Expect("200", "/twice").Has("RateLimit-Policy", `"api";q=2;w=60`, "RateLimit", `"api";a=1;w=60`)
}

func TestHeadersOfSeveralZonesAndAnUpstream(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("wide", "1000000000000/366d 3/1h") + zoneOf("narrow", "2/1m") + zoneOf("hidden", "/hidden 0/1m", "headers off") +
		f.Backend(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("RateLimit", `"origin";r=5`)
			w.Header().Set("RateLimit-Remaining", "5")
		}))
	// A limit this large rounds its entry up, here by 2,281 s of a step of 3,162.
	passed := f.Expect("200", "/").Has(
		"RateLimit", `"wide_1h";r=2;t=3600, "wide_366d";r=999999999999;t=31624681, "narrow";r=1;t=60 | "origin";r=5`,
		"RateLimit-Limit", "2", "RateLimit-Remaining", "1")
	refused := f.Expect("200 429", "/").Has("RateLimit", `"narrow";r=0;t=60`, "RateLimit-Reset", "60",
		"RateLimit-Policy", `"wide_1h";q=3;w=3600, "wide_366d";q=1000000000000;w=31622400, "narrow";q=2;w=60`)

	for _, a := range []testcaddy.Answer{passed, refused} {
		for field, required := range map[string]string{"RateLimit": "r", "RateLimit-Policy": "q"} {
			list, err := httpsfv.UnmarshalList(a.Header().Values(field))
			if err != nil || len(list) == 0 {
				t.Fatalf("%s: %v", field, err)
			}
			for _, member := range list {
				item := member.(httpsfv.Item)
				number, _ := item.Params.Get(required)
				equal(t, field+"'s types", fmt.Sprintf("%T %T", item.Value, number), "string int64")
			}
		}
	}

	f.Load("route {\n" + zoneOf("shown", "5/1h") + zoneOf("hidden", "0/1m", "headers off") + "}")
	f.Expect("429", "/").Has("RateLimit", "", "RateLimit-Remaining", "")
}

func TestSingleValuedFieldsShowTheTighterOfZoneAndUpstream(t *testing.T) {
	f := newFixture(t)
	upstream := f.Backend(func(w http.ResponseWriter, r *http.Request) {
		for _, prefix := range []string{"RateLimit-", "X-RateLimit-"} {
			for field, values := range r.URL.Query() {
				w.Header().Set(prefix+field, values[0])
			}
		}
	})
	for i, options := range []string{"", "count status 200", "cost_header X-Cost"} {
		for n, c := range []struct{ query, limit, remaining, reset string }{
			{"Limit=10&Remaining=0&Reset=7", "10", "0", "7"},
			{"Remaining=0.0", "", "0.0", ""},
			{"Remaining=-1", "99", "98", "60"},
			{"Remaining=3", "", "3", ""},
			{"Limit=5000&Remaining=4000&Reset=7", "99", "98", "60"},
			{"Limit=500&Remaining=98&Reset=4000000000", "500", "98", "4000000000"},
			{"Limit=10&Remaining=few", "99", "98", "60"},
			{"Limit=10", "99", "98", "60"},
		} {
			f.Load(zoneOf(fmt.Sprintf("z%d_%d", i, n), "99/1m", "headers draft-6 x-ratelimit", options) + upstream)
			f.Expect("200", "/?"+c.query).Has("RateLimit-Limit", c.limit, "RateLimit-Remaining", c.remaining, "RateLimit-Reset", c.reset,
				"X-RateLimit-Limit", c.limit, "X-RateLimit-Remaining", c.remaining)
		}
	}
}

func TestAStoreThatIsDownTellsOfNoOtherZonesReset(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("first", "10/1m") + zoneOf("down", "10/1m", "on_error deny", "redis "+testserver.Address(testserver.Port(t))))
	f.Expect("503", "/").Has("Retry-After", "1", "RateLimit", "", "RateLimit-Reset", "").
		Says(`{"error":"limiter_unavailable","message":"Try again in 1 second","retry_after":1}`)
}

func TestHeadersSurviveLaterErrors(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("api", "5/1m") + "error 502")
	f.Expect("502", "/").Has("RateLimit", `"api";r=4;t=60`, "RateLimit-Remaining", "4")
}

func TestJitterOnlyLengthens(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("api", "1/100s", "jitter 20%"))
	f.Expect("200", "/")
	waits := map[int]bool{}
	for range 200 {
		wait, _ := strconv.Atoi(f.Expect("429", "/").Has("RateLimit-Reset", "100").Header().Get("Retry-After"))
		if waits[wait] = true; wait < 100 || wait > 120 {
			t.Fatalf("Retry-After is %d", wait)
		}
	}
	if len(waits) < 5 {
		t.Errorf("the waits hardly vary: %v", waits)
	}
}
