package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

// deploy writes empty files, and returns the directive that makes them the site's.
func (f *fixture) deploy(files ...string) string {
	root := f.TempDir()
	for _, name := range files {
		path := filepath.Join(root, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			f.Fatal(err)
		}
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			f.Fatal(err)
		}
	}
	return "root * " + root + "\n"
}

// Each case also sends a request, to show that the warning or its absence is right.
func TestALimiterThatNeverRunsIsWarnedOf(t *testing.T) {
	const (
		frontController = "try_files {path} /index.php\n"
		rewritten       = "is rewritten to"
		answered        = "answers"
		taken           = "an earlier handle block takes"
	)
	on := func(matcher string) string { return zoneOf("z", matcher+" 0/1m") }
	for name, c := range map[string]struct {
		directives, target string
		warning            []string
	}{
		"an expression for a path": {"@l path_regexp ^/api/v\\d\n" + on("@l") + "uri strip_prefix /api", "/api/v1", []string{rewritten}},
		"a choice of paths":        {"@l path_regexp ^/(login|join)$\n" + on("@l") + frontController, "/join", []string{rewritten}},
		"a route's matcher":        {blockOf("route /login", on("")) + frontController, "/login", []string{"/login " + rewritten + " /index.php", "route { }"}},
		"a handle that answers":    {blockOf("handle", "respond ok") + blockOf("route", on("")), "/", []string{answered + " every request"}},
		"a handle for its path":    {blockOf("handle /api/*", "PROXY") + blockOf("route", on("/api/*")), "/api/x", []string{"an earlier reverse_proxy", "/api/*"}},
		"a proxy written first":    {blockOf("route", "PROXY", on("")), "/", []string{"an earlier reverse_proxy"}},
		"a file server":            {blockOf("route", "file_server", on("")), "/index.php", []string{"an earlier file_server " + answered}},
		"redir":                    {on("/go") + "redir /go /there", "/go", []string{"redir"}},
		"an earlier handle":        {"@a path /api/*\n@b path /api/login /api/join\n" + blockOf("handle @a", "header A b") + blockOf("handle @b", on("")), "/api/login", []string{taken}},

		"try_files":                   {on("/login") + frontController, "/login", nil},
		"another spelling":            {on("/Login") + frontController, "/a/..//LOGIN", nil},
		"strip_prefix":                {on("/api/*") + "uri strip_prefix /api", "/api/x", nil},
		"rewrite":                     {on("/old") + "rewrite /old /new", "/old", nil},
		"a named matcher":             {"@l {\nmethod POST\npath /login\n}\n" + on("@l") + frontController, "POST /login", nil},
		"handle_path":                 {blockOf("handle_path /api/*", on("/api/*")), "/api/x", nil},
		"php_fastcgi in a route":      {blockOf("route", frontController, on("/login")), "/login", nil},
		"a named route":               {blockOf("route", "uri strip_prefix /api", "invoke limited"), "/api/x", nil},
		"the order in a route":        {blockOf("route", on("/login"), frontController), "/login", nil},
		"the rewritten path":          {on("/index.php") + frontController, "/login", nil},
		"a file that exists":          {on("/wp-login.php") + frontController, "/wp-login.php", nil},
		"a directory that exists":     {on("/wp-admin/*") + frontController, "/wp-admin/edit.php", nil},
		"any path":                    {on("") + frontController, "/login", nil},
		"a matcher of something else": {"@p method POST\n" + on("@p") + frontController, "POST /login", nil},
		"inside handle_path":          {blockOf("handle_path /api/*", on("/login")), "/api/login", nil},
		"a prefix that is added":      {on("/v2/login") + "rewrite * /v2{uri}", "/login", nil},
		"one prefix for another":      {blockOf("handle_path /api/*", "rewrite * /api/v2{uri}", on("/api/v2/login")), "/api/login", nil},
		"files in any directory":      {"@l path *.zip\n" + on("@l") + frontController, "/files/1/a.zip", nil},
		"a choice that is optional":   {"@l path_regexp ^/(old/)?index\n" + on("@l") + frontController, "/login", nil},
		"an extension that is added":  {on("/about.html") + "try_files {path}.html {path}", "/about", nil},
		"a rewrite of other paths":    {on("/login") + "rewrite /old /new", "/login", nil},
		"a rewrite for some clients":  {"@m header X-Mobile *\nrewrite @m /mobile\n" + on("/login"), "/login", nil},
		"a rewrite of the query":      {on("/login") + "rewrite * ?a=b", "/login", nil},
		"a negation":                  {"@d not path /static/*\n" + on("@d") + frontController, "/login", nil},
		"before a handle":             {on("") + blockOf("handle", "respond ok"), "/", nil},
		"a handle for other paths":    {blockOf("handle /static/*", "respond ok") + blockOf("handle", on("")), "/", nil},
		"a handle for some methods":   {"@o method OPTIONS\n" + blockOf("handle @o", "respond 204") + blockOf("route", on("")), "/", nil},
		"a file server that passes":   {blockOf("route", "file_server {\npass_thru\n}", on("")), "/missing", nil},
		"a switch for maintenance":    {"@down file maintenance.on\n" + blockOf("handle @down", "respond 503") + blockOf("handle", on("")), "/", nil},
		"forward_auth":                {blockOf("route", "AUTH", on("")), "/", nil},
		"the routes of a response":    {blockOf("PROXY", blockOf("handle_response", on(""))), "/", nil},
		"the routes of an error":      {"error 404\n" + blockOf("handle_errors 404", on("")), "/", nil},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			proxy := f.Backend(obedient)
			directives := f.deploy("index.php", "wp-login.php", "wp-admin/edit.php", "about.html", "files/1/a.zip") +
				strings.NewReplacer("PROXY", proxy, "AUTH", slowAuth(proxy)).Replace(c.directives)
			sites := f.Site("", directives)
			if strings.Contains(directives, "invoke") {
				sites += blockOf("&(limited)", on("/api/*"))
			}
			f.LoadSites(sites)
			f.warns(c.warning...)
			equal(t, "whether the limiter ran", f.Get(c.target).Code == http.StatusTooManyRequests, c.warning == nil)
		})
	}
}

