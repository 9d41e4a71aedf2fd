package integration

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testcaddy"
)

func TestCountingByStatus(t *testing.T) {
	guard := func(options ...string) string { return zoneOf("login", "3/5m", append(options, "count status 401")...) }
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"only failed logins count": func(f *fixture, algorithm string) {
			f.Load(guard(algorithm) + basicAuth)
			f.Expect("200*10", "/", login("ada", "right")...).Has("RateLimit-Remaining", "3")
			f.Expect("401*3 429", "/", login("ada", "wrong")...)
			f.Expect("429", "/", login("ada", "right")...)
		},
		"parallel good requests all pass, and three bad ones reach the backend": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(guard(algorithm, "ban 1h") + b.proxy)
			overlapping := func(target string, admitted int) map[int]int {
				wait := f.parallel(30, target)
				f.awaitWaiters("login", 27)
				for range admitted {
					b.next().release()
				}
				return wait()
			}
			equal(f, "good requests", overlapping("/?hold", 30), map[int]int{200: 30})
			equal(f, "bad requests", overlapping("/?hold&status=401", 3), map[int]int{401: 3, 429: 27})
			equal(f, "requests at the backend", b.reached.Load(), 33)
			f.Expect("429", "/").Has("Retry-After", "3600")
		},
		"a class matches, written or returned": func(f *fixture, algorithm string) {
			f.Load(zoneOf("z", "2/1m", "count status 4xx", algorithm) + "error /error 404\nerror /broken 500\nrespond /written 403")
			f.Expect("500*3", "/broken")
			f.Expect("404", "/error").Has("RateLimit-Remaining", "1")
			f.Expect("403 429", "/written")
		},
		"hanging up dodges no count": func(f *fixture, algorithm string) {
			hangUp := make(chan context.CancelFunc, 1)
			f.Load(guard(algorithm) + f.Backend(func(_ http.ResponseWriter, r *http.Request) {
				(<-hangUp)()
				<-r.Context().Done()
			}))
			for range 3 {
				ctx, cancel := context.WithCancel(f.Context())
				hangUp <- cancel
				f.Serve(testcaddy.NewRequest("/").WithContext(ctx))
			}
			if wait := f.Expect("429", "/").Header().Get("Retry-After"); wait == "1" {
				f.Error("the charges are still pending")
			}
		},
		"nor does a panic": func(f *fixture, algorithm string) {
			f.Load(guard(algorithm) + "abort")
			for range 3 {
				func() {
					defer func() { equal[any](f, "panic", recover(), http.ErrAbortHandler) }()
					f.Get("/")
				}()
			}
			if wait := f.Expect("429", "/").Header().Get("Retry-After"); wait == "1" {
				f.Error("the charges are still pending")
			}
		},
		"a pending good request starts no ban": func(f *fixture, algorithm string) {
			arrived, proceed := make(chan struct{}), make(chan struct{})
			f.Load(guard(algorithm, "ban 1h") + "respond /bad 401\nrespond /good 200\n" + f.Backend(func(http.ResponseWriter, *http.Request) {
				arrived <- struct{}{}
				<-proceed
			}))
			slow := f.parallel(1, "/")
			<-arrived
			f.Expect("401 401", "/bad")
			close(proceed)
			equal(f, "the slow request", slow(), map[int]int{200: 1})
			f.Expect("200", "/good")
			f.Expect("401", "/bad").Has("RateLimit", `"login";r=0;t=3600`)
			equal(f, "bans", f.Metric("bans_total"), 1)
		},
	}))
}

func TestCountingAttempts(t *testing.T) {
	everyStore(t, map[string]func(*fixture){
		"attempts keep a hammering client out": func(f *fixture) {
			f.Load(zoneOf("api", "2/10s", "count attempts"))
			f.Expect("200 200", "/")
			f.At(9 * time.Second)
			f.Expect("429", "/").Has("Retry-After", "1")
			f.Expect("429", "/").Has("Retry-After", "10")
			f.At(19 * time.Second)
			f.Expect("200", "/")
		},
	})
}

