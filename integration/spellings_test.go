package integration

import (
	"encoding/base64"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestNoRespellingOfAKeyGetsPast(t *testing.T) {
	for name, c := range map[string]struct {
		header      string
		same, other []string
	}{
		"a token":            {"Authorization", []string{"Bearer k", "bearer k", "BEARER k", "Bearer  k", "Bearer\tk"}, []string{"Bearer K", "k", "K"}},
		"an unlisted scheme": {"Authorization", []string{"token k", "Token k", "TOKEN  k"}, []string{"Bearer k"}},
		"a password":         {"Authorization", []string{"Basic YTo/Pj4+Pw==", "basic YTo_Pj4-Pw", "BASIC  YTo/ Pj4+Px=x"}, []string{"Basic YTo/Pj4+Pg=="}},
		"a viewer":           {"CloudFront-Viewer-Address", []string{"192.0.2.7:1", "192.0.2.7:2"}, []string{"192.0.2.8:1"}},
		"an IPv6 viewer":     {"CloudFront-Viewer-Address", []string{"2001:db8::7:1", "2001:db8:0:0:1:2:3:4:443"}, []string{"2001:db8:1::7:1"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.Load(zoneOf("z", "1/1m", "key {header."+c.header+"}"))
			f.Expect("200", "/", c.header, c.same[0], c.header, c.same[1])
			for _, value := range c.same {
				f.Expect("429", "/", c.header, value)
			}
			for _, value := range c.other {
				f.Expect("200", "/", c.header, value)
			}
			f.At(time.Minute)
			f.admin("z/ban", fmt.Sprintf(`{"key": %q, "for": "1h"}`, c.same[1]))
			for _, value := range c.same {
				f.Expect("429", "/", c.header, value).Has("Retry-After", "3600")
			}
		})
	}
}

func TestAKeyThatIsSentTwiceIsRefused(t *testing.T) {
	for _, onMissing := range []string{"ip", "skip", "shared", "reject"} {
		f := newFixture(t)
		f.Load(zoneOf("h", "/h 9/1m", "key {header.X-Key}", "on_missing_key "+onMissing) + zoneOf("q", "/q 9/1m", "key {query.k}", "ignore_case", "on_missing_key "+onMissing))
		f.Expect("400", "/h", "X-Key", "k", "X-Key", "other")
		f.Expect("400", "/q?k=a&k=b")
		f.Expect("400", "/q?k=a;k=")
		f.Expect("200", "/q?k=a&k=A")
	}
}

func TestNoLogLineHasAHashOfAPassword(t *testing.T) {
	for _, show := range []string{"", "show_keys"} {
		f := newFixture(t)
		f.Load(zoneOf("z", "1/1m", "key {header.Authorization}", "ban 1h", show))
		f.Expect("200 429", "/", login("ada", "secret")...)
		_, rest, _ := strings.Cut(f.admin("z/inspect", fmt.Sprintf(`{"key": %q}`, login("ada", "secret")[1])), `"fingerprint":"`)
		f.admin("z/reset", fmt.Sprintf(`{"fingerprint": %q}`, rest[:32]))
		f.Expect("200 429", "/", login("ada", "another")...)

		shown := map[string]bool{}
		for _, after := range strings.Split(f.LogText(), `"key":"Basic `)[1:] {
			user, _, _ := strings.Cut(after, `"`)
			shown[user] = true
		}
		equal(t, "ways in which ada is shown", len(shown), 1)
		for _, secret := range []string{rest[:8], "secret", base64.StdEncoding.EncodeToString([]byte("ada:secret"))} {
			equal(t, "whether the log has "+secret, strings.Contains(f.LogText(), secret), false)
		}
		f.Stop()
	}
}

func TestIgnoreAccentsMakesOneKeyOfWhatMySQLTakesForOne(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "1/1m", "key {body.user}", "ignore_accents"))
	f.posts("200", "/", "user=ada")
	for _, name := range []string{"áda", "ADÀ", "a\u200bda", "a\u0301\u00adda ", "ａda\ufe0f", "Á" + strings.Repeat("\u200d", 9000) + "da"} {
		f.posts("429", "/?user=Ada", "user="+url.QueryEscape(name))
	}
	f.posts("429", "/", "user=ađa")
	f.posts("200", "/", "user=a+da")
}

func TestOnlyAnotherValueContradictsAField(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "4/1m", "key {body.email}", "ignore_case"))
	for _, query := range []string{"email=Ada", "email=", "next=/50%off"} {
		f.posts("200", "/?"+query, "email=ada")
	}
	f.posts("400", "/?email=bob", "email=ada")
	f.posts("200 429", "/", "email=ada&email=ADA")

	// An exact reading of the same field is not spared by a folded one.
	f.Load(blockOf("route", zoneOf("folded", "9/1m", "key {body.email}", "ignore_case"), zoneOf("exact", "9/1m", "key {body.email}")))
	f.posts("400", "/?email=Ada", "email=ada")
}

