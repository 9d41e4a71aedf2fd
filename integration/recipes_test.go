package integration

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var recipes = map[string]func(f *fixture){
	"Any login form": func(f *fixture) {
		const fails = "/login?status=401"
		f.posts("200*30", "/login", "username=ada")
		for i, name := range []string{"ada", "Ada", "+ada", "%C3%A1da", "%61da"} {
			f.posts("401", fails, "username="+name, "from", fmt.Sprint("203.0.113.", i)).Has("RateLimit", `"login";r=19;t=600`)
		}
		f.Expect("200", "/login?username=ada")
		f.posts("429", "/login", "username=ada").Has("Retry-After", "600")
		f.posts("200", "/2fa/login", "code=123456")
		respelled := newPost("/login/", "username=ada")
		respelled.Method = "post"
		equal(f, "another spelling of the request", f.Serve(respelled).Code, 429)

		for day, seconds := range []string{"900", "3600", "86400"} {
			f.At(time.Duration(day) * 24 * time.Hour)
			for i := range 20 {
				f.posts("200", "/login", "username=own", "from", "192.0.2.2")
				f.posts("401", fails, fmt.Sprint("username=", i), "from", "192.0.2.2")
			}
			f.posts("429", "/login", "username=own", "from", "192.0.2.2").Has("Retry-After", seconds)
		}
		f.Expect("200", "/", "from", "192.0.2.2")
	},
	"WordPress": func(f *fixture) {
		f.posts("302*30", "/wp-login.php?status=302", "log=ada")
		f.posts("302", "/wp-login.php?action=lostpassword&status=302", "user_login=ada")
		f.posts("302", "/wp-login.php?action=postpass&status=302", "post_password=x")
		f.posts("200*20 429", "/blog/wp-login.php/x", "log=ada").Has("Retry-After", "900")
		f.posts("429", "/xmlrpc.php", "<methodCall/>").Has("Retry-After", "900")
		f.Expect("200", "/")
		f.posts("200*20 429", "/xmlrpc.php", "<methodCall/>", "from", "192.0.2.2").Has("Retry-After", "600")
		f.posts("302", "/wp-login.php?status=302", "log=ada", "from", "192.0.2.2")
	},
	"Gitea or Forgejo": func(f *fixture) {
		f.posts("303*30", "/user/login?status=303", "user_name=ada")
		f.posts("200*20 429", "/user/login", "user_name=ada").Has("Retry-After", "900")
		f.Expect("401*30", "/ada/repo.git/info/refs?status=401")
		f.Expect("401*30", "/v2/?status=401", "Authorization", "Bearer anonymous")
		f.Expect("404*30", "HEAD /v2/ada/image/blobs/sha256:0?status=404", login("ada", "right")...)
		f.Expect("401*20 429", "/v2/token?status=401", "Authorization", "basic YWRhOng=").Has("Retry-After", "900")
	},
	"Django": func(f *fixture) {
		f.posts("200*4", "/admin/login/", "username=ada")
		f.posts("302", "/accounts/login/?status=302", "username=ada")
		f.posts("200*4", "/accounts/login/", "username=ADA")
		f.posts("302", "/accounts/login/?status=302", "username=ada") // as anyone who is signed in can
		f.posts("200 429", "/accounts/login/", "username=ada")
		f.posts("200*5", "/accounts/login/", "username=bob")
	},
	"An MCP server": func(f *fixture) {
		const call = `{"method": "tools/call", "params": {"name": "search"}}`
		defer f.app.hold(5, "/mcp?hold")()
		f.posts("200*9", "/mcp", `{"method": "initialize", "params": {"clientInfo": {"name": "x"}}}`)
		f.posts("200*30 429", "/mcp", call)
		f.posts("400", "/mcp", "["+call+"]")
		f.posts("200", "/mcp", strings.Replace(call, "search", "fetch", 1))
	},
	"A ban on every site": func(f *fixture) {
		f.Expect("403*30", "http://shop.example.com/?status=403").Has("RateLimit", "")
		f.posts("401*20 429", "/login?status=401", "username=ada")
		f.Expect("429", "/")
		f.Expect("429", "http://shop.example.com/").Has("Retry-After", "900")
		f.Expect("200", "http://shop.example.com/", "from", "192.0.2.2")
	},
	"Ban scanners": func(f *fixture) {
		f.Expect("200*50", "/")
		f.Expect("404*30", "HEAD /v2/image/blobs/sha256:0?status=404")
		f.Expect("404*30", "/favicon.ico?status=404")
		f.Expect("404*30", "/icon?status=404", "Sec-Fetch-Site", "same-origin")
		f.Expect("404*30", "/a?status=404", "Sec-Fetch-Site", "cross-site")
		f.Expect("404*30", "/b?status=404", "Accept", "image/avif,image/webp,*/*")
		f.Expect("404*20 429", "/wp-admin?status=404").Has("Retry-After", "3600")
		f.Expect("200", "/", "from", "192.0.2.2")
	},
	"Plans in the config": func(f *fixture) {
		f.Expect("200*60 429", "/", "X-Api-Key", "unknown")
		f.Expect("200*50 429", "/", "X-Api-Key", "key-of-a-customer").Has("RateLimit", `"api_1s";r=0;t=1`)
		f.Expect("200*70", "/", "X-Api-Key", "key-of-our-own").Has("RateLimit-Remaining", "1820")
	},
	"Several zones": func(f *fixture) {
		f.Expect("200 429", "/search").Has("RateLimit", `"search";r=0;t=60`)
		f.standing("site", "1")
		f.Expect("200*2", "/")
		f.Expect("429", "/search").Has("RateLimit", `"site";r=0;t=60`)
		f.standing("search", "1")
	},
	"Limit a site": func(f *fixture) { f.Expect("200*100 429", "/") },
	"Limits from your auth service": func(f *fixture) {
		f.Expect("401", "/usage", "X-Org", "acme")
		f.Expect("200*3", "/", "Authorization", "acme's first")
		f.Expect("200*2 429", "/", "Authorization", "acme's second", "X-Rates", "unlimited").Has("Retry-After", "1")
		f.At(time.Second)
		f.Expect("200*2 429", "/", "Authorization", "acme's first").Has("Retry-After", strconv.Itoa(13*24*3600-2*3600-1))
		usage := f.Expect("200", "/usage", "Authorization", "acme's second").Body.String()
		equal(f, "whether "+usage+" has the month", strings.Contains(usage, `{"limit":7,"window":"calendar-month","used":7,"remaining":0,`), true)
		f.Expect("200*10 429", "/", "Authorization", "free", "X-Org", "acme", "X-Rates", "unlimited")

		f.admin("api/grant", `{"key": "acme", "rates": ["9/calendar-month"], "for": "48h"}`)
		f.Expect("200*2 429", "/", "Authorization", "acme's first")
	},
	"Caddy's basic_auth": func(f *fixture) {
		f.Expect("200*100 429", "/", login("ada", "right")...)
		f.Expect("200", "/", login("bob", "right")...)
		f.Expect("401*9", "/")
		f.Expect("401*5 429", "/", login("bob", "wrong")...)
	},
	"Behind a CDN": func(f *fixture) {
		f.Expect("200*100", "/", "from", "198.51.100.1", "X-Forwarded-For", "203.0.113.1")
		f.Expect("429", "/", "from", "198.51.100.2", "X-Forwarded-For", "192.0.2.66, 203.0.113.1")
		f.Expect("200", "/", "from", "198.51.100.1", "X-Forwarded-For", "203.0.113.2")
	},
	"A cost of your own": func(f *fixture) {
		f.Expect("200", "/?cost=200", "X-Api-Key", "a").Has("RateLimit-Remaining", "49800")
		f.Expect("200 429", "/?cost=49000", "X-Api-Key", "a").Has("RateLimit-Remaining", "800")
	},
	"An LLM gateway": func(f *fixture) {
		acme := []string{"Authorization", "Bearer key-of-acme"}
		f.posts("401", "/v1/chat", `{"model": "large"}`, "Authorization", "Bearer guess")
		f.Expect("403", "/v1/responses", append(acme, "Sec-WebSocket-Version", "13")...)
		f.posts("403", "/v1/messages/batches", `{}`, acme...)
		for _, truth := range []string{"true", "1", `"yes"`} {
			f.posts("403", "/v1/responses", `{"background": `+truth+`}`, acme...).Has("X-Should-Retry", "false")
		}
		f.posts("200", "/v1/chat?usage=1", gzipped(`{"background": false}`), append(acme, "Content-Encoding", "gzip")...)
		f.posts("200", "/v1beta/models/large:generateContent?usage=1", `{"contents": []}`, "X-Api-Key", "key-of-acme")
		f.Expect("200", "/v1/models", append(acme, "X-Api-Key", "key-of-acme")...)
		f.Expect("200", "/v1/models", "Authorization", "Bearer", "X-Api-Key", "key-of-acme")
		f.Expect("401", "/v1/models")
		f.Expect("401", "/v1/models", "Authorization", "Bearer {header.X-Other}", "X-Other", "key-of-acme")
		f.Expect("401", "/v1/models", "X-Api-Key", "{header.X-Other}", "X-Other", "key-of-acme")
		f.posts("200", "/v1/responses/r/cancel", "", acme...)
		f.Expect("200*40", "/v1/models", acme...)
		refusal := f.posts("200*3 429", "/v1/chat?events=3&usage=15000", `{"model": "large"}`, acme...).Has("X-Should-Retry", "true")
		equal(f, "whether the error is OpenAI's", strings.Contains(refusal.Body.String(), `"code":"rate_limit_exceeded"`), true)
		f.At(2 * time.Minute)
		f.posts("200*60 429", "/v1/chat?usage=10", `{"model": "small"}`, acme...).Has("RateLimit", `"requests";r=0;t=60`)
		f.At(4 * time.Minute)

		var held sync.WaitGroup
		defer held.Wait()
		for range 4 {
			held.Go(func() { f.Serve(newPost("/v1/chat?hold", `{"model": "other"}`, acme...)) })
			defer f.app.next().release()
		}
		f.posts("429", "/v1/chat", `{"model": "another"}`, acme...).Has("Retry-After", "1")
	},
	"CORS": func(f *fixture) {
		f.Expect("204*5", "OPTIONS /")
		f.Expect("200*100 429", "/").Has("Access-Control-Expose-Headers", "RateLimit, RateLimit-Policy, Retry-After")
		f.Expect("204", "OPTIONS /").Has("Access-Control-Allow-Origin", "https://app.example.com")
	},
	"Observe before you enforce": func(f *fixture) {
		f.Expect("200*100 429", "http://pilot.example.com/")
		f.Expect("429", "http://PILOT.example.com/")
		f.Expect("200*105", "http://other.example.com/")
		equal(f, "would_refuse", f.Metric("decisions_total", "would_refuse"), 5)
	},
	"How clients should back off": func(f *fixture) {
		wait, _ := strconv.Atoi(f.Expect("200*100 429", "/").Header().Get("Retry-After"))
		f.At(time.Duration(wait) * time.Second)
		f.Expect("200", "/")
	},
	"Coming from rate_limit": func(f *fixture) {
		f.Expect("200*10 429", "POST /").Says("")
		f.Expect("200", "/")
	},
	"Coming from nginx": func(f *fixture) {
		f.Expect("200*20 503", "/api/")
		f.At(2 * time.Second)
		f.Expect("200*20 503", "/api/")

		f.Expect("200", "/search")
		delayed := f.parallel(1, "/search")
		f.awaitWaiters("search", 1)
		f.At(2100 * time.Millisecond)
		equal(f, "the delayed request", delayed(), map[int]int{200: 1})

		finish := f.app.hold(4, "/download/file?hold")
		f.Expect("503", "/download/file")
		finish()
	},
}