func TestWithoutAReservation(t *testing.T) {
	scanners := func(options ...string) string {
		return zoneOf("z", "5/1m", append(options, "count status 4xx", "reserve off", "ban 1h")...)
	}
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"good requests are never delayed, and the fifth failure bans": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(scanners(algorithm) + b.proxy)
			finish := b.hold(20, "/?hold")
			equal(f, "what is kept", fmt.Sprint(f.Dump(), f.Metric("keys")), "0")
			f.Expect("404*4", "/?status=404").Has("RateLimit-Remaining", "1")
			f.Expect("200", "/").Has("RateLimit-Remaining", "1")
			f.Expect("404 429", "/?status=404").Has("Retry-After", "3600")
			equal(f, "the good requests", finish(), map[int]int{200: 20})
			f.standing("z", "5, banned for 1h0m0s")
		},
		"a hang-up or a panic costs nothing": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(scanners(algorithm) + "abort /panic\n" + b.proxy)
			for range 5 {
				ctx, hangUp := context.WithCancel(f.Context())
				go func() { <-b.arrived; hangUp() }()
				f.Serve(testcaddy.NewRequest("/?hold").WithContext(ctx))
			}
			func() {
				defer func() { equal[any](f, "panic", recover(), http.ErrAbortHandler) }()
				f.Get("/panic")
			}()
			f.standing("z", "0")
		},
		"failures that are under way overshoot": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(scanners(algorithm) + b.proxy)
			equal(f, "the failures", b.hold(8, "/?hold&status=404")(), map[int]int{404: 8})
			f.standing("z", "8, banned for 1h0m0s")
			equal(f, "bans", f.Metric("bans_total"), 1)
		},
		"a failure costs what the request or its response says": func(f *fixture, algorithm string) {
			f.Load(scanners(algorithm, "cost 2", "cost_header X-Cost") + f.Backend(obedient))
			f.Expect("200", "/?cost=3")
			f.Expect("404", "/?status=404")
			f.Expect("404", "/?status=404&cost=1")
			f.standing("z", "3")
		},
		"observing counts alike": func(f *fixture, algorithm string) {
			f.Load(scanners(algorithm, "mode observe") + f.Backend(obedient))
			f.Expect("404*7", "/?status=404")
			f.standing("z", "5, banned for 1h0m0s")
		},
		"reservations from before a reload start no ban": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(zoneOf("z", "5/1m", algorithm, "count status 4xx") + b.proxy)
			finish := b.hold(4, "/?hold")
			f.Load(scanners(algorithm) + b.proxy)
			f.Expect("404", "/?status=404")
			finish()
			f.standing("z", "1")
		},
	}))
}

func TestASuccessClearsFailures(t *testing.T) {
	const ada, fails = "username=ada", "/?status=401"
	site := func(options ...string) string {
		return zoneOf("login", "5/10m", append(options, byAccount, "count status 401", "reset_on 2xx 302", "ban 1h")...)
	}
	standing := func(f *fixture, want string) {
		f.Helper()
		var usage admin.Usage
		_ = json.Unmarshal([]byte(f.admin("login/inspect", `{"key": "ada"}`)), &usage)
		equal(f, "usage and ban", fmt.Sprint(usage.Windows[0].Used, " ", usage.Banned), want)
	}
	everyStore(t, bothAlgorithms(map[string]func(*fixture, string){
		"four failures, a success and one more": func(f *fixture, algorithm string) {
			for _, reserve := range []string{"reserve on", "reserve off"} {
				f.Load(site(algorithm, reserve, "headers draft-6") + f.Backend(obedient))
				f.posts("401*4", fails, ada)
				f.posts("200", "/", ada).Has("RateLimit-Remaining", "5")
				f.posts("401", fails, ada)
				standing(f, "1 false")
				f.posts("403", "/?status=403", ada)
				standing(f, "1 false")
				f.admin("login/reset", `{"key": "ada"}`)
			}
		},
		"what needs no password, or has no key, clears nothing": func(f *fixture, algorithm string) {
			f.Load("route {\n" + site(algorithm) + zoneOf("closed", "/closed 0/1m") + f.Backend(obedient) + "\n}")
			f.posts("401*2", fails, ada)
			f.Expect("200", "/login?username=ada")
			for _, method := range []string{"GET", "get", "HEAD", "OPTIONS"} {
				r := newPost("/", ada)
				r.Method = method
				equal(f, method, f.Serve(r).Code, 200)
			}
			grpc := newPost("/closed", ada)
			grpc.Header.Set("Content-Type", "application/grpc")
			f.Serve(grpc).Has("Grpc-Status", "8")
			standing(f, "2 false")

			f.posts("401*2", fails, "password=x")
			f.posts("200", "/", "password=x")
			f.standing("login", "2")
		},
		"pending charges stay, and then settle as ever": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(site(algorithm) + b.proxy)
			var held sync.WaitGroup
			var releases []func()
			for i, target := range []string{"/?hold&status=401", "/?hold&status=403"} {
				held.Go(func() { f.Serve(newPost(target, ada)) })
				releases = append(releases, b.next().release)
				f.At(time.Duration(i+1) * time.Second)
				f.posts("401", fails, ada)
			}
			f.posts("200", "/", ada)
			standing(f, "2 false")
			for _, release := range releases {
				release()
			}
			held.Wait()
			standing(f, "1 false")
		},
		"a ban stays": func(f *fixture, algorithm string) {
			b := f.slowBackend()
			f.Load(site(algorithm, "reserve off") + b.proxy)
			var held sync.WaitGroup
			held.Go(func() { f.Serve(newPost("/?hold", ada)) })
			success := b.next()
			f.posts("401*5 429", fails, ada)
			success.release()
			held.Wait()
			standing(f, "0 true")
			f.posts("429", "/", ada).Has("Retry-After", "3600")
		},
	}))
}