func TestEachSiteIsJudgedByItsOwnRoutes(t *testing.T) {
	f := newFixture(t)
	snippet := blockOf("(limit)", blockOf("route /login", zoneOf("z", "0/1m")))
	f.LoadSites(snippet + f.Site("a.example", "import limit") + f.Site("b.example", "rewrite * /index.php") +
		f.Site("www.a.example", "import limit\nredir http://a.example{uri}"))
	f.warns()
	f.LoadSites(snippet + f.Site("a.example", "import limit") + f.Site("b.example", "import limit\nrewrite * /index.php"))
	f.warns("is rewritten to /index.php")
	equal(t, "lines that name the site", strings.Count(f.LogText(), `"hosts":["b.example"]`), 1)
}

func TestASiteThatIsNotOnThisDiskIsJudgedByThePathsLooks(t *testing.T) {
	f := newFixture(t)
	site := f.deploy() + "try_files {path} {path}/ /index.php?{query}\n"
	f.Load(site + blockOf("route /wp-login.php", zoneOf("z", "1/1m")) + blockOf("route /wp-admin/*", zoneOf("admin", "1/1m")))
	f.warns()
	f.Load(site + blockOf("route /login", zoneOf("z", "1/1m")))
	f.warns("/login is rewritten to /index.php")
}

func TestAHugeSiteIsStillCheckedForWhatStopsEveryRequest(t *testing.T) {
	f := newFixture(t)
	var rewrites strings.Builder
	for i := range 400 {
		fmt.Fprintf(&rewrites, "rewrite /old-%d /new\n", i)
	}
	f.Load(rewrites.String() + zoneOf("z", "/new 1/1m"))
	f.warns()
	f.Load(rewrites.String() + blockOf("route", "respond ok", zoneOf("z", "1/1m")))
	f.warns("answers every request")
}

