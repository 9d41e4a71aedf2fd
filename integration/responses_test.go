package integration

import (
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestRefusalsAreNeverCached(t *testing.T) {
	const public = `"public, max-age=3600"`
	for site, want := range map[string]string{
		"header Cache-Control " + public + "\nheader CDN-Cache-Control max-age=60":                 "no-store",
		"header Cache-Control " + public + "\nhandle_errors 429 {\nrespond slow 429\n}":            "no-store",
		"header ?Cache-Control " + public:                                                          "no-store | no-store",
		"header >Cache-Control " + public:                                                          "public, max-age=3600 | no-store",
		"header {\nCache-Control " + public + "\n-Server\n}\nhandle_errors 404 {\nrespond gone\n}": "public, max-age=3600 | no-store",
	} {
		t.Run(site, func(t *testing.T) {
			f := newFixture(t)
			f.Load(zoneOf("z", "1/1m") + site + "\nrespond ok")
			f.Expect("200", "/", "from", "127.0.0.1").Has("Cache-Control", "public, max-age=3600")

			// Only the wire joins the lines of a field that is spelled in two ways.
			refusal, err := http.Get("http://" + f.Address)
			if err != nil {
				t.Fatal(err)
			}
			_ = refusal.Body.Close()
			equal(t, "the status", refusal.StatusCode, 429)
			equal(t, "Cache-Control", strings.Join(refusal.Header.Values("Cache-Control"), " | "), want)
			equal(t, "CDN-Cache-Control", refusal.Header.Get("CDN-Cache-Control"), "")
		})
	}
}

func TestRefusalsAreKeptFromCDNsToo(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "0/1m") + "header Cloudflare-CDN-Cache-Control max-age=60\nheader >CDN-Cache-Control max-age=99\n" +
		blockOf("handle_errors", "@s vars {err.status_code} 404", "respond @s gone"))
	refusal := f.Expect("429", "/").Has("Cloudflare-CDN-Cache-Control", "", "Content-Type", "application/json")
	_, forbidden := refusal.Header()[strings.ToLower("CDN-Cache-Control")]
	equal(t, "whether a second line follows the deferred one", forbidden, true)
}

func TestResponseStyles(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("j", "/json 1/7s", "response json", "status 503") + zoneOf("p", "/problem 1/7s 1/1s 5/1h", "response problem") +
		zoneOf("e", "/error 1/7s", "response error") + zoneOf("k", "/keyless 1/7s", "response problem", "key {query.k}", "on_missing_key reject") +
		`respond "{http.sliding_ratelimit.zone}|{http.sliding_ratelimit.remaining}|{http.sliding_ratelimit.retry_after}"
		handle_errors {
			respond "{err.message}: {http.sliding_ratelimit.zone} {http.sliding_ratelimit.decision} {http.sliding_ratelimit.limit} {http.sliding_ratelimit.remaining} {http.sliding_ratelimit.reset} {http.sliding_ratelimit.retry_after}" {err.status_code}
		}`)
	f.Expect("200", "/json").Says("j|0|")
	f.Expect("503", "/json").Has("Content-Type", "application/json").Says(`{"error":"rate_limited","message":"Try again in 7 seconds","retry_after":7}`)
	f.Expect("200 429", "/problem").Has("Content-Type", "application/problem+json").Says(`{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded",` +
		`"title":"Quota exceeded","status":429,"violated-policies":["p_1s","p_7s"],"detail":"Try again in 7 seconds","retry_after":7}`)
	f.Expect("200 429", "/error").Has("Retry-After", "7", "RateLimit", `"e";r=0;t=7`).Says("Try again in 7 seconds: e refused 1 0 7 7")
	f.Expect("400", "/keyless").Says(`{"type":"about:blank","title":"Bad Request","status":400,"detail":"The request's rate limit key is missing or ambiguous"}`)
}

func TestAutoFollowsTheRequestsOwnSite(t *testing.T) {
	const limit, handled = "sliding_ratelimit 0/1m\n", "handle_errors 429 {\nrespond handled 429\n}"
	for name, sites := range map[string]map[string]string{
		"among named sites":         {"with.example": handled, "without.example": ""},
		"beside a catch-all":        {"": handled, "without.example": ""},
		"beside a wildcard":         {"*.example": handled, "without.example": ""},
		"in a catch-all":            {"with.example": handled, "": ""},
		"in the only site, with":    {"": handled},
		"in the only site, without": {"": ""},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			config, wanted := "", map[string]bool{}
			for host, errors := range sites {
				config += f.Site(host, limit+errors)
				wanted[map[bool]string{true: "with.example", false: "without.example"}[errors != ""]] = errors != ""
			}
			f.LoadSites(config)
			for host, want := range wanted {
				body := f.Expect("429", "http://"+host+"/").Body.String()
				equal(t, host+" was handled", body == "handled", want)
				equal(t, host+" got JSON", strings.HasPrefix(body, "{"), !want)
			}
		})
	}
}

