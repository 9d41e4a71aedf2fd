package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// leasedOver checks that leases have served more than so many requests. A memory
// zone takes no leases, and has no such series.
func (f *fixture) leasedOver(requests float64) {
	f.Helper()
	leased, found := f.LookupMetric("leased_decisions_total")
	if shared := f.Store != ""; found != shared || shared && leased <= requests {
		f.Errorf("leases served %v requests (series found: %t); want over %v on a shared store, and no series in memory", leased, found, requests)
	}
}

// answers returns all that a client sees of three bursts.
func (f *fixture) answers(directives, client string) (seen []string) {
	f.Load(directives)
	for i := range 24 {
		f.At(time.Duration(i/8)*40*time.Second + time.Duration(i)*10*time.Millisecond)
		a := f.Get("/", "from", client)
		seen = append(seen, fmt.Sprint(a.Code, a.Header(), a.Body))
	}
	return seen
}

func TestLeases(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(f *fixture, algorithm string){
		"a small limit answers as it does without": func(f *fixture, algorithm string) {
			without := f.answers(zoneOf("z", "5/1m", algorithm), "192.0.2.1")
			f.Stop()
			equal(f, "the answers", f.answers(zoneOf("z", "5/1m", algorithm, "lease"), "192.0.2.2"), without)
		},
		"a burst counts down, and after a stop another node gets the rest": func(f *fixture, algorithm string) {
			site := zoneOf("z", "1000/1h", algorithm, "lease")
			f.Load(site)
			f.Expect("200*900", "/").Has("RateLimit-Remaining", "100")
			f.leasedOver(0)
			f.OnAnotherNode(site)
			f.Expect("200*100 429", "/").Has("RateLimit-Remaining", "0")
		},
		"a key that goes quiet gives back the rest": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "1000/1h", algorithm, "lease"))
			f.Expect("200*900", "/")
			f.At(2 * time.Second)
			testserver.Eventually(f, "900 used", func() error {
				if used := f.used("z"); used != 900 {
					return fmt.Errorf("%d are", used)
				}
				return nil
			})
		},
		"a reload gives back what is held, and a lower limit applies at once": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "1000/1h", algorithm, "lease"))
			f.Expect("200*10", "/")
			f.leasedOver(0)
			f.Load(zoneOf("z", "12/1h", algorithm, "lease"))
			f.Expect("200*2 429", "/")
		},
		"what a later zone refuses is spent again": func(f *fixture, algorithm string) {
			f.Load("route {\n" + zoneOf("outer", "100/1h", algorithm, "lease") + zoneOf("inner", "/narrow 2/1h") + "}")
			f.Expect("200*20", "/")
			f.Expect("200*2 429*300", "/narrow")
			f.leasedOver(300)
			f.Expect("200*78 429", "/")
		},
		"plans, costs and several windows": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "300/1m 1000/1h", algorithm, "lease", "cost {query.cost}", "plan {query.plan} {\npro 600/1m 1000/1h\n}"))
			f.Expect("200*40", "/?cost=5").Has("RateLimit-Remaining", "100")
			f.Expect("200*9", "/?cost=0").Has("RateLimit-Remaining", "100")
			f.Expect("200*50 429", "/?cost=8&plan=pro")
			f.Expect("429", "/")
			f.leasedOver(0)
			f.At(2 * time.Minute)
			f.Expect("200*400 429", "/?plan=pro")
		},
		"observing counts as enforcing does": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "100/1h", algorithm, "lease", "mode observe"))
			f.Expect("200*130", "/")
			equal(f, "would_refuse", f.Metric("decisions_total", "would_refuse"), 30)
			f.leasedOver(0)
		},
	}))
}
