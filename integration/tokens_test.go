package integration

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// model answers as its query says: with so many events or bytes of text, and then usage if
// there is any. It can hang before or after the end, or break off.
func model(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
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
	response, err := (&http.Client{Transport: transport}).Post("http://"+f.Address+target, "application/json", strings.NewReader("{}"))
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
				{"usage=7", 0, 7}, {"", 0, 100}, {"events=700", 0, 701}, {"events=5", 0, 100},
				{"events=300&then=hang", 300, 301}, {"events=2&then=hang", 2, 100}, {"events=150&prompt=1000&then=hang", 151, 1150},
				{"events=150&prompt=1000&then=break", 0, 1150}, {"events=150&usage=40&then=linger", 152, 40},
				{"status=500", 0, 0}, {"status=400&usage=30", 0, 30},
			} {
				f.spends(c.want, func() { f.overNetwork("/?"+c.query, c.events) })
			}
		},
		"a failed dial and a refusal cost nothing, unless the upstream has answered": func(f *fixture, algorithm string) {
			late := " {\nhandle_response {\n" + zoneOf("late", "0/1m") + "}\n}\n"
			f.Load("route {\n" + tokens(algorithm) + zoneOf("closed", "/closed 0/1m") +
				"reverse_proxy /down " + testserver.Address(testserver.Port(f)) + "\n" + f.Backend(model) + late + "}")
			f.spends(0, func() { f.posts("502", "/down", "{}") })
			f.spends(0, func() { f.posts("429", "/closed", "{}") })
			f.spends(100, func() { f.posts("429", "/?usage=7", "{}") })
		},
		"by status, with a ban": func(f *fixture, algorithm string) {
			for _, reserve := range []string{"reserve on", "reserve off"} {
				f.Load(tokens(algorithm, reserve, "count status 2xx", "ban 9h") + f.Backend(model))
				f.spends(0, func() { f.Expect("404", "POST /?status=404&usage=30") })
				f.spends(6000, func() { f.Expect("200", "POST /?usage=6000&events=1") })
				f.Expect("429", "/").Has("Retry-After", "32400")
			}
		},
		"a stream that spans a reload is charged": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			site := tokens(algorithm) + b.proxy
			f.Load(site)
			f.spends(900, func() {
				finish := b.hold(1, "POST /?hold&events=1&usage=900")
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
	f.spends(41, func() { f.Expect("200", "/file") })
	f.spends(200, func() { f.Expect("200*2", "/forced?usage=7") })
	equal(t, "warnings", f.Logged("cost_body cannot read a compressed reply"), 1)
}

func gzipped(text string) string {
	var compressed bytes.Buffer
	w := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return compressed.String()
}

func promptOf(bytes int) string {
	return `{"prompt": "` + strings.Repeat("a", bytes-len(`{"prompt": ""}`)) + `"}`
}

func TestEveryTokenIsChargedOnce(t *testing.T) {
	everyStore(t, map[string]func(*fixture){"": func(f *fixture) {
		f.Load(zoneOf("tokens", "9000000/1h 9/concurrent", "key global", "cost 1000", "cost_body llm") +
			"reverse_proxy /down " + testserver.Address(testserver.Port(f)) + "\n" + f.Backend(model))
		large := promptOf(400_000)
		for _, c := range []struct {
			target, body string
			want         int64
		}{
			{"/?events=5", large, 100_005},
			{"/?events=5", `{"image_url": {"url": "data:image/png;base64,` + strings.Repeat("A", 1<<20) + `"}}`, 1012},
			{"/?events=5&usage=77", large, 77},
			{"/?events=3000&prompt=20", large, 3020},
			{"/?status=429", large, 0}, {"/?status=500", large, 0}, {"/down", large, 0},
			{"/v1/messages/count_tokens", large, 0}, {"/v1beta/models/m:countTokens", large, 0}, {"/v1/responses/r/cancel", "", 0},
			{"/v1/messages/count_tokens?usage=77", large, 77}, {"/v1/tokenize?events=5", large, 100_005},
		} {
			f.spends(c.want, func() { f.Serve(newPost(c.target, c.body)) })
		}
		f.spends(100_005, func() { f.posts("200", "/?events=5", gzipped(large), "Content-Encoding", "gzip") })
		f.spends(9000, func() {
			for _, method := range []string{"POST", "GET", "GET", "HEAD", "OPTIONS", "DELETE"} {
				f.Expect("200", method+" /v1/responses/r?usage=9000")
			}
		})
		f.spends(1000, func() { f.Expect("200", "/v1/realtime", "Sec-WebSocket-Version", "13") })
		equal(f, "replies that were estimated", f.Metric("metered_replies_total", "estimated"), 6)
		equal(f, "and reported", f.Metric("metered_replies_total", "reported"), 3)
	}})
}

// sendAndLeave returns the function that hangs up.
func (f *fixture) sendAndLeave(target, body string) (leave func()) {
	conn, err := net.Dial("tcp", f.Address)
	if err == nil {
		_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", target, len(body), body)
	}
	if err != nil {
		f.Fatal(err)
	}
	return func() { _ = conn.Close() }
}

func TestAClientThatLeavesPaysOnlyForWhatTheUpstreamHasGot(t *testing.T) {
	f := newFixture(t)
	arrived := make(chan int, 2)
	f.Load(zoneOf("tokens", "9000000/1h 1/concurrent", "key global", "cost 1000", "cost_body llm", "max_wait 1m", "max_body 200KB") +
		f.Backend(func(_ http.ResponseWriter, r *http.Request) {
			text, _ := io.ReadAll(r.Body)
			arrived <- len(text)
			<-r.Context().Done()
		}))
	f.spends(25_000+30_000, func() {
		leaveUpstream := f.sendAndLeave("/", promptOf(100_000))
		equal(f, "the first prompt's bytes", <-arrived, 100_000)
		leaveQueue := f.sendAndLeave("/", promptOf(110_000))
		f.awaitWaiters("tokens", 1)
		leaveQueue()
		f.awaitWaiters("tokens", 0)

		leaveLast := f.sendAndLeave("/", promptOf(120_000))
		f.awaitWaiters("tokens", 1)
		leaveUpstream()
		equal(f, "the next prompt's bytes", <-arrived, 120_000)
		leaveLast()
	})
}

func TestAWaiterWhoseUploadStallsIsStillAnswered(t *testing.T) {
	f := newFixture(t)
	b := f.slowBackend()
	f.Load(zoneOf("z", "1/concurrent", "key global", "max_wait 10ms") + b.proxy)
	defer b.hold(1, "/?hold")()
	conn, err := net.Dial("tcp", f.Address)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\nabc")
	_ = conn.SetReadDeadline(time.Now().Add(30 * time.Second))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	equal(t, "the answer", line, "HTTP/1.1 429 Too Many Requests\r\n")
}

func TestACompressedRequestIsReadWithinMaxBody(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "1/1m", "key {body.model}", "on_missing_key reject", "max_body 64KiB", "response openai") + f.Backend(echo))
	sent := gzipped(`{"model": "large"}`)
	f.posts("200", "/", sent, "Content-Encoding", "gzip").Says(sent)
	f.posts("429", "/", `{"model": "large"}`)
	f.posts("413", "/", gzipped(promptOf(1<<20)), "Content-Encoding", "gzip")
	f.posts("400", "/", sent[:len(sent)-4], "Content-Encoding", "gzip")
}

