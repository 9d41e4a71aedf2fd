package integration

import (
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

const multipartAda = "--B\r\nContent-Disposition: form-data; name=\"username\"\r\n\r\nADA\r\n--B--\r\n"

const byAccount = "key {body.username}\nignore_case"

func TestKeysFromTheBody(t *testing.T) {
	everyStore(t, map[string]func(*fixture){
		"every spelling is one key, and the backend gets each as it was": func(f *fixture) {
			f.Load(zoneOf("login", "3/10m", byAccount) + f.Backend(echo))
			spellings := []string{"username=ada", "username=+Ada&password=hunter2", "username=%61da", `{"username": "\u0061da"}`, multipartAda}
			for i := range spellings {
				f.At(time.Duration(i) * time.Hour)
				for n, want := range []string{"200", "200", "200", "429", "429"} {
					body := spellings[(i+n)%len(spellings)]
					if reply := f.posts(want, "/", body); want == "200" {
						reply.Says(body)
					}
				}
			}
			f.posts("200", "/", "username=bob")
			f.admin("login/reset", `{"key": " ADA "}`)
			f.posts("200", "/", "username=ada")
			equal(f, "whether a body is in the log or the store", regexp.MustCompile(`(?i)hunter2|"ada|=\+?ada`).MatchString(f.LogText()+f.Dump()), false)
		},
		"a plan and a cost, behind a zone that waits": func(f *fixture) {
			f.Load("route {\n" + zoneOf("first", "9/1m", "key {body.user.id}", "max_wait 1s") +
				zoneOf("api", "100/1m", "cost {body.n}", "plan {body.model} {\nlarge 50/1m\n}") + f.Backend(echo) + "\n}")
			const body = `{"user": {"id": 7}, "model": "large", "n": 20.0}`
			f.posts("200", "/", body).Says(body).Has("RateLimit", `"first";r=8;t=60, "api";r=30;t=60`)
			f.posts("400", "/", `{"user": {"id": 7}, "n": 1, "N": 90}`)
			f.posts("200", "/", `{"user": {"id": "7"}}`).Has("RateLimit", `"first";r=7;t=60, "api";r=79;t=60`)
		},
	})
}

func TestBodiesThatGiveNoKey(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	padded := "pad=" + strings.Repeat("x", 2000) + "&username=ada"
	for _, onMissing := range []string{"ip", "skip", "shared", "reject"} {
		f.Load(zoneOf("login", "99/10m", byAccount, "max_body 1KiB", "on_missing_key "+onMissing) + b.proxy)
		f.posts("400", "/", "username=ada&username=x1").
			Says(`{"error":"invalid_body","message":"The request's body is malformed or compressed, or gives username in a list or in more than one way"}`)
		f.posts("400", "/", `{"username":"x2","Username":"ada"}`)
		f.posts("400", "/?username=ada", "username=x3")
		f.posts("400", "/", "username=ada", "Content-Encoding", "gzip")
		f.posts("413", "/", padded).Has("Retry-After", "").Says(`{"error":"body_too_large","message":"The request's body is too large"}`)
		unstated := newPost("/", padded)
		unstated.ContentLength = -1
		equal(t, "a body of no stated length", f.Serve(unstated).Code, 413)
	}
	equal(t, "requests at the backend", b.reached.Load(), 0)
	f.posts("400", "/?username=ada", "password=x").Says(`{"error":"missing_key","message":"The request's body gives no username"}`)
	f.posts("400", "/", "username=+")

	f.Load("request_body {\nmax_size 100\n}\n" + zoneOf("login", "99/10m", byAccount))
	f.posts("413", "/", padded)

	f.Load(zoneOf("login", "99/10m", byAccount, "max_body 1KiB", "mode observe") + f.Backend(echo))
	for _, body := range []string{padded, "username=a&username=b"} {
		r := newPost("/", body)
		r.ContentLength = -1
		f.Serve(r).Says(body)
	}
	equal(t, "would_refuse", f.Metric("decisions_total", "would_refuse"), 2)
}

func TestABodyIsReadOnlyByZonesThatAsk(t *testing.T) {
	f := newFixture(t)
	f.Load("route {\n" + zoneOf("closed", "/closed 0/1m") + zoneOf("login", "1/1m", byAccount, "exempt 192.0.2.9") + "}")
	for want, r := range map[int]*http.Request{429: newPost("/closed", "a"), 200: newPost("/", "a", "from", "192.0.2.9"), 400: newPost("/", "a")} {
		r.Body = io.NopCloser(iotest.ErrReader(io.ErrUnexpectedEOF))
		equal(t, "the status with a body that cannot be read", f.Serve(r).Code, want)
	}

	f.Load(zoneOf("first", "9/1m", "key {body.a}") + f.Backend(echo) + " {\nhandle_response {\nroute {\n" + zoneOf("late", "1/1m", "key {body.b}") + "copy_response\n}\n}\n}")
	f.posts("200 429", "/", "a=1&b=1")
	f.posts("200", "/", "a=1&b=2").Says("a=1&b=2")

	// A backend may answer while it still reads, so a zone behind it must take none of the body.
	f.Load("handle_errors {\n" + zoneOf("late", "9/1m", "key {body.b}", "on_missing_key reject") + "}\nerror 500")
	f.posts("400", "/", "b=1")
}

func TestAPromptMayHoldAnyText(t *testing.T) {
	f := newFixture(t)
	const prompt = `{"model": "large", "input": "What is at https://example.com/?make=a&model=b&year=c?"}`
	for option, want := range map[string]string{"response openai": "200", "cost_body llm": "200", "response json": "400"} {
		f.Load(zoneOf(strings.ReplaceAll(option, " ", "-"), "9/1m", "key {body.model}", option) + f.Backend(echo))
		f.posts(want, "/", prompt)
		asForm := newPost("/", prompt)
		asForm.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		equal(t, "the same as a form", f.Serve(asForm).Code, 400)
	}
}
