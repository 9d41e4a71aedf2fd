package slidingratelimit

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/goleak"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestMain(m *testing.M) { testcaddy.Main(m) }

func TestLimiting(t *testing.T) {
	testcaddy.EveryStore(t, map[string]func(*testcaddy.Fixture){
		"the log slides": func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit 2/10s")
			f.Expect("200", "/")
			f.At(4 * time.Second)
			f.Expect("200", "/")
			f.At(5 * time.Second)
			f.OnAnotherNode("sliding_ratelimit 2/10s")
			f.Expect("429", "/").Has("Retry-After", "5")
			f.At(10*time.Second - time.Millisecond)
			f.Expect("429", "/").Has("Retry-After", "1")
			f.At(10 * time.Second)
			f.Expect("200 429", "/").Has("Retry-After", "4")
		},
		"the counter fades": func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit 10/1m {\nalgorithm counter\n}")
			f.At(30 * time.Second)
			f.Expect("200*10 429", "/").Has("Retry-After", "36")
			f.At(65 * time.Second)
			f.Expect("429", "/")
			f.At(66 * time.Second)
			f.Expect("200 429", "/")
		},
		"any bytes are a key": func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit 1/1m {\nkey {query.k}\n}")
			for _, k := range []string{"a%00b", "a%00c", "%ff%fe", "%7D", "%7Benv.HOME%7D", "%7Benv.PATH%7D", strings.Repeat("k", 100_000), strings.Repeat("k", 100_001)} {
				f.Expect("200 429", "/?k="+k)
			}
		},
		"exempt clients store nothing": func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit 1/1m {\nexempt 127.0.0.0/30 ::ffff:198.51.100.7\n}")
			f.Expect("200*20", "/", "from", "127.0.0.3").Has("RateLimit", "")
			f.Expect("200*2", "/", "from", "198.51.100.7")
			testcaddy.Equal(f, "the store", f.Dump(), "")
			testcaddy.Equal(f, "keys in memory", f.Metric("keys"), 0)
			f.Expect("200 429", "/", "from", "127.0.0.4")
		},
	})
}