func TestOpenAIsFieldsTellOfTheClientsQuota(t *testing.T) {
	f := newFixture(t)
	f.Load(blockOf("route", zoneOf("requests", "9/1m 2/calendar-month", "response openai"), zoneOf("tokens", "5000/1m", "cost 100", "cost_body llm", "response openai")) +
		f.Backend(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("X-Ratelimit-Limit-Tokens", "30000000")
			w.Header().Set("X-Ratelimit-Remaining-Project-Tokens", "7")
			model(w, r)
		}))
	f.At(time.Millisecond)
	f.posts("200", "/?usage=6000", "{}").Has("X-Ratelimit-Limit-Tokens", "5000", "X-Ratelimit-Remaining-Tokens", "4900", "X-Ratelimit-Reset-Tokens", "1m0s",
		"X-Ratelimit-Limit-Requests", "2", "X-Ratelimit-Remaining-Requests", "1", "X-Ratelimit-Remaining-Project-Tokens", "")
	f.posts("429", "/", "{}").Has("X-Should-Retry", "true", "Retry-After-Ms", "59999", "X-Ratelimit-Remaining-Tokens", "0")

	f.At(2 * time.Minute)
	spent := f.posts("200 429", "/?usage=1", "{}").Has("X-Should-Retry", "false").Body.String()
	equal(f, "whether "+spent+" has the date", strings.Contains(spent, `-01 00:00 UTC","type":"insufficient_quota","param":null,"code":"insufficient_quota"`), true)
}

func TestAMinutesWaitThatIsRoundedUpIsStillRetried(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("late", "/late 1/60500ms", "response openai"))
	f.Expect("200 429", "/late").Has("Retry-After", "61", "X-Should-Retry", "true", "Retry-After-Ms", "59999")
}

func TestConnectClientsGetTheirOwnError(t *testing.T) {
	f := newFixture(t)
	f.Load(zoneOf("z", "0/1m"))
	const failure = `{"code":"resource_exhausted","message":"This request exceeds the limit"}`
	f.Expect("429", "POST /", "Connect-Protocol-Version", "1").Says(failure)
	f.Expect("429", "/?connect=v1&encoding=json").Says(failure)
	f.Expect("200", "POST /", "Content-Type", "application/connect+json").Has("Content-Type", "application/connect+json").Says("\x02\x00\x00\x00\x52" + `{"error":` + failure + "}")
}

func TestTheAccessLogHasTheKeyAndTheSettledCost(t *testing.T) {
	f := newFixture(t)
	f.Load("log\n" + zoneOf("tokens", "/llm 5000/1m", "key {header.X-Org}", "show_keys", "cost 100", "cost_body llm") + zoneOf("site", "2/1m") + f.Backend(model))
	f.posts("200", "/llm?usage=77", "{}", "X-Org", "acme")
	f.Expect("200 429", "/")
	for _, want := range []string{
		`{"zone":"tokens","decision":"allowed","key":"acme","cost":77}`, `{"zone":"site","decision":"allowed","key":"192.0.2.1"}`, `{"zone":"site","decision":"refused","key":"192.0.2.1"}`,
	} {
		equal(f, "lines with "+want, strings.Count(f.LogText(), want), 1)
	}
}
