package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

var pageLoad = []string{"Sec-Fetch-Dest", "document", "Accept", "text/html"}

func cookieIn(a testcaddy.Answer) string {
	cookie, _, _ := strings.Cut(a.Result().Header.Get("Set-Cookie"), ";")
	return cookie
}

func TestVisitorsGetACookieThatOutlastsTheirNode(t *testing.T) {
	everyStore(t, map[string]func(*fixture){"": func(f *fixture) {
		site := zoneOf("a", "8/concurrent", "fair visitors") + zoneOf("b", "99/1s", "fair visitors") +
			f.Backend(func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprint(w, r.Header["Cookie"]) })
		f.Load(site)
		first := f.Expect("200", "https://example.com/", pageLoad...)
		cookie := cookieIn(first)
		first.Has("Set-Cookie", cookie+"; Path=/; Max-Age=31536000; HttpOnly; Secure; SameSite=Lax", "Refresh", "")
		isKnownAs := func(class string) {
			f.Helper()
			before := f.Metric("visitor_decisions_total", "b", class, "allowed")
			f.Expect("200", "/", append(pageLoad, "Cookie", "a=1; "+cookie)...).Says("[a=1]").Has("Set-Cookie", "")
			equal(f, "requests of the class "+class, f.Metric("visitor_decisions_total", "b", class, "allowed"), before+1)
		}
		isKnownAs("under_1m")
		f.At(time.Minute)
		f.Load(site + "\nheader A reload")
		isKnownAs("under_1h")
		f.Stop()
		f.Load(site)
		isKnownAs("under_1h")
		if f.Store != "" {
			f.Options = "storage file_system " + f.TempDir()
			f.OnAnotherNode(site)
			isKnownAs("under_1h")
		}
		equal(f, "whether the log has the secret", strings.Contains(f.LogText(), "v1 1"), false)
	}})
}

func TestNoCookieIsSetWhereItCouldBeSharedOrIsOfNoUse(t *testing.T) {
	f := newFixture(t)
	for header, gets := range map[string]bool{
		"Cache-Control no-cache": true, `Cache-Control "private, max-age=60"`: true, "/other >Cache-Control max-age=60": true,
		"Cache-Control public": false, "Cache-Control max-age=60": false, "Expires 0": false, "CDN-Cache-Control max-age=60": false, "{\n+Cache-Control max-age=60\ndefer\n}": false, ">Cache-Control max-age=60": false,
	} {
		f.Load(zoneOf("z", "8/concurrent", "fair visitors") + "header " + header + "\nrespond 200")
		equal(t, "whether there is a cookie under "+header, cookieIn(f.Expect("200", "/", pageLoad...)) != "", gets)
	}
	f.Load(zoneOf("z", "0/1m", "fair visitors", "mode observe") + "respond 200")
	f.Expect("200", "POST /", pageLoad...).Has("Set-Cookie", "")
	f.Expect("200", "/", "Accept", "application/json").Has("Set-Cookie", "")
	equal(t, "whether observing sets one", cookieIn(f.Expect("200", "/", pageLoad...).Has("RateLimit", "")) != "", true)
}

func TestInAnOverloadAStrangersPageLoadsOnceMore(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	f.Load(zoneOf("z", "1/concurrent", "fair visitors", "max_wait 1m") + b.proxy)
	finish := b.hold(1, "/?hold")
	swarm := f.parallel(2, "/")
	f.awaitWaiters("z", 2)

	page := f.Expect("429", "/a?b", pageLoad...).Has("Refresh", "1; url=./a?b", "Cache-Control", "no-store", "Referrer-Policy", "same-origin")
	equal(t, "whether the page reloads", strings.Contains(page.Body.String(), `<meta http-equiv="refresh" content="1; url=./a?b">`), true)
	odd := f.Expect("429", `//other.example/"><b>?a="><b>`, pageLoad...).Body.String()
	equal(t, "whether "+odd+" keeps its URL as text", strings.Contains(odd, `url=./%22%3E%3Cb%3E?a=&#34;&gt;&lt;b&gt;">`), true)
	returned := make(chan int)
	go func() { returned <- f.Get("/a?b&hold=visitor", append(pageLoad, "Cookie", cookieIn(page))...).Code }()
	f.awaitWaiters("z", 3)
	equal(t, "strangers that wait", f.Metric("waiting_visitor_requests", "stranger"), 2)

	f.Load(zoneOf("z", "1/concurrent", "fair visitors", "max_wait 10ms") + b.proxy)
	self := []string{"Referer", "http://example.com/a?b"}
	f.Expect("429", "/a?b", slices.Concat(pageLoad, self, []string{"Cookie", cookieIn(page)})...).Has("Refresh", "1; url=./a?b", "Set-Cookie", "")
	for _, headers := range [][]string{slices.Concat(pageLoad, self), slices.Concat(pageLoad, []string{"Sec-Purpose", "prefetch"}), nil} {
		refusal := f.Expect("429", "/a?b", headers...).Has("Refresh", "")
		equal(t, fmt.Sprint("whether it reloads for ", headers), strings.Contains(refusal.Body.String(), "refresh"), false)
	}

	finish()
	b.next().release()
	equal(t, "the visitor's status", <-returned, 200)
	equal(t, "the strangers'", swarm(), map[int]int{200: 2})
}

func TestTenantsTakeTurnsByTheirWeights(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	f.Load("map {query.org} {weight} {\nb 2\n}\n" + zoneOf("z", "1/concurrent 999/1h", "fair {query.org}", "weight {weight}", "cost 2", "max_wait 1m") + b.proxy)
	f.warns()
	finish := b.hold(1, "/?hold")
	for i, org := range "aaabbbb" {
		defer f.parallel(1, fmt.Sprintf("/?org=%c&hold=%[1]c", org))()
		f.awaitWaiters("z", i+1)
	}
	f.Expect("400", "/?org=a&org=b")
	finish()
	order := ""
	for range 7 {
		next := b.next()
		order += next.id
		next.release()
	}
	equal(t, "the order", order, "abbabba")

	f.Load(zoneOf("z", "1/concurrent", "fair {header.X-Org}", "weight {header.X-Weight}"))
	f.warns("weight reads", "a client can forge")
}