func TestReloading(t *testing.T) {
	raise := func(block string) func(*testcaddy.Fixture) {
		return func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit /api/* 10/1h " + block)
			f.Expect("200*10 429*40", "/api/x")
			f.Load("sliding_ratelimit /api/* 20/1h " + block)
			f.Expect("200*10 429", "/api/x")
		}
	}
	testcaddy.EveryStore(t, map[string]func(*testcaddy.Fixture){
		"a raised limit applies at once":                raise("{\nzone api\n}"),
		"a raised limit applies to an unnamed zone too": raise(""),
		"counts and limits outlive edits and rejected configs": func(f *testcaddy.Fixture) {
			f.Load("sliding_ratelimit 3/1h")
			f.Expect("200*3", "/")
			for i := range 50 {
				f.Load(fmt.Sprintf("sliding_ratelimit /other%d 1/1h\nsliding_ratelimit 3/1h\nheader X-Edit %[1]d", i))
				if i == 25 {
					// It fails only after the limiter has been provisioned.
					rejected := f.Adapt(f.Site("", "sliding_ratelimit 1/1h\nreverse_proxy localhost:1 {\nlb_retry_match {\npath_regexp (\n}\n}"))
					if caddy.Load(rejected, true) == nil {
						f.Fatal("the bad config loaded")
					}
					f.Expect("200*3 429", "/", "from", "192.0.2.9")
				}
			}
			f.Expect("429", "/").Has("RateLimit-Limit", "3")
		},
		"a request outlives its config and its store's connections": func(f *testcaddy.Fixture) {
			arrived, proceed := make(chan struct{}), make(chan struct{})
			slow := f.Backend(func(http.ResponseWriter, *http.Request) { arrived <- struct{}{}; <-proceed })
			site := "route {\nforward_auth /slow " + strings.TrimPrefix(slow, "reverse_proxy ") + " {\nuri /\n}\n" +
				"sliding_ratelimit 5/1h {\nzone z\ncost_header X-Cost\n}\nheader X-Cost 3\nrespond 200\n}"
			f.Load(site)
			done := make(chan testcaddy.Answer)
			go func() { done <- f.Get("/slow") }()
			<-arrived
			f.Store = strings.Replace(f.Store, "20s", "21s", 1)
			f.Load(site)
			close(proceed)
			(<-done).Has("RateLimit-Remaining", "2")
			f.Expect("200 429", "/")
		},
	})
}

func TestReloadsLeakNothing(t *testing.T) {
	redis, postgres := testserver.StartRedis(t), testserver.StartPostgres(t)
	address := redis.KeepingKeys() // before the goroutines are counted
	f := testcaddy.New(t)
	config := func(timeout, name int) string {
		return fmt.Sprintf(`sliding_ratelimit 9999/1h {
			zone a%[4]d
			redis %[1]s {
				timeout %[3]ds
			}
		}
		sliding_ratelimit 9999/1h {
			zone b
			redis %[1]s {
				timeout %[3]ds
			}
		}
		sliding_ratelimit 9999/1h {
			postgres %[2]s {
				timeout %[3]ds
			}
		}`, address, postgres.URL, 20+timeout, name)
	}
	connections := func() (n int) {
		_, _ = fmt.Sscan(regexp.MustCompile(`total_connections_received:(\d+)`).FindStringSubmatch(redis.Do("info", "stats"))[1], &n)
		return n
	}
	before := connections()
	f.Load("respond 200")
	running := goleak.IgnoreCurrent()

	for i := range 100 {
		f.Load(config(0, i))
		f.Expect("200", "/")
	}
	if made := connections() - before; made > 2 { // the second asks the server for advice
		t.Errorf("two zones made %d connections over 100 reloads of one store config", made)
	}
	for i := range 100 {
		f.Load(config(i+1, i))
		f.Expect("200", "/")
	}
	testcaddy.Equal(t, "decisions without a store", f.Metric("fallback_decisions_total"), 0)

	f.Stop()
	redis.Await("connected_clients:1\r", "info", "clients")
	postgres.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")
	testserver.Eventually(t, "goroutines to end", func() error {
		// Caddy's log rotation never stops its goroutine.
		return goleak.Find(running, goleak.IgnoreAnyFunction("github.com/DeRuina/timberjack.(*Logger).millRun"))
	})
}

func TestZoneNames(t *testing.T) {
	twoSites := func(f *testcaddy.Fixture, block string) {
		f.LoadSites("(limit) {\nsliding_ratelimit 2/1m " + block + "\n}\n" + f.Site("a.example", "import limit") + f.Site("b.example", "import limit"))
	}
	t.Run("a snippet counts apart in each site", func(t *testing.T) {
		f := testcaddy.New(t)
		f.Load("respond 200") // sets up the log that the adapter warns in
		twoSites(f, "")
		f.Expect("200 200 429", "http://a.example/")
		f.Expect("200 200 429", "http://b.example/")
		testcaddy.Equal(t, "warnings", f.Logged("reordering them would swap"), 1)
	})
	t.Run("a name makes it one count", func(t *testing.T) {
		f := testcaddy.New(t)
		twoSites(f, "{\nzone both\n}")
		f.Expect("200", "http://a.example/")
		f.Expect("200 429", "http://b.example/")
	})
	t.Run("named routes count apart from sites and each other", func(t *testing.T) {
		f := testcaddy.New(t)
		f.LoadSites("&(x) {\nsliding_ratelimit 1/1m\n}\n&(y) {\nsliding_ratelimit 1/1m\n}\n" +
			f.Site("a.example", "invoke x") + f.Site("b.example", "invoke y") + f.Site("c.example", "sliding_ratelimit 1/1m"))
		for _, host := range []string{"a", "b", "c"} {
			f.Expect("200 429", "http://"+host+".example/")
		}
	})
	t.Run("a site on two listeners is one count", func(t *testing.T) {
		f := testcaddy.New(t)
		f.LoadSites(fmt.Sprintf("http://:%d, ", testserver.Port(t)) + f.Site("", "sliding_ratelimit 1/1m"))
		f.Expect("200", "/")
		httpApp, _ := caddy.ActiveContext().App("http")
		f.Server = httpApp.(*caddyhttp.App).Servers["srv1"]
		f.Expect("429", "/")
	})
	t.Run("in JSON a matcher tells unnamed zones apart, in any order", func(t *testing.T) {
		f := testcaddy.New(t)
		route := func(path string, limit int) string {
			return fmt.Sprintf(`{"match": [{"path": [%q], "method": ["GET"]}], "handle": [{"handler": "sliding_ratelimit", "limit": %d, "window": "1m", "key": "{client_ip}"}]}`, path, limit)
		}
		f.LoadJSON(f.WithRoutes("[" + route("/a", 1) + "," + route("/b", 2) + "]"))
		f.Expect("200 429", "/a")
		f.LoadJSON(f.WithRoutes(`[{"handle": [{"handler": "subroute", "routes": [` + route("/b", 2) + "," + route("/a", 2) + "]}]}]"))
		f.Expect("200 429", "/a")
		f.Expect("200 200 429", "/b")
	})
}

func TestKeys(t *testing.T) {
	const a, b = "192.0.2.1", "192.0.2.2"
	byHeader := func(onMissing string) string { return "key {header.X-Api-Key}\non_missing_key " + onMissing }
	type step struct {
		want, target string
		headers      []string
	}
	send := func(want, target string, headers ...string) step { return step{want, target, headers} }
	twice := func(second string) []string { return []string{"X-Api-Key", "k", "X-Api-Key", second} }

	for name, c := range map[string]struct {
		options string
		steps   []step
	}{
		"a missing key counts by address, apart from all values": {byHeader("ip"), []step{
			send("200 200 429", "/", "from", a), send("200 200 429", "/", "from", b), send("200", "/", "X-Api-Key", a),
		}},
		"or is skipped, unless it is ambiguous": {byHeader("skip"), []step{send("200*5", "/"), send("400", "/", twice("x")...)}},
		"or is rejected":                        {byHeader("reject"), []step{send("400", "/"), send("400", "/", twice("x")...), send("200", "/", twice("k")...)}},
		"or is shared":                          {byHeader("shared"), []step{send("200 200", "/", "from", a), send("429", "/", "from", b)}},
		"repeating a header mints no key": {byHeader("ip"), []step{
			send("400", "/", twice("1")...),
			send("200", "/", twice("k")...), send("200 429", "/", "X-Api-Key", "k"),
		}},
		"nor does a query parameter": {"key {query.user.id}\non_missing_key skip", []step{
			send("400", "/?user.id=k&user.id=1"), send("400", "/?user.id=2&x=1;user.id=k"), send("200 200 429", "/?user.id=k%"), send("200", "/?user.id=k"),
		}},
		"nor a cookie in another case": {"key {cookie.sid}", []step{
			send("200", "/", "Cookie", "SID=1; sid=k"), send("200", "/", "Cookie", "SID=2", "Cookie", "sid=k"), send("429", "/", "Cookie", "SID=3; sid=k"),
			send("200", "/", "Cookie", `sid="k"`), send("200 429", "/", "Cookie", "a=b; sid=k"),
		}},
		"only a trusted proxy is believed": {"", []step{
			send("200 200 429", "/", "from", "10.0.0.1", "X-Forwarded-For", "203.0.113.1"),
			send("429", "/", "from", "10.0.0.1", "X-Forwarded-For", "::ffff:203.0.113.1"),
			send("200", "/", "from", "10.0.0.1", "X-Forwarded-For", "::ffff:203.0.113.2"),
			send("200 200", "/", "from", a, "X-Forwarded-For", "203.0.113.3"), send("429", "/", "from", a, "X-Forwarded-For", "203.0.113.4"),
		}},
		"an IPv6 /64 is one client": {"", []step{
			send("200", "/", "from", "2001:db8::1"), send("200", "/", "from", "2001:db8::2"), send("429", "/", "from", "2001:db8::ffff:0:0:3"),
			send("200", "/", "from", "2001:db8:0:1::1"),
		}},
		"prefixes mask the peer too, and inside a template": {"key {remote_host}/{method}\nipv4_prefix 24", []step{
			send("200 200", "/", "from", a), send("429", "/", "from", b), send("200", "POST /", "from", b), send("200", "/", "from", "192.0.3.1"),
		}},
		"values stay distinct": {"key {query.a}{query.b}", []step{send("200 200 429", "/?a=ab&b=c"), send("200", "/?a=a&b=bc")}},
		"hosts and paths have one spelling": {"key {host}{path}", []step{
			send("200", "http://a.example/login"), send("200", "http://A.Example.:80//LOGIN"), send("429", "http://a.example/x/../%6cogin"), send("200", "http://a.example/other"),
		}},
		"global is everyone":                     {"key global", []step{send("200 200", "/", "from", a), send("429", "/", "from", b)}},
		"no client certificate is a missing key": {"key {tls_client_fingerprint}\non_missing_key reject", []step{send("400", "https://a.example/")}},
	} {
		t.Run(name, func(t *testing.T) {
			f := testcaddy.New(t)
			f.Load("sliding_ratelimit 2/1m {\n" + c.options + "\n}")
			for _, s := range c.steps {
				f.Expect(s.want, s.target, s.headers...)
			}
		})
	}
}

func TestWarnings(t *testing.T) {
	f := testcaddy.New(t)
	f.Load(`sliding_ratelimit /forged 9/1m {
		key {header.x-forwarded-for}
		cost {query.cost}
		mode {cookie.mode}
		plan {header.X-Plan} {
			default 99/1m
		}
	}
	sliding_ratelimit /user 9/1h {
		key {remote_ip}
		cost {http.response.header.X-Cost}
		plan {http.auth.user.plan} {
			pro 99/1m
		}
	}
	sliding_ratelimit /user 2/1m {
		key {http.auth.user.id}
	}
	sliding_ratelimit /socket 2/1m`)
	f.Expect("200 200 429", "/user")
	for _, want := range []int{200, 200, 429} {
		r := testcaddy.NewRequest("/socket")
		r.RemoteAddr = "@"
		testcaddy.Equal(t, "status with no address", f.Serve(r).Code, want)
	}
	for text, want := range map[string]int{
		"forge X-Forwarded-For": 1, "a client can forge unless": 3, "inside route { }": 3, "no client address": 1, "zone ready": 4,
		"matcher remote_ip": 1, "use cost_header": 1, "plan named default": 1,
	} {
		testcaddy.Equal(t, text, f.Logged(text), want)
	}
}

func TestEarlyDataIsNeverExempt(t *testing.T) {
	f := testcaddy.New(t)
	f.Load("sliding_ratelimit 0/1m {\nexempt 192.0.2.1\n}")
	r := testcaddy.NewRequest("https://a.example/")
	testcaddy.Equal(t, "after the handshake", f.Serve(r).Code, 200)
	r.TLS.HandshakeComplete = false
	testcaddy.Equal(t, "before it", f.Serve(r).Code, 429)
}

func TestEventsMarkChangesOfState(t *testing.T) {
	redis := testserver.StartRedis(t)
	f := testcaddy.New(t)
	f.LoadJSON(testcaddy.WithEventRecorder(f.Adapt(f.Site("", "sliding_ratelimit 1/1m {\nzone z\nban 1h\nredis "+redis.KeepingKeys()+" {\ntimeout 20s\n}\n}"))))

	f.Expect("200 429*100", "/")
	const data = " map[client_ip:192.0.2.1 key:192.0.2.1 wait:3600 window:1m zone:z]"
	testcaddy.Equal(t, "events", slices.Sorted(slices.Values([]string{testcaddy.NextEvent(), testcaddy.NextEvent()})), []string{"sliding_ratelimit_banned" + data, "sliding_ratelimit_refused" + data})
	for i, step := range []struct {
		change func()
		event  string
	}{{redis.Kill, "sliding_ratelimit_store_down"}, {redis.Start, "sliding_ratelimit_store_up"}} {
		step.change()
		f.Get("/", "from", fmt.Sprint("198.51.100.", i))
		name, _, _ := strings.Cut(testcaddy.NextEvent(), " ")
		testcaddy.Equal(t, "event", name, step.event)
	}
}

func TestZonesThatWouldShareTheirFilesAreRefused(t *testing.T) {
	defer func(was bool) { diskIgnoresCase = was }(diskIgnoresCase)
	f := testcaddy.New(t)
	config := f.Adapt(f.Site("", "sliding_ratelimit 1/1h {\nzone api\n}\nsliding_ratelimit 1/1h {\nzone API\n}"))
	for _, diskIgnoresCase = range []bool{true, false} {
		if err := testcaddy.Validate(t, config); (err != nil) != diskIgnoresCase {
			t.Errorf("where the disk ignores case (%t): %v", diskIgnoresCase, err)
		}
	}
}