func TestValidateWarnsToo(t *testing.T) {
	f := newFixture(t)
	var config caddy.Config
	if err := json.Unmarshal(f.Adapt(f.Site("", blockOf("route /api/*", zoneOf("z", "1/1m"))+"uri strip_prefix /api")), &config); err != nil {
		t.Fatal(err)
	}
	if err := caddy.Validate(&config); err != nil {
		t.Fatal(err)
	}
	f.warns("the limiter never runs")
}

func TestAValueThatIsSetTooLateIsWarnedOf(t *testing.T) {
	const auth = "forward_auth localhost:1 {\nuri /\ncopy_headers X-Org Remote-User>X-User\n}\n"
	options := map[string]string{
		"key": "key {header.x-org}", "cost": "cost {header.X-Org}", "mode": "mode {header.X-User}",
		"rate_from": "rate_from {header.X-Org}", "plan": "plan {header.X-Org} {\npro 9/1m\n}",
	}
	for option, line := range options {
		t.Run(option, func(t *testing.T) {
			f := newFixture(t)
			f.Load(blockOf("route", auth, zoneOf("z", "1/1m", line)))
			f.warns()
			if option == "cost" || option == "mode" {
				f.Load(auth + zoneOf("z", "1/1m", line))
				f.warns(option+" reads", "the client picks its own", "route { }")
				return
			}
			for _, site := range []string{auth + zoneOf("z", "1/1m", line), zoneOf("z", "/api/* 1/1m", line) + blockOf("handle /api/*", auth)} {
				config := f.Adapt(f.Site("", site))
				for _, err := range []error{caddy.Load(config, true), testcaddy.Validate(t, config)} {
					if want := "zone z: " + option + " reads"; err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "route { }") {
						t.Errorf("got %v; want %q", err, want)
					}
				}
			}
		})
	}

	byOrg := zoneOf("z", "1/1m", "key {header.X-Org}")
	byPlan := zoneOf("z", "1/1m", options["plan"])
	for name, c := range map[string]struct {
		directives string
		warning    []string
	}{
		"from basic_auth":            {byOrg + basicAuth + "request_header X-Org {http.auth.user.id}", []string{"set only after"}},
		"a variable":                 {blockOf("route", zoneOf("z", "1/1m", "key {vars.org}"), "vars org acme"), []string{"always empty"}},
		"set for some paths only":    {blockOf("route", strings.Replace(auth, "localhost", "/admin/* localhost", 1), byPlan), []string{"a client can forge"}},
		"set for some clients only":  {"@vip remote_ip 10.0.0.0/8\n" + blockOf("route", "request_header @vip X-Org pro", byPlan), []string{"a client can forge"}},
		"from the host":              {byOrg + "request_header X-Org {labels.1}", []string{"set only after"}},
		"a key that is swapped":      {byOrg + "request_header X-Org {env.HOME}", nil},
		"a variable that may be set": {"@p method POST\n" + blockOf("route", "vars @p org a", zoneOf("z", "1/1m", "key {vars.org}"), "vars org b"), nil},
		"another header":             {auth + zoneOf("z", "1/1m", "key {header.X-Api-Key}"), nil},
		"authentication elsewhere":   {blockOf("handle /a", byOrg, "respond ok") + blockOf("handle /b", auth), nil},
		"credentials are swapped":    {zoneOf("z", "1/1m", "key {header.Authorization}") + `request_header Authorization "Bearer upstream"`, nil},
		"removed beforehand":         {blockOf("route", "request_header -X-*", byPlan), nil},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Load(c.directives)
			f.warns(c.warning...)
		})
	}
}