func TestALimitersPathKeepsItsPlaceAndItsNeighboursTheirs(t *testing.T) {
	f := newFixture(t)
	f.Load(f.deploy("index.php") + zoneOf("site", "9/1m") + zoneOf("short", "/a* 5/1m") + zoneOf("long", "/a/login 2/1m") +
		strings.Replace(basicAuth, "basic_auth", "basic_auth /a*", 1) + "rewrite /a/login /index.php\nrewrite /a/x /a/y")
	f.warns()
	f.Expect("200*2 429", "/a/login")
	f.standing("short", "2")
	f.Expect("401", "/a/x").Has("RateLimit", `"short";r=2;t=60, "site";r=6;t=60`)

	f.Load(zoneOf("site", "9/1m") + zoneOf("short", "/a* 5/1m") + zoneOf("long", "/a/login 9/1m"))
	f.Expect("200", "/a/login", "from", "192.0.2.2").Has("RateLimit", `"long";r=8;t=60, "short";r=4;t=60, "site";r=8;t=60`)
}

func TestWhatAMatcherLeavesOutStaysOutAfterARewrite(t *testing.T) {
	f := newFixture(t)
	f.Load(blockOf("@api", "path /api/*", "not path /api/health") + zoneOf("z", "@api 2/1m") + "uri strip_prefix /api")
	f.Expect("200*2 429", "/api/things")
	f.Expect("200*3", "/api/health")
}

func TestCaddysOwnSubrequestsAreNotCounted(t *testing.T) {
	f := newFixture(t)
	root := t.TempDir()
	if err := os.WriteFile(filepath.Join(root, "index.html"), []byte(`{{httpInclude "/part"}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	f.Load("root * " + root + "\nsliding_ratelimit 100/1m\ntemplates\nrewrite /part /rewritten\nrespond /rewritten included\nfile_server")
	for i := range 150 {
		f.Expect("200", "/", "from", fmt.Sprint("203.0.113.", i)).Says("included")
	}
	forged := newPost("/part", "", "Caddy-Templates-Include", "1")
	forged.RemoteAddr = "127.0.0.1:10000"
	f.Serve(forged).Has("RateLimit-Remaining", "99")
}

func TestResetOnClearsAKeyOnceInItsLongestWindow(t *testing.T) {
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){"": func(f *fixture, algorithm string) {
		site := zoneOf("z", "99/1s 5/10m", "key {body.user}", "count status 200", "reset_on 302", algorithm) + f.Backend(obedient)
		guess := func(want string) { f.Helper(); f.posts(want, "/", "user=ada") }
		succeed := func() { f.Helper(); f.posts("302", "/?status=302", "user=ada") }
		f.Load(site)
		succeed() // with nothing to clear, this does not use up the once
		guess("200*4")
		succeed()
		guess("200*4")
		f.Load(site + "\nheader A reload")
		succeed()
		guess("200 429")

		f.admin("z/reset", `{"key": "ada"}`)
		guess("200")
		succeed()
		for at, used := range []string{"1", "0"} {
			f.At(10*time.Minute + time.Duration(at-1)*time.Millisecond)
			guess("200")
			succeed()
			equal(f, "whether the usage is "+used, strings.Contains(f.admin("z/inspect", `{"key": "ada"}`), `"window":"10m","used":`+used), true)
		}
	}}))
}

func TestQuotaHeadersTellNoStranger(t *testing.T) {
	f := newFixture(t)
	byAccount := []string{"key {body.user}", "count status 200"}
	f.Load(zoneOf("z", "1/1m", byAccount...))
	f.posts("200", "/", "user=ada").Has("RateLimit", "", "RateLimit-Remaining", "")
	f.posts("429", "/", "user=ada").Has("RateLimit", "", "Retry-After", "60")
	f.Load(zoneOf("z", "1/1m", append(byAccount, "headers draft-6")...))
	f.posts("200", "/", "user=bob").Has("RateLimit-Remaining", "0")

	for directive, isShared := range map[string]bool{
		`header Cache-Control "max-age=60, Public"`:            true,
		`header Cache-Control s-maxage=60`:                     true,
		`header /static >Cache-Control public`:                 true,
		`header ?Cache-Control public`:                         true,
		`header /other >Cache-Control public`:                  false,
		`header Cache-Control "private, s-maxage=60"`:          false,
		`header Cache-Control max-age=60`:                      false,
		"route {\nheader Cache-Control public\nrespond 200\n}": true,
	} {
		for _, styles := range []string{"", "headers draft-10"} {
			f := newFixture(t)
			f.Load(zoneOf("a", "9/1m", "cost_header X-Cost", styles) + zoneOf("b", "1/1m", styles) + directive + "\nrespond 200")
			passed := f.Expect("200", "/static").Result().Header
			equal(t, "whether there are no fields under "+directive, passed.Get("RateLimit")+passed.Get("RateLimit-Policy")+passed.Get("RateLimit-Limit") == "", isShared)
			f.Expect("429", "/static").Has("RateLimit", `"b";r=0;t=60`)
			f.Stop()
		}
	}
}
