package replay

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

var update = flag.Bool("update", false, "rewrite the files in testdata")

func TestOutput(t *testing.T) {
	log := logOf(slices.Concat(
		from("192.0.2.1", 59_000, 59_000, 59_000, 59_000, 90_000, 90_000, 90_000, 125_000, 125_000, 125_000),
		from("2001:db8::1", 125_000, 126_000, 127_000, 128_000, 129_000),
		from("192.0.2.3", 130_000),
	)...) + `{"ts":17`
	for file, args := range map[string]string{
		"peaks.txt":       "",
		"peaks.json":      "--json",
		"candidates.txt":  "--rate 4/1m --rate 10/1s,100/1m --algorithm both",
		"candidates.json": "--rate 4/1m --algorithm both --json",
	} {
		got, err := invoke(log, args)
		if err != nil {
			t.Fatal(err)
		}
		path := filepath.Join("testdata", file)
		if *update {
			if err := os.WriteFile(path, []byte(got), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if want, err := os.ReadFile(path); err != nil || got != string(want) {
			t.Errorf("the output differs from %s (%v):\n%s", path, err, got)
		}
	}
}

func TestFiltersMatchAsCaddyDoes(t *testing.T) {
	log := logOf(
		hit{uri: "/api/a?x=1"},
		hit{uri: "//API/../api/%62", method: "POST"},
		hit{uri: "/api", host: "Shop.Example.com:8443"},
		hit{uri: "/api/100%", host: "a.shop.example.com"},
	)
	for args, want := range map[string]int64{
		"--path /api/*":                       3,
		"--path /API/b --path /api":           2,
		"--host *.example.com":                1,
		"--host example.com,shop.example.com": 3,
		"--method post":                       1,
		"--method GET --path /api/*":          2,
	} {
		r := replayed(t, log, args)
		expect(t, args, [2]int64{r.Requests, r.Filtered}, [2]int64{want, 4 - want})
	}
}

// keysOf lists each key with its requests, since a limit of 0 refuses them all.
func keysOf(r report) string {
	var keys []string
	for _, k := range r.Candidates[0].TopKeys {
		keys = append(keys, fmt.Sprint(k.Key, "=", k.Requests))
	}
	slices.Sort(keys)
	return strings.Join(keys, ", ")
}

func TestKeysAreAZones(t *testing.T) {
	log := logOf(
		hit{ip: "::ffff:192.0.2.1", uri: "/A?id=7", headers: `"X-Api-Key":["k\u001b[2J"],"Cookie":["a=1; sid=s1"]`, extra: `,"user_id":"u1","tenant":"t1"`},
		hit{ip: "192.0.2.2", uri: "//a", headers: `"X-Api-Key":["one","two"]`},
		hit{ip: "2001:db8::1", host: "EXAMPLE.com:80", headers: `"X-Api-Key":["REDACTED"]`},
		hit{ip: "2001:db8::2"},
	)
	for args, want := range map[string]string{
		"":                                                "192.0.2.1=1, 192.0.2.2=1, 2001:db8::/64=2",
		"--ipv4-prefix 24 --ipv6-prefix 128":              "192.0.2.0/24=2, 2001:db8::1=1, 2001:db8::2=1",
		"--key global":                                    "global=4",
		"--key {remote_host}":                             "10.0.0.1=4",
		"--key {host}{path}":                              "example.com /=2, example.com /a=2",
		"--key {http.request.orig_uri.path}":              "/=2, /a=2",
		"--key {header.x-api-key}":                        `2001:db8::/64=1, k\x1b[2J=1`,
		"--key {query.id} --on-missing-key SKIP":          "7=1",
		"--key {cookie.sid} --on-missing-key shared":      "(missing)=3, s1=1",
		"--key {vars.tenant} --on-missing-key reject":     "t1=1",
		"--key {http.auth.user.id} --on-missing-key skip": "u1=1",
	} {
		expect(t, args, keysOf(replayed(t, log, "--rate 0/1s --show-keys "+args)), want)
	}

	r := replayed(t, log, "--key {header.X-Api-Key}")
	expect(t, "requests, missing, redacted", [3]int64{r.Requests, r.MissingKey, r.RedactedKey}, [3]int64{2, 2, 1})
}

func TestKeysAreFingerprintsByDefault(t *testing.T) {
	template, err := key.Parse("{header.X-Api-Key}", key.Options{})
	if err != nil {
		t.Fatal(err)
	}
	want, err := template.FromValues([]string{"secret"})
	if err != nil {
		t.Fatal(err)
	}
	r := replayed(t, logOf(hit{headers: `"X-Api-Key":["secret"]`}), "--rate 0/1s --key {header.X-Api-Key}")
	expect(t, "keys", keysOf(r), want.Digest.String()+"=1")
}

func TestErrorsNameTheCause(t *testing.T) {
	caddyLog := logOf(hit{uri: "/?a=1&token=REDACTED", headers: `"Authorization":["REDACTED"],"Cookie":["REDACTED"]`}, hit{uri: "/?b=1"})
	const commonLog = `192.0.2.1 - - [01/Mar/2026:12:00:00 +0000] "GET / HTTP/1.1" 200 5`
	for _, c := range []struct{ log, args, want string }{
		{caddyLog, "--key {header.Authorization}", "the log redacts {http.request.header.Authorization}"},
		{caddyLog, "--key {cookie.sid}", "the log redacts {http.request.cookie.sid}"},
		{caddyLog, "--key {query.token}", "the log redacts {http.request.uri.query.token}"},
		{caddyLog, "--key {host}{header.X-Api-Key}", "no request in the log has {http.request.header.X-Api-Key}"},
		{caddyLog, "--key {query.a}{query.b}", "no request in the log has all of"},
		{caddyLog, "--key {vars.tenant}", `"log_append tenant {vars.tenant}"`},
		{caddyLog, "--key {tls_client_fingerprint}", "access logs do not record {http.request.tls.client.fingerprint}"},
		{caddyLog, "--key client_ip", `--key: "client_ip" has no placeholder`},
		{logOf(hit{ip: "a1b2c3d4"}), "", "a log filter may have hashed"},
		{commonLog, "--key {host}", "no request in the log has {http.request.host}"},
		{commonLog, "--host example.com", "the log records no hosts"},
		{caddyLog, "--host other.example", "no request matches --host"},
		{caddyLog, "--host example.com:443", "without a scheme or a port"},
		{caddyLog, "--path /api", "no request matches --path; a path matches exactly"},
		{caddyLog, "--path / --method PUT", "no request matches --path and --method"},
		{"", "", "standard input has no usable line: it is empty"},
		{caddyLog, "--rate 100", `--rate: "100" is not a rate`},
		{caddyLog, "--rate ,", `--rate: "," holds no rate`},
		{caddyLog, "--rate 1/1m,2/60s", "have the same window"},
		{caddyLog, "--algorithm both", "--algorithm needs a candidate"},
		{caddyLog, "--rate 1/1s --algorithm gcra", "use log, counter or both"},
		{caddyLog, "--on-missing-key drop", "use ip, skip, reject or shared"},
		{caddyLog, "--ipv4-prefix 33", "--ipv4-prefix: 33"},
		{caddyLog, "--ipv6-prefix 129", "--ipv6-prefix: 129"},
		{caddyLog, "--trusted-proxies proxy.example", `--trusted-proxies: "proxy.example" is not an address`},
		{caddyLog, "--horizon 60", `--horizon: "60" has no unit`},
		{caddyLog, "--duration-format us", "use s, ms or ns"},
	} {
		if out, err := invoke(c.log, c.args); err == nil || !strings.Contains(err.Error(), c.want) || out != "" {
			t.Errorf("%q gave %v and printed %q, want an error with %q", c.args, err, out, c.want)
		}
	}
}