func TestAGuardThatRunsAfterTheLoginIsWarnedOf(t *testing.T) {
	guard := zoneOf("z", "2/1m")
	onResponse := func(status string) string {
		return blockOf("reverse_proxy localhost:1", "@s status "+status, blockOf("handle_response @s", guard, "copy_response"))
	}
	for name, c := range map[string]struct {
		directives string
		isTrap     bool
	}{
		"handle_errors 401":                 {basicAuth + blockOf("handle_errors 401", guard), true},
		"handle_errors 401 403":             {blockOf("handle_errors 401 403", guard), true},
		"any error, beside basic_auth":      {basicAuth + blockOf("handle_errors", guard), true},
		"a backend's 401":                   {onResponse("401"), true},
		"handle_errors 404":                 {basicAuth + blockOf("handle_errors 404", guard), false},
		"any error, with no login":          {blockOf("handle_errors", guard), false},
		"any error, with a login in a part": {strings.Replace(basicAuth, "basic_auth", "basic_auth /admin/*", 1) + blockOf("handle_errors", guard), false},
		"another status, by vars":           {basicAuth + blockOf("handle_errors", "@s vars {err.status_code} 502", zoneOf("z", "@s 2/1m")), false},
		"401, by vars":                      {blockOf("handle_errors", "@s vars {err.status_code} 401", zoneOf("z", "@s 2/1m")), true},
		"a backend's 404":                   {onResponse("404"), false},
		"count status, before the auth":     {zoneOf("z", "2/1m", "count status 401") + basicAuth + blockOf("handle_errors 401", "respond 401"), false},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Load(c.directives)
			if c.isTrap {
				f.warns("the right password still passes", "count status 401")
			} else {
				f.warns()
			}
		})
	}
}

func TestAMisspeltPlaceholderIsWarnedOf(t *testing.T) {
	for option, likely := range map[string]string{
		"key {headers.X-Api-Key}":    "{header.X-Api-Key}",
		"key {Header.X-Api-Key}":     "{header.X-Api-Key}",
		"key {haeder.X-Api-Key}":     "{header.X-Api-Key}",
		"key {host}:{form.user}":     "{body.user}",
		"key {remote_addr}":          "{client_ip}",
		"cost {params.n}":            "{query.n}",
		"mode {var.rollout}":         "{vars.rollout}",
		"key {header.X-Api-Key}":     "",
		"key {body.user}:{cookie.a}": "",
		"key {customer}":             "",
		"key {env.TENANT}{labels.2}": "",
	} {
		t.Run(option, func(t *testing.T) {
			f := newFixture(t)
			f.Load(zoneOf("z", "1/1m", option))
			if likely == "" {
				f.warns()
			} else {
				f.warns("you may mean " + likely)
			}
		})
	}
}

func TestAReloadThatHandsOnAnUnnamedZoneWarns(t *testing.T) {
	const inherits = "takes over the counts"
	f := newFixture(t)
	sites := func(hosts ...string) (text string) {
		for _, host := range hosts {
			text += f.Site(host+".example", "sliding_ratelimit 1/1m")
		}
		return text
	}
	f.LoadSites(sites("a", "b"))
	f.Expect("200 429", "http://a.example/")
	for _, harmless := range [][]string{{"a", "b"}, {"a", "b", "c"}, {"a", "b"}} {
		f.LoadSites(sites(harmless...))
		equal(t, fmt.Sprint("warnings for ", harmless), f.Logged(inherits), 0)
	}
	f.LoadSites(sites("b"))
	f.Expect("429", "http://b.example/")
	equal(t, "warnings", f.Logged(inherits), 1)

	f.LoadSites(sites("renamed"))
	equal(t, "warnings once the only site is renamed", f.Logged(inherits), 1)
}

func TestOptionsThatCannotTakeEffectAreWarnedOf(t *testing.T) {
	for directive, want := range map[string]string{
		zoneOf("z", "2/concurrent", "ban 1h"):                            "1 0",
		zoneOf("z", "2/concurrent", "cost 2"):                            "1 0",
		zoneOf("z", "2/concurrent 5/1m", "ban 1h", "max_wait 5s"):        "0 0",
		zoneOf("z", "2/1s", "ban 1h", "max_wait 5s"):                     "0 1",
		zoneOf("z", "2/1s", "ban 1h", "max_wait 5s", "count status 401"): "0 0",
	} {
		t.Run("", func(t *testing.T) {
			f := newFixture(t)
			f.Load(directive)
			equal(t, directive, fmt.Sprint(f.Logged("only concurrent rates"), f.Logged("as long as every window")), want)
		})
	}
}

