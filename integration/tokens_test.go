package integration

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// model answers as its query says: with so many events or bytes of text, and then usage if
// there is any. It can hang before or after the end, or break off.
func model(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	number := func(name string) int { n, _ := strconv.Atoi(query.Get(name)); return n }
	usage := `"usage": null}`
	if query.Has("usage") {
		usage = fmt.Sprintf(`"usage": {"prompt_tokens": 1, "total_tokens": %d}}`, number("usage"))
	}
	if !query.Has("events") {
		reply := `{"text": "usage` + strings.Repeat("a", number("text")) + `", ` + usage
		w.Header().Set("Content-Type", "application/json")
		if strings.Contains(r.Header.Get("Accept-Encoding"), "gzip") {
			w.Header().Set("Content-Encoding", "gzip")
			compressed := gzip.NewWriter(w)
			_, _ = io.WriteString(compressed, reply)
			_ = compressed.Close()
			return
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(reply)))
		w.WriteHeader(max(number("status"), http.StatusOK))
		_, _ = io.WriteString(w, reply)
		return
	}

	w.Header().Set("Content-Type", "text/event-stream")
	send := func(text string) {
		_, _ = io.WriteString(w, text)
		_ = http.NewResponseController(w).Flush()
	}
	if query.Has("prompt") {
		send(fmt.Sprintf(`data: {"message": {"usage": {"input_tokens": %d}}}`+"\n\n", number("prompt")))
	}
	for range number("events") {
		send(`data: {"delta": "\"usage\": {\"total_tokens\": 1}"}` + "\n\n")
	}
	if query.Get("then") == "" || query.Get("then") == "linger" {
		if query.Has("usage") {
			for _, b := range []byte("data: {" + usage + "\n\n") {
				send(string(b))
			}
		}
		send("data: [DONE]\n\n")
	}
	switch query.Get("then") {
	case "hang", "linger":
		<-r.Context().Done()
	case "break":
		panic(http.ErrAbortHandler)
	}
}

// overNetwork sends a request on a new connection. It reads so many events, or else all, and then hangs up.
func (f *fixture) overNetwork(target string, events int) (status int) {
	f.Helper()
	transport := new(http.Transport)
	defer transport.CloseIdleConnections()
	response, err := (&http.Client{Transport: transport}).Get("http://" + f.Address + target)
	if err != nil {
		f.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	if events == 0 {
		_, _ = io.Copy(io.Discard, response.Body)
	}
	for lines := bufio.NewScanner(response.Body); events > 0 && lines.Scan(); {
		if lines.Text() == "" {
			events--
		}
	}
	return response.StatusCode
}

// spends waits until a request that has been left has ended, and checks what it cost.
func (f *fixture) spends(want int64, request func()) {
	f.Helper()
	f.admin("tokens/reset", `{"key": "global"}`)
	request()
	z := f.zone("tokens")
	testserver.Eventually(f, "the request to end", func() error { return map[bool]error{true: io.ErrNoProgress}[z.Limiter.Running() > 0] })
	global, mistake := z.Key.FromValues([]string{"global"})
	d, err := z.Limiter.Inspect(global.Digest, z.Limits())
	if err := errors.Join(mistake, err); err != nil {
		f.Fatal(err)
	}
	equal(f, "the cost", d.Status(0).Used, want)
}

func TestCostsFromTheReply(t *testing.T) {
	tokens := func(options ...string) string {
		return zoneOf("tokens", "5000/1h 9/concurrent", append(options, "key global", "cost 100", "cost_body llm")...)
	}
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"three replies of 2,000 fill 5,000": func(f *fixture, algorithm string) {
			f.Load(zoneOf("tokens", "5000/1h", algorithm, "key {query.as}", "cost 100", "cost_body llm") + "encode gzip\n" + f.Backend(model))
			for _, as := range []string{"json", "stream&events=3", "long&text=100000"} {
				var got []int
				for range 4 {
					got = append(got, f.overNetwork("/?usage=2000&as="+as, 0)) // it accepts gzip
				}
				equal(f, as, got, []int{200, 200, 200, 429})
			}
		},
		"what a reply costs that does not say, or is left": func(f *fixture, algorithm string) {
			f.Load(tokens(algorithm) + f.Backend(model))
			for _, c := range []struct {
				query  string
				events int
				want   int64
			}{
				{"usage=7", 0, 7}, {"", 0, 100}, {"events=700", 0, 700}, {"events=5", 0, 100},
				{"events=300&then=hang", 300, 300}, {"events=2&then=hang", 2, 100}, {"events=150&prompt=1000&then=hang", 151, 1151},
				{"events=150&prompt=1000&then=break", 0, 1151}, {"events=150&usage=40&then=linger", 152, 40},
				{"status=500", 0, 0}, {"status=400&usage=30", 0, 30},
			} {
				f.spends(c.want, func() { f.overNetwork("/?"+c.query, c.events) })
			}
		},
		"an error that no upstream sent keeps its reservation, and a refusal none": func(f *fixture, algorithm string) {
			late := " {\nhandle_response {\n" + zoneOf("late", "0/1m") + "}\n}\n"
			f.Load("route {\n" + tokens(algorithm) + zoneOf("closed", "/closed 0/1m") +
				"reverse_proxy /down " + testserver.Address(testserver.Port(f)) + "\n" + f.Backend(model) + late + "}")
			f.spends(100, func() { f.Expect("502", "/down") })
			f.spends(0, func() { f.Expect("429", "/closed") })
			f.spends(100, func() { f.Expect("429", "/?usage=7") })
		},
		"by status, with a ban": func(f *fixture, algorithm string) {
			for _, reserve := range []string{"reserve on", "reserve off"} {
				f.Load(tokens(algorithm, reserve, "count status 2xx", "ban 9h") + f.Backend(model))
				f.spends(0, func() { f.Expect("404", "/?status=404&usage=30") })
				f.spends(6000, func() { f.Expect("200", "/?usage=6000&events=1") })
				f.Expect("429", "/").Has("Retry-After", "32400")
			}
		},
		"a stream that spans a reload is charged": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := tokens(algorithm) + b.proxy
			f.Load(site)
			f.spends(900, func() {
				finish := b.hold(1, "/?hold&events=1&usage=900")
				f.Load(site)
				finish()
			})
		},
	}))
}

func TestRepliesThatAreLargeOrCannotBeRead(t *testing.T) {
	f := newFixture(t)
	if err := os.WriteFile(filepath.Join(f.Dir, "file"), []byte(`{"credits": 41}`), 0o600); err != nil {
		t.Fatal(err)
	}
	proxy := f.Backend(model)
	f.Load(zoneOf("tokens", "5000/1h 9/concurrent", "key global", "cost 100", "cost_body usage.total_tokens credits") +
		"handle /file {\nroot " + f.Dir + "\nfile_server\n}\nhandle /forced {\n" + proxy + " {\nheader_up Accept-Encoding gzip\n}\n}\n" + proxy)
	f.spends(2000, func() { f.overNetwork("/?usage=2000&text=50000000", 0) })
	f.spends(41, func() { f.overNetwork("/file", 0) })
	f.spends(200, func() { f.Expect("200*2", "/forced?usage=7") })
	equal(t, "warnings", f.Logged("cost_body cannot read a compressed reply"), 1)
}
