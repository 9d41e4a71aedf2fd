package integration

import (
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
)

// Stored keys carry these names, so they are a stored format. The golden configs
// pin those that are derived from a Caddyfile.
func TestNamesDerivedFromJSONNeverChange(t *testing.T) {
	const (
		limiter = `{"handler": "sliding_ratelimit", "limit": 5, "window": "1m"}`
		onLogin = `{"match": [{"path": ["/login"]}], "handle": [` + limiter + `]}`
	)
	routes := func(list string) string { return `"routes": [` + list + `]` }
	handler := func(options string) string {
		return routes(`{"handle": [{"handler": "sliding_ratelimit", ` + options + `}]}`)
	}
	matching := func(sets string) string { return routes(`{"match": [` + sets + `], "handle": [` + limiter + `]}`) }
	inProxy := func(list string) string {
		return routes(`{"match": [{"host": ["a.example"]}], "handle": [{"handler": "reverse_proxy", "upstreams": [{"dial": "localhost:1"}],
			"handle_response": [{` + routes(list) + `}]}]}`)
	}

	for name, c := range map[string]struct{ server, want string }{
		"no matcher":           {routes(`{"handle": [` + limiter + `]}`), "auto_b455c82d"},
		"another limit":        {handler(`"limit": 9, "window": "60s", "ban": "1h"`), "auto_b455c82d"},
		"several windows":      {handler(`"limit": 5, "window": "1h", "rates": [{"limit": 1, "window": "1s"}]`), "auto_79cd488c"},
		"the counter":          {handler(`"limit": 5, "window": "1m", "algorithm": "counter"`), "auto_92baeb6b"},
		"a key in shorthand":   {handler(`"limit": 5, "window": "1m", "key": "{header.X-Api-Key}:{path}"`), "auto_a8a42730"},
		"a global key":         {handler(`"limit": 5, "window": "1m", "key": "global"`), "auto_410f77da"},
		"a path":               {routes(onLogin), "auto_e6191c5f"},
		"several matchers":     {matching(`{"path": ["/B", "/a*"], "method": ["POST"], "host": ["A.example"]}`), "auto_b65b2c5f"},
		"several sets":         {matching(`{"header": {"X-A": ["1"]}}, {"query": {"a": ["<b>"]}}`), "auto_b873b4fe"},
		"an expression":        {matching(`{"expression": "{http.request.method} == 'GET'"}`), "auto_5b7e086c"},
		"addresses":            {matching(`{"client_ip": {"ranges": ["10.0.0.0/8"]}}`), "auto_4ce7fa37"},
		"a regular expression": {matching(`{"path_regexp": {"pattern": "^/a+$"}}`), "auto_89e18d07"},
		"a negation":           {matching(`{"not": [{"path": ["/health"]}]}`), "auto_9a984095"},
		"after other routes":   {routes(`{"match": [{"path": ["/x"]}], "handle": [{"handler": "vars"}]}, {"match": [{"path": ["/y"]}]}, ` + onLogin), "auto_e6191c5f"},
		"in a subroute":        {routes(`{"match": [{"host": ["a.example"]}], "handle": [{"handler": "subroute", ` + routes(onLogin) + `}]}`), "auto_e6191c5f"},
		"in its error routes":  {routes(`{"handle": [{"handler": "subroute", "routes": [{}], "errors": {` + routes(onLogin) + `}}]}`), "auto_e6191c5f"},
		"in the server's":      {routes(`{"handle": [{"handler": "vars"}]}`) + `, "errors": {` + routes(onLogin) + `}`, "auto_e6191c5f"},
		"in a named route":     {routes(`{"handle": [{"handler": "invoke", "name": "x"}]}`) + `, "named_routes": {"x": ` + onLogin + `}`, "auto_e6191c5f"},
		"in handle_response":   {inProxy(onLogin), "auto_b455c82d"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.LoadJSON([]byte(strings.Replace(string(f.WithRoutes("[]")), `"routes":[]`, c.server, 1)))
			equal(t, "the names", strings.Join(f.zoneNames(), " "), c.want)
		})
	}
}

func (f *fixture) zoneNames() (names []string) {
	ctx := caddy.ActiveContext()
	families, _ := ctx.GetMetricsRegistry().Gather()
	for _, family := range families {
		if family.GetName() == "caddy_sliding_ratelimit_keys" {
			for _, m := range family.GetMetric() {
				names = append(names, m.GetLabel()[0].GetValue())
			}
		}
	}
	return slices.Sorted(slices.Values(names))
}

func TestJSONHandlersMayDifferOnlyInsideNot(t *testing.T) {
	except := func(path string) string {
		return `{"match": [{"not": [{"path": ["` + path + `"]}]}], "handle": [{"handler": "sliding_ratelimit", "limit": 5, "window": "1m"}]}`
	}
	f := newFixture(t)
	f.LoadJSON(f.WithRoutes("[" + except("/a") + "," + except("/b") + "]"))
	equal(t, "the names", f.zoneNames(), []string{"auto_9a984095", "auto_9a984095_2"})
	f.Expect("200*5 429", "/a")
	f.Expect("200*5 429", "/b")

	err := caddy.Load(f.WithRoutes("["+except("/a")+","+except("/a")+"]"), true)
	equal(t, "whether equal ones are refused", err != nil && strings.Contains(err.Error(), "give each a zone"), true)
}

func TestDerivedNamesThatAreWrittenOutDrawNoWarning(t *testing.T) {
	f := newFixture(t)
	first, second := zoneOf("auto_e5b5a7b7", "1/30d"), zoneOf("auto_e5b5a7b7_2", "1/30d")
	f.LoadSites(f.Site("a.example", first) + f.Site("b.example", second))
	f.Expect("200 429", "http://b.example/")
	f.LoadSites(f.Site("renamed.example", second))
	f.Expect("429", "http://renamed.example/")
	equal(t, "warnings", f.Logged("give each a zone"), 0)
}