func TestOptionsThatWouldGuardNothingAreWarnedOf(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "9000/1h", "cost_body usage.totl_tokens") + f.Backend(model))
	f.Expect("200*2", "/?usage=7")
	equal(t, "warnings of a field that no reply has", f.Logged("none of cost_body's fields"), 1)
}

func TestAProxyThatIsNotTrustedIsWarnedOf(t *testing.T) {
	forwarded := func(peer string) []string { return []string{"from", peer, "X-Forwarded-For", "203.0.113.9"} }
	for _, options := range [][]string{nil, {"exempt private_ranges", "key {host}"}} {
		t.Run(fmt.Sprint(options), func(t *testing.T) {
			f := newFixture(t)
			f.Proxies = "trusted_proxies static 10.0.0.1\ntrusted_proxies_strict"
			f.Load(zoneOf("z", "99/1m", options...) + zoneOf("by_host", "99/1m", "key {host}"))
			f.Expect("200*9", "/", forwarded("10.0.0.1")...)
			f.Expect("200*9", "/", forwarded("192.0.2.1")...)
			f.Expect("200*9", "/", "from", "10.0.0.2")
			f.Expect("200*4", "/", forwarded("10.0.0.2")...)
			f.warns()
			f.Expect("200*9", "/", forwarded("10.0.0.2")...)
			f.warns("`trusted_proxies static 10.0.0.2` and `trusted_proxies_strict`")
		})
	}
}

func TestTrustThatIsNotStrictIsWarnedOf(t *testing.T) {
	f := newFixture(t)
	f.Proxies = "trusted_proxies static private_ranges\nclient_ip_headers CF-Connecting-IP"
	f.Load(zoneOf("z", "1/1m"))
	f.Proxies = "trusted_proxies static private_ranges"
	f.Load(zoneOf("z", "1/1m", "key {header.X-Key}"))
	f.warns()
	f.Load(zoneOf("z", "1/1m"))
	f.warns("`trusted_proxies_strict`")
}

func TestAKeyThatNearlyAllRequestsLackIsWarnedOf(t *testing.T) {
	for _, onMissing := range []string{"ip", "skip", "shared"} {
		t.Run(onMissing, func(t *testing.T) {
			f := newFixture(t)
			f.Load(zoneOf("z", "999/1m", "key {body.username}", "on_missing_key "+onMissing))
			f.posts("200*2", "/", "username=ada")
			f.posts("200*39", "/", "email=ada")
			f.warns()
			f.posts("200*41", "/", "email=ada")
			f.warns("the key {body.username} has been missing")
			equal(t, "the metric", f.Metric("missing_keys_total"), 80)
		})
	}
}

func TestUsageThatAForgedHeaderCouldReadStopsTheLoad(t *testing.T) {
	const usage = "sliding_ratelimit_usage /usage z"
	auth := func(matcher string) string {
		return "forward_auth " + matcher + " localhost:1 {\nuri /\ncopy_headers X-Org\n}"
	}
	byOrg := zoneOf("z", "/v1/* 1/1m", "key {header.X-Org}")
	f := newFixture(t)
	for _, site := range []string{blockOf("route", usage, auth(""), byOrg), blockOf("route", auth("/v1/*"), usage, byOrg)} {
		config := f.Adapt(f.Site("", site))
		for _, err := range []error{caddy.Load(config, true), testcaddy.Validate(t, config)} {
			if err == nil || !strings.Contains(err.Error(), "anyone could read") {
				t.Errorf("got %v of\n%s", err, site)
			}
		}
	}
	f.Load(blockOf("route", auth(""), usage, byOrg))
	f.Load(blockOf("route", "sliding_ratelimit_usage /usage address", zoneOf("address", "9/1m"), auth(""), byOrg))
	f.LoadSites(f.Site("api.example.com", blockOf("route", auth(""), byOrg)) + f.Site("billing.internal", blockOf("route", usage)))
}
