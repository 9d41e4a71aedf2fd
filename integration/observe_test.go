package integration

import (
	"testing"
)

func TestObserving(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"an observed zone reports and stays out of the way": func(f *fixture, algorithm string) {
			f.Load(zoneOf("enforced", "5/1m", algorithm) + zoneOf("observed", "2/1m", algorithm, "mode observe") +
				basicAuth + `respond "{http.sliding_ratelimit.zone} {http.sliding_ratelimit.decision}"`)
			good := login("ada", "right")
			f.Expect("200 200", "/", good...).Says("enforced allowed")
			f.Expect("200 200", "/", good...).Says("observed would_refuse").
				Has("RateLimit-Policy", `"enforced";q=5;w=60`, "RateLimit-Remaining", "1", "Retry-After", "")
			f.Expect("401", "/")
			f.Expect("429", "/", good...)
			equal(f, "would_refuse", f.Metric("decisions_total", "observed", "would_refuse"), 3)
			equal(f, "lines", f.Logged("key would be refused"), 1)
		},
		"a placeholder observes tenant by tenant": func(f *fixture, algorithm string) {
			f.Load(zoneOf("api", "1/1m", algorithm, "key {query.tenant}", "mode {query.mode}", "on_missing_key reject"))
			f.Expect("200*3", "/?tenant=a&mode=observe").Has("RateLimit", "")
			f.Expect("200", "/?mode=observe")
			f.Expect("200 429", "/?tenant=b&mode=Observe")
			f.Expect("429", "/?tenant=a")
		},
	}))
}
