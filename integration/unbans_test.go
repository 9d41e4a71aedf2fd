package integration

import (
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func (f *fixture) await(what string, done func() bool) {
	f.Helper()
	testserver.Eventually(f, what, func() error { return map[bool]error{false: os.ErrDeadlineExceeded}[done()] })
}

func (f *fixture) says(reply string, wanted ...string) {
	f.Helper()
	for _, want := range wanted {
		if !strings.Contains(reply, want) {
			f.Errorf("%s is not in %s", want, reply)
		}
	}
}

func TestBannedRanges(t *testing.T) {
	const network, inside, outside = `{"ranges": ["198.51.100.0/24"]`, "198.51.100.7", "198.51.101.7"
	everyStore(t, map[string]func(*fixture){
		"S3: a range is refused whatever the key, and the key is not": func(f *fixture) {
			site := zoneOf("api", "9/1h", "key {header.X-Key}")
			f.Load(site)
			f.admin("api/ban-ranges", network+`, "for": "1h", "reason": "swarm"}`)
			for range 2 {
				f.Expect("429", "/", "from", inside, "X-Key", "k").Has("Retry-After", "3600")
				f.Expect("429", "/", "from", "::ffff:"+inside)
				f.Expect("429", "/", "from", "64:ff9b::c633:6407")
				f.Expect("200", "/", "from", outside, "X-Key", "k")
				f.OnAnotherNode(site)
			}
			f.says(f.admin("api/bans", ""), `"key":"198.51.100.0/24"`, `"reason":"swarm"`)
			f.says(f.admin("api/inspect", `{"ip": "`+inside+`"}`), `"banned":true`, `"banned_range":"198.51.100.0/24"`)
			f.says(f.admin("api/unban", `{"ip": "`+inside+`"}`), `"lifted":false`, `"banned_range":"198.51.100.0/24"`)
			f.says(f.admin("api/unban-ranges", network+"}"), `"lifted":true`)
			f.Expect("200", "/", "from", inside, "X-Key", "k").Has("RateLimit-Remaining", "6")
		},
		"it reaches every request but an exempt one, and ends": func(f *fixture) {
			for name, options := range map[string]string{
				"plain": "", "global": "key global", "skipping": "key {header.X-Key}\non_missing_key skip",
				"unlimited": "plan {query.plan} {\nstaff unlimited\n}", "waiting": "max_wait 1m", "fair": "key global\nmax_wait 1m\nfair visitors",
				"leased": "algorithm counter\nlease", "counting": "count status 401",
			} {
				f.At(0)
				f.Load(zoneOf(name, "900/1h", options, map[bool]string{true: "exempt 198.51.100.9"}[name != "plain"]))
				f.admin(name+"/ban-ranges", network+`, "for": "1m"}`)
				f.Expect("429", "/?plan=staff", "from", inside).Has("Retry-After", "60")
				f.Expect(map[bool]string{true: "429", false: "200"}[name == "plain"], "/", "from", "198.51.100.9")
				f.At(time.Minute)
				f.Expect("200", "/?plan=staff", "from", inside)
			}
		},
		"it beats a grant, and observe only reports it": func(f *fixture) {
			f.Load(zoneOf("api", "/api 9/1h") + zoneOf("trial", "/trial 9/1h", "mode observe"))
			f.admin("api/grant", `{"ip": "`+inside+`", "unlimited": true, "for": "1h"}`)
			f.admin("api/ban-ranges", network+`, "for": "1m"}`)
			f.admin("trial/ban-ranges", network+`, "for": "1m"}`)
			f.Expect("429", "/api", "from", inside)
			f.Expect("200", "/trial", "from", inside)
			f.says(f.admin("trial/top", ""), `"key":"198.51.100.0/24"`)
		},
		"the longest of nested ranges holds, and lifting one names the other": func(f *fixture) {
			f.Load(zoneOf("api", "9/1h"))
			f.admin("api/ban-ranges", `{"ranges": ["2001:db8::/32"], "for": "2h"}`)
			f.admin("api/ban-ranges", `{"ranges": ["2001:db8:1::/48", "2001:db9::7"], "for": "1h"}`)
			f.Expect("429", "/", "from", "2001:db8:1::1").Has("Retry-After", "7200")
			f.Expect("429", "/", "from", "2001:db9::8").Has("Retry-After", "3600")
			f.says(f.admin("api/unban-ranges", `{"ranges": ["2001:db8:1::/48"]}`), `"lifted":true`, `"banned_range":"2001:db8::/32"`)
			f.says(f.admin("api/unban", `{"ip": "2001:db9::9"}`), `"lifted":true`)
			f.Expect("200", "/", "from", "2001:db9::8")
		},
		"an address has one ban, however it was named": func(f *fixture) {
			for name, options := range map[string]string{"plain": "", "wide": "ipv4_prefix 24\nipv6_prefix 48", "header": "key {header.X-Real-IP}", "wide_header": "key {header.X-Real-IP}\nipv6_prefix 48"} {
				for address, neighbour := range map[string]string{inside: inside, "2001:db8:1:2::1": "2001:db8:1:2::2"} {
					f.Load(zoneOf(name, "9/1h", options))
					f.admin(name+"/ban-ranges", `{"ranges": ["`+address+`"], "for": "2h"}`)
					f.admin(name+"/ban-ranges", `{"ranges": ["`+address+`"], "for": "1h"}`)
					f.Expect("429", "/", "from", neighbour, "X-Real-IP", "other").Has("Retry-After", "3600")
					f.Expect(map[bool]string{true: "429", false: "200"}[strings.Contains(name, "header")], "/", "X-Real-IP", address)
					equal(f, "bans in "+name, strings.Count(f.admin(name+"/bans", ""), "ends_in"), 1)
					f.admin(name+"/unban-ranges", `{"ranges": ["`+address+`"]}`)
					equal(f, "bans in "+name, f.admin(name+"/bans", ""), "[]")
				}
			}
		},
		"a list shortens no ban, and lifts automatic ones too": func(f *fixture) {
			const list = `{"ranges": ["198.51.100.0/24", "192.0.2.1", "192.0.2.2"]`
			f.Load(zoneOf("api", "1/1m", "ban 1h"))
			f.Expect("200 429", "/")
			f.admin("api/ban-ranges", network+`, "for": "30d", "reason": "abuse"}`)
			f.admin("api/ban-ranges", list+`, "for": "1m"}`)
			f.says(f.admin("api/bans", ""), `"ends_in":2592000,"reason":"abuse"`)
			f.admin("api/unban-ranges", list+"}")
			f.Expect("429", "/").Has("Retry-After", "60")
			equal(f, "bans", f.admin("api/bans", ""), "[]")
		},
		"a skipped request is otherwise left alone": func(f *fixture) {
			f.Load(zoneOf("api", "9/1h", "key {header.X-Key}", "on_missing_key skip", "fair {header.X-Org}"))
			f.admin("api/ban-ranges", network+`, "for": "1h"}`)
			f.Expect("200", "/", "X-Org", "a", "X-Org", "b")
		},
		"it follows an unnamed zone that is edited, and a grant does not": func(f *fixture) {
			f.Load("sliding_ratelimit 9/1m")
			name := regexp.MustCompile(`auto_\w+`).FindString(f.Get("/").Header().Get("RateLimit"))
			f.admin(name+"/ban-ranges", network+`, "for": "1h"}`)
			f.operate(name+"/grant", `"unlimited": true, "for": "1h"`)
			f.At(time.Minute)
			for i, edited := range []string{"sliding_ratelimit /api/* 1/1m", zoneOf("named", "1/2m")} {
				f.Load(edited)
				f.await("the bans", func() bool { return f.Logged("bans carried over") > i })
				f.Expect("429", "/api/", "from", inside).Has("Retry-After", "3540")
				f.Expect("200 429", "/api/")
			}
			f.await("a warning", func() bool { return f.Logged("grants stay with this zone") == 1 })
			f.Load(zoneOf("other", "9/1m"))
			f.Expect("200", "/", "from", inside)
		},
		"it outlasts a restart": func(f *fixture) {
			site := zoneOf("api", "9/1m")
			f.Load(site)
			f.admin("api/ban-ranges", network+`, "for": "1h"}`)
			f.Stop()
			f.Load(site)
			f.Expect("429", "/", "from", inside)
		},
	})
}

func TestUnban(t *testing.T) {
	everyStore(t, map[string]func(*fixture){
		"S5: it keeps the usage": func(f *fixture) {
			f.Load(zoneOf("api", "10/1h"))
			f.Expect("200*7", "/")
			f.operate("api/ban", `"for": "1h"`)
			f.says(f.operate("api/unban", ""), `"lifted":true`)
			f.standing("api", "7")
			f.says(f.operate("api/unban", ""), `"lifted":false`)
		},
		"S5: a key at its limit is not banned again until it has been admitted, and then for no longer": func(f *fixture) {
			site := zoneOf("api", "2/1m", "ban 1h 1d")
			f.Load(site)
			f.Expect("200*2 429", "/").Has("Retry-After", "3600")
			f.says(f.operate("api/unban", ""), `"lifted":true`, `"refused_for":60`)
			f.OnAnotherNode(site)
			f.Expect("429*3", "/").Has("Retry-After", "60")
			f.standing("api", "2")
			f.At(time.Minute)
			f.Expect("200*2 429", "/").Has("Retry-After", "3600")
		},
		"a login's failures stay, and ban again only after another": func(f *fixture) {
			f.Load(zoneOf("api", "2/1m", "count status 401", "ban 1h") + "respond 401")
			f.Expect("401*2 429", "/").Has("Retry-After", "3600")
			f.operate("api/unban", "")
			f.Expect("429*2", "/").Has("Retry-After", "60")
			f.At(time.Minute)
			f.Expect("401*2 429", "/").Has("Retry-After", "3600")
		},
	})
}

func TestHeavyKeysAreNamed(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"S2: an address that has used half a limit, and global": func(f *fixture, algorithm string) {
			site := zoneOf("api", "100/1m", algorithm) + zoneOf("all", "900/1m", algorithm, "key global")
			f.Load(site)
			f.Expect("200*60", "/")
			f.Expect("200*49", "/", "from", "192.0.2.2")
			f.await("the address to be stored", func() bool { return f.Store == "" || strings.Contains(f.Dump(), ".heavy") })
			f.OnAnotherNode(site)
			f.says(f.admin("api/top?by=usage", ""), usualClient+`,"used":60`)
			equal(f, "whether a light user is stored", strings.Contains(f.admin("api/top?by=usage", "")+f.Dump(), "192.0.2.2"), false)
			f.says(f.admin("all/top?by=usage", ""), `"key":"global"`)
		},
	}))
}