// With a limit of 1, each of these passes only if the one before was refunded
// when its response began, and not when it ended.
func TestStreamsPassThroughAZoneThatCountsByStatus(t *testing.T) {
	f := newFixture(t)
	if err := os.WriteFile(filepath.Join(f.Dir, "file"), []byte("content"), 0o600); err != nil {
		t.Fatal(err)
	}
	f.Load(zoneOf("z", "1/1m", "count status 401") + "handle /file {\nroot " + f.Dir + "\nfile_server\n}\n" +
		f.Backend(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/socket":
				websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }).ServeHTTP(w, r)
			case "/events":
				w.Header().Set("Content-Type", "text/event-stream")
				_, _ = io.WriteString(w, "data: first\n")
				_ = http.NewResponseController(w).Flush()
				<-r.Context().Done()
			case "/hints":
				w.WriteHeader(http.StatusEarlyHints)
				w.WriteHeader(http.StatusUnauthorized)
			}
		}))

	socket, err := websocket.Dial("ws://"+f.Address+"/socket", "", "http://"+f.Address)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = socket.Close() }()
	_, _ = io.WriteString(socket, "echo\n")
	echo, _ := bufio.NewReader(socket).ReadString('\n')
	equal(t, "the socket's reply", echo, "echo\n")

	hints := 0
	get := func(major int, path string) *http.Response {
		var protocols http.Protocols
		protocols.SetHTTP1(major == 1)
		protocols.SetUnencryptedHTTP2(major == 2)
		trace := &httptrace.ClientTrace{Got1xxResponse: func(int, textproto.MIMEHeader) error { hints++; return nil }}
		request, _ := http.NewRequestWithContext(httptrace.WithClientTrace(t.Context(), trace), http.MethodGet, "http://"+f.Address+path, nil)
		transport := &http.Transport{Protocols: &protocols}
		response, err := transport.RoundTrip(request)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = response.Body.Close(); transport.CloseIdleConnections() })
		equal(t, "the protocol", response.ProtoMajor, major)
		return response
	}
	for major := 1; major <= 2; major++ {
		for path, want := range map[string]string{"/events": "data: first\n", "/file": "content"} {
			response := get(major, path)
			line, _ := bufio.NewReader(response.Body).ReadString('\n')
			equal(t, path, line+response.Header.Get("RateLimit-Remaining"), want+"1")
		}
	}
	equal(t, "the status after a hint", get(2, "/hints").StatusCode, 401)
	equal(t, "hints", hints, 1)
	equal(t, "the status after that", get(1, "/file").StatusCode, 429)
}

func TestAThirdLoginWaitsForTwoThatArePending(t *testing.T) {
	f := newFixture(t)
	backend := f.slowBackend()
	f.Load(zoneOf("z", "2/10m", "count status 401") + backend.proxy)
	first, second := backend.hold(1, "/?hold"), backend.hold(1, "/?hold&status=401")
	third := f.parallel(1, "/?hold&status=401")
	f.awaitWaiters("z", 1)
	equal(t, "good logins", first()[200], 1)
	backend.next().release()
	equal(t, "bad logins", second()[401]+third()[401], 2)
	f.Expect("429", "/")
}