var wholeSite = regexp.MustCompile(`(?ms)^([\w.]+) \{$(.*?)^\}`)

func TestEveryRecipeWorks(t *testing.T) {
	examples := map[string]string{}
	for _, page := range []string{"site", "logins", "paid-api", "tokens"} {
		for section := range strings.SplitSeq(strings.TrimPrefix(readFile(t, "../docs/"+page+".md"), "# "), "\n## ") {
			if found := fence.FindStringSubmatch(section); found != nil && found[1] == "caddyfile" {
				title, _, _ := strings.Cut(section, "\n")
				examples[title] = found[2]
			}
		}
	}
	equal(t, "recipes", slices.Sorted(maps.Keys(examples)), slices.Sorted(maps.Keys(recipes)))
	for title, directives := range examples {
		t.Run(title, func(t *testing.T) {
			f := newFixture(t)
			if parts := regexp.MustCompile(`(?s)servers \{(.*?)\}.*example.com \{(.*)\}`).FindStringSubmatch(directives); parts != nil {
				f.Proxies, directives = parts[1], parts[2]
			}
			f.app = f.slowBackend()
			auth := f.Backend(func(w http.ResponseWriter, r *http.Request) {
				user := r.Header.Get("Authorization")
				organisation, _, _ := strings.Cut(user, "'s")
				w.Header().Set("X-Org", organisation)
				switch organisation {
				case "acme":
					w.Header().Set("X-Rates", "5/1s 7/calendar-month")
				case "":
					w.WriteHeader(http.StatusUnauthorized)
				}
			})
			if strings.Contains(directives, "localhost:6379") {
				directives = strings.ReplaceAll(directives, "localhost:6379", testserver.StartRedis(t).KeepingKeys()+" {\ntimeout 20s\n}")
			}
			directives = strings.NewReplacer(
				"reverse_proxy localhost:9000", f.app.proxy, "php_fastcgi localhost:9000", f.app.proxy, "localhost:9001", strings.TrimPrefix(auth, "reverse_proxy "),
			).Replace(directives)
			if strings.HasPrefix(directives, "(") {
				f.LoadSites(wholeSite.ReplaceAllStringFunc(directives, func(site string) string {
					parts := wholeSite.FindStringSubmatch(site)
					return f.Site(parts[1], parts[2])
				}))
			} else {
				f.Load(directives)
			}
			f.warns()
			recipes[title](f)
		})
	}
}
