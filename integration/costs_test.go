package integration

import (
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestCosts(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"a cost from a placeholder": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "10/1m", algorithm, "cost {query.cost}", "ban 1h"))
			f.Expect("200*20", "/?cost=0").Has("RateLimit-Remaining", "10")
			for _, huge := range []string{"11", strings.Repeat("9", 30)} {
				f.Expect("429", "/?cost="+huge).Has("Retry-After", "").Says(`{"error":"rate_limited","message":"This request exceeds the limit"}`)
			}
			for _, garbled := range []string{"", "-5", "x", "1.5", "0x2"} {
				f.Expect("200", "/?cost="+garbled)
			}
			f.Expect("200", "/?cost=5").Has("RateLimit-Remaining", "0")
			f.Expect("429", "/?cost=0")
		},
		"a smaller cost passes right after a refusal": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "10/1m", algorithm, "cost {query.cost}"))
			f.Expect("200 429", "/?cost=7").Has("RateLimit-Remaining", "3")
			f.Expect("200", "/?cost=3")
			f.Expect("429", "/?cost=7").Has("RateLimit-Remaining", "0")
		},
		"the response states the cost, even past the limit": func(f *fixture, algorithm string) {
			f.Load(zoneOf("tokens", "100/1m", algorithm, "cost_header x-cost") + f.Backend(obedient))
			f.Expect("200", "/?cost=60").Has("RateLimit-Remaining", "40", "X-Cost", "60")
			f.Expect("200 429", "/?cost=60").Has("RateLimit-Remaining", "0")
		},
		"or less than was reserved, or nonsense": func(f *fixture, algorithm string) {
			f.Load(zoneOf("tokens", "100/1m", algorithm, "cost 20", "cost_header X-Cost") + f.Backend(obedient))
			f.Expect("200", "/?cost=5").Has("RateLimit-Remaining", "95")
			f.Expect("200", "/?cost=0").Has("RateLimit-Remaining", "95")
			f.Expect("200", "/?cost=-1").Has("RateLimit-Remaining", "75")
			f.Expect("200", "/").Has("RateLimit-Remaining", "55")
		},
		"a refund ends a remembered refusal": func(f *fixture, algorithm string) {
			arrived, proceed := make(chan struct{}), make(chan struct{})
			f.Load(zoneOf("tokens", "20/1m", algorithm, "cost 20", "cost_header X-Cost") + "respond /quick 200\n" +
				f.Backend(func(w http.ResponseWriter, r *http.Request) { arrived <- struct{}{}; <-proceed; obedient(w, r) }))
			slow := f.parallel(1, "/?cost=0")
			<-arrived
			f.Expect("429 429", "/quick")
			close(proceed)
			slow()
			f.Expect("200", "/quick")
		},
	}))
}

func TestCostsAsOtherLanguagesPrintThem(t *testing.T) {
	for _, option := range []string{"cost {query.cost}", "cost_header X-Cost"} {
		t.Run(option, func(t *testing.T) {
			f := newFixture(t)
			f.Load(zoneOf("z", "1000/1h", option) + f.Backend(obedient))
			for i, cost := range []string{"40", "40.0", "40.", "4e1", "4.0E%2B1", "+40+"} {
				f.Expect("200", "/?cost="+cost).Has("RateLimit-Remaining", strconv.Itoa(960-40*i))
			}
			f.Expect("200", "/").Has("RateLimit-Remaining", "759")
			const warning = "is not a whole number"
			equal(t, "warnings", f.Logged(warning), 0)

			for i, cost := range []string{"many", "-40", "0x28", "NaN", "40.5"} {
				f.Expect("200", "/?cost="+cost).Has("RateLimit-Remaining", strconv.Itoa(758-i))
			}
			equal(t, "warnings", f.Logged(warning), 1)
			f.At(time.Minute)
			f.Expect("200*2", "/?cost=many")
			equal(t, "warnings after a minute", f.Logged(warning), 2)
		})
	}
}
