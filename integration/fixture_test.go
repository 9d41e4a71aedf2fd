// Package integration tests each feature through Caddy's real handler chain, in
// this process and on a clock that the tests set.
package integration

import (
	"cmp"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	_ "github.com/caddyslidingratelimit/caddy-sliding-ratelimit"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestMain(m *testing.M) { testcaddy.Main(m) }

// fixture adds the helpers that only this package needs.
type fixture struct {
	*testcaddy.Fixture
	app *slowBackend // the backend of a recipe
}

func newFixture(t *testing.T) *fixture { return &fixture{Fixture: testcaddy.New(t)} }

// everyStore runs the cases against each store.
func everyStore(t *testing.T, cases map[string]func(*fixture)) {
	wrapped := map[string]func(*testcaddy.Fixture){}
	for name, test := range cases {
		wrapped[name] = func(f *testcaddy.Fixture) { test(&fixture{Fixture: f}) }
	}
	testcaddy.EveryStore(t, wrapped)
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	testcaddy.Equal(t, what, got, want)
}

// bothAlgorithms doubles the cases, which get the option that picks one.
func bothAlgorithms(cases map[string]func(f *fixture, algorithm string)) map[string]func(*fixture) {
	doubled := map[string]func(*fixture){}
	for name, test := range cases {
		for _, algorithm := range []string{"log", "counter"} {
			doubled[name+"/"+algorithm] = func(f *fixture) { test(f, "algorithm "+algorithm) }
		}
	}
	return doubled
}

// zoneOf writes a named zone's directive.
func zoneOf(name, rates string, options ...string) string {
	return "sliding_ratelimit " + rates + " {\nzone " + name + "\n" + strings.Join(options, "\n") + "\n}\n"
}

func blockOf(directive string, lines ...string) string {
	return directive + " {\n" + strings.Join(lines, "\n") + "\n}\n"
}

const fromHeader = "rate_from {header.X-Rates}"

func rated(value string) []string { return []string{"X-Rates", value} }

// basicAuth admits ada and bob, both with the password "right".
const basicAuth = `basic_auth {
	ada $2a$04$GljasfuLrj1ExMG3/dzfaemvKr5W31.lAWILMBJFCyamE3LjHt4Bm
	bob $2a$04$GljasfuLrj1ExMG3/dzfaemvKr5W31.lAWILMBJFCyamE3LjHt4Bm
}
`

func login(user, password string) []string {
	r := http.Request{Header: http.Header{}}
	r.SetBasicAuth(user, password)
	return []string{"Authorization", r.Header.Get("Authorization")}
}

// parallel sends n requests at once. The function that it returns waits for
// them and counts their statuses.
func (f *fixture) parallel(n int, target string) (wait func() map[int]int) {
	statuses := map[int]int{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			status := f.Get(target).Code
			mu.Lock()
			defer mu.Unlock()
			statuses[status]++
		})
	}
	return func() map[int]int { wg.Wait(); return statuses }
}

// newPost gives a body the type that it looks like.
func newPost(target, body string, headers ...string) *http.Request {
	contentType := map[string]string{"{": "application/json", "-": "multipart/form-data; boundary=B"}[body[:min(1, len(body))]]
	r := testcaddy.NewRequest("POST "+target, append(headers, "Content-Type", cmp.Or(contentType, "application/x-www-form-urlencoded"))...)
	r.Body, r.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
	return r
}

// posts is Expect with a body.
func (f *fixture) posts(want, target, body string, headers ...string) testcaddy.Answer {
	f.Helper()
	return f.ExpectOf(want, func() *http.Request { return newPost(target, body, headers...) })
}

func readFile(t *testing.T, name string) string {
	content, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

func TestTheFixtureReadsNothingMissingAsZero(t *testing.T) {
	for want, read := range map[string]func(f *testcaddy.Fixture){
		"no series of bans_totl":        func(f *testcaddy.Fixture) { f.Metric("bans_totl") },
		"no series of bans_total":       func(f *testcaddy.Fixture) { f.Metric("bans_total", "another zone") },
		"neither a counter nor a gauge": func(f *testcaddy.Fixture) { f.Metric("wait_duration_seconds") },
		"no such file":                  func(f *testcaddy.Fixture) { f.Dir += "/elsewhere"; f.Logged("key banned") },
	} {
		got := testserver.Failures(t, func(t testing.TB) {
			f := testcaddy.New(t)
			f.Load(zoneOf("z", "1/1m", "max_wait 1s"))
			read(f)
		})
		if !strings.Contains(got, want) {
			t.Errorf("it failed with %q; want %q", got, want)
		}
	}
}
