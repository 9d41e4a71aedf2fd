package integration

import (
	"fmt"
	"strings"
	"testing"
)

func TestPlans(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"an upgrade applies at once, to what was used": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "5/1m", algorithm, "plan {query.plan} {\npro 20/1m\nstaff unlimited\n}"))
			f.Expect("200*5 429", "/?plan=PRO")
			f.Expect("200*30", "/?plan=staff").Has("RateLimit", "", "RateLimit-Policy", "")
			f.Expect("200*15 429", "/?plan=pro").Has("RateLimit-Policy", `"api";q=20;w=60`)
		},
	}))
}

func TestRatesFromTheRequest(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a change takes effect at once, and forgets nothing": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "60/1m", fromHeader, algorithm))
			equal(f, "warnings of a forgeable source", f.Logged("rate_from reads {http.request.header.X-Rates}, which a client can forge"), 1)
			f.Expect("200*3 429", "/", rated("3/1m")...).Has("RateLimit-Policy", `"api";q=3;w=60`)
			f.Expect("200*2 429", "/", rated("5/1m")...)
			f.Expect("200", "/", rated(" 9/1h,6/min  2/concurrent")...).
				Has("RateLimit-Policy", `"api_1m";q=6;w=60, "api_1h";q=9;w=3600, "api_concurrent";q=2;qu="concurrent-requests"`)
			f.Expect("200*9", "/", rated("Unlimited")...).Has("RateLimit", "")
			f.Expect("200*54 429", "/", rated("banana")...).Has("RateLimit-Limit", "60")
			equal(f, "warnings", f.Logged("rate_from cannot be used"), 1)
		},
		"it comes before a plan, which an unusable value leaves": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "60/1m", fromHeader, algorithm, "lease", "plan {query.plan} {\npro 70/1m\nstaff unlimited\n}"))
			f.Expect("200", "/?plan=pro", rated("9/1m")...).Has("RateLimit-Limit", "9")
			f.Expect("200", "/?plan=staff", rated("9/1m")...).Has("RateLimit-Limit", "9")
			unusable := []string{"", ",", "1/1m 2/60s", "5/month", "1/concurrent", "9/1m unlimited", "1/1m" + strings.Repeat(" ", 300) + "1/1h"}
			if algorithm == "algorithm counter" {
				unusable = append(unusable, "5/calendar-day")
			}
			for _, value := range unusable {
				f.Expect("200", "/?plan=pro", rated(value)...).Has("RateLimit-Limit", "70")
			}
		},
	}))
}

func TestTenThousandWindowSizesGrowNothing(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("api", "60/1m", fromHeader))
	meet := func(from, to int) (bytes float64, series int) {
		for size := from; size < to; size++ {
			f.Get("/", rated(fmt.Sprintf("1/%ds", size))...)
			f.Get("/", rated(fmt.Sprintf("1/%ds", size))...)
		}
		return f.Metric("bytes"), f.Series()
	}
	bytes, series := meet(100, 200)
	laterBytes, laterSeries := meet(200, 10_100)
	equal(t, "bytes and series", fmt.Sprint(laterBytes, laterSeries, bytes > 0), fmt.Sprint(bytes, series, true))
	equal(t, "refusals by a size that came with a request", f.Metric("refusals_total", "100s"), 1)
	equal(t, "warnings", f.Logged("rate_from cannot be used"), 1)
	f.Expect("200", "/", "from", "192.0.2.2", "X-Rates", "7/calendar-month 8/1m").Has("RateLimit-Limit", "7")
}

func TestPlansByAddress(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "1/1m", blockOf("plan {client_ip}",
		"192.0.0.0/8 2/1m", "192.0.2.0/24 5000/1m", "192.0.2.9 unlimited", "2001:DB8::/32 6/1m", "private_ranges 7/1m", "10.1.0.0/16 8/1m")))
	f.warns()
	for address, limit := range map[string]string{
		"192.0.2.1": "5000", "::ffff:192.0.2.2": "5000", "64:ff9b::192.0.2.3": "5000", "192.0.3.1": "2", "192.0.2.9": "",
		"2001:db8::1": "6", "10.2.0.1": "7", "10.1.0.1": "8", "203.0.113.1": "1",
	} {
		f.Expect("200", "/", "from", address).Has("RateLimit-Limit", limit)
	}
	equal(t, "whether inspect finds the plan", strings.Contains(f.operate("z/inspect", ""), `"limit":5000`), true)

	f.Load(zoneOf("z", "1/1m", blockOf("plan {client_ip}", "192.0.2.* 5/1m")))
	f.warns(`the plan "192.0.2.*" is never picked`)
}