func TestRepliesForBrowsersAndLibraries(t *testing.T) {
	f := newFixture(t)
	down := "on_error deny\nredis " + testserver.Address(testserver.Port(t))
	zones := func(style string) string {
		return zoneOf("short", "/short 1/7s", style) + zoneOf("long", "/long 1/61s", style) + zoneOf("never", "/never 0/1m", style) +
			zoneOf("down", "/down 1/1m", style, down) + zoneOf("keyless", "/keyless 1/1m", style, "key {query.k}", "on_missing_key reject")
	}
	page, grpc := []string{"Sec-Fetch-Dest", "document"}, []string{"Content-Type", "application/grpc+proto"}
	shows := func(a testcaddy.Answer, want string) {
		t.Helper()
		a.Has("Content-Type", "text/html; charset=utf-8")
		equal(t, "the page's text", regexp.MustCompile(`(?s).*<h1>(.*)</h1>\s*<p>(.*)</p>.*`).ReplaceAllString(a.Body.String(), "$1: $2"), want)
	}

	f.Load(zones(""))
	f.Expect("200", "/long")
	shows(f.Expect("200 429", "/short", page...).Has("Retry-After", "7"), "Too many requests: Please try again in 7 seconds.")
	shows(f.Expect("429", "/never", page...), "Too many requests: This request exceeds the limit.")
	shows(f.Expect("503", "/down", page...), "Temporarily unavailable: Please try again in 1 second.")
	f.Expect("429", "/short", "Sec-Fetch-Dest", "empty", "Accept", "text/html").Has("Content-Type", "application/json")
	f.Expect("200", "POST /short", grpc...).Says("").
		Has("Content-Type", "application/grpc", "Grpc-Status", "8", "Grpc-Message", "Try again in 7 seconds", "Grpc-Retry-Pushback-Ms", "7000")
	f.Expect("200", "POST /never", grpc...).Has("Grpc-Status", "8", "Grpc-Retry-Pushback-Ms", "-1")
	f.Expect("200", "POST /down", grpc...).Has("Grpc-Status", "14", "Grpc-Retry-Pushback-Ms", "1000")
	f.Expect("200", "POST /keyless", "Content-Type", "application/grpc-web-text").Has("Grpc-Status", "3", "Content-Type", "application/grpc-web+proto")

	f.Load(zones("response json"))
	f.Expect("429", "POST /short", append(page, grpc...)...).Has("Content-Type", "application/json")
	f.Load(zones("response html"))
	shows(f.Expect("429", "/long?<script>"), "Too many requests: Please try again in 2 minutes.")

	f.Load(zones("response openai"))
	f.Expect("429", "/short").Has("X-Should-Retry", "true", "Retry-After", "7").
		Says(`{"error":{"message":"Rate limit reached. Try again in 7 seconds","type":"rate_limit_error","param":null,"code":"rate_limit_exceeded"}}`)
	f.Expect("429", "/long").Has("X-Should-Retry", "true", "Retry-After", "61")
	f.Expect("429", "/never").Has("X-Should-Retry", "false")
	f.Expect("503", "/down").Says(`{"error":{"message":"Try again in 1 second","type":"server_error","param":null,"code":"limiter_unavailable"}}`)
}

func TestThePageRoundsItsWaitUp(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "1/1m", "key {header.X-Rates}", fromHeader, "response html"))
	for window, want := range map[string]string{"59s": "59 seconds", "1m": "1 minute", "1h": "1 hour", "61m": "61 minutes", "121m": "3 hours", "1d": "24 hours", "73h": "4 days"} {
		if text := f.Expect("200 429", "/", rated("1/"+window)...).Body.String(); !strings.Contains(text, "again in "+want+".") {
			t.Errorf("a wait of %s gives %s", window, text)
		}
	}
}

func TestAutoRaisesAnErrorOnlyWhereARouteHandlesItsStatus(t *testing.T) {
	f := newFixture(t)
	for errors, handled := range map[string]bool{
		"handle_errors 404 {\nrespond handled 429\n}":                                                        false,
		"handle_errors 5xx 404 {\nrespond handled 429\n}\nhandle_errors 401 {\nrespond handled 429\n}":       false,
		"handle_errors {\n@missing expression `{err.status_code} == 404`\nrespond @missing handled 429\n}":   false,
		"handle_errors 404 {\nrespond other\n}\nhandle_errors 4xx {\nrespond handled 429\n}":                 true,
		"handle_errors {\n@ours expression `{err.message}.startsWith('This')`\nrespond @ours handled 429\n}": true,
		"handle_errors {\nrespond /first handled 429\n}\nrewrite * /second":                                  true,
	} {
		f.Load(zoneOf("z", "0/1m") + "header >X-Deferred yes\n" + errors)
		refusal := f.Expect("429", "/first", "Sec-Fetch-Dest", "document")
		equal(t, errors, refusal.Body.String() == "handled", handled)
		if !handled {
			refusal.Has("Content-Type", "text/html; charset=utf-8", "X-Deferred", "yes")
		}
	}
}
