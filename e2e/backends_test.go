package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// streamer is a backend whose responses last until a test ends them.
type streamer struct {
	proxy string // the directive that leads to it

	// ends tells any one stream how to end: by finishing, or with a panic.
	ends chan (func())

	mu            sync.Mutex
	running, most int
}

func startStreamer(t *testing.T) *streamer {
	s := &streamer{ends: make(chan func())}
	stream := func(begin func(), gone <-chan struct{}) {
		s.count(1)
		defer s.count(-1)
		begin()
		select {
		case end := <-s.ends:
			end()
		case <-gone:
		case <-t.Context().Done():
		}
	}
	socket := websocket.Handler(func(conn *websocket.Conn) {
		gone := make(chan struct{})
		go func() { _, _ = io.Copy(io.Discard, conn); close(gone) }()
		stream(func() { _, _ = io.WriteString(conn, "data: first\n") }, gone)
	})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") != "" {
			socket.ServeHTTP(w, r)
			return
		}
		stream(func() {
			w.Header().Set("Content-Type", "text/event-stream")
			_, _ = io.WriteString(w, "data: first\n")
			_ = http.NewResponseController(w).Flush()
		}, r.Context().Done())
	}))
	t.Cleanup(server.Close)
	s.proxy = "reverse_proxy " + server.Listener.Addr().String() + "\n"
	return s
}

func (s *streamer) count(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running += n
	s.most = max(s.most, s.running)
}

func (s *streamer) counts() (running, most int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.running, s.most
}

var protocols = []string{"events over HTTP/1.1", "events over HTTP/2", "WebSocket"}

var errRefused = errors.New("refused")

// open returns a stream once its first event has come.
func (n *node) open(protocol, path string) (io.ReadCloser, error) {
	stream, err := n.connect(protocol, path)
	if err != nil {
		return nil, err
	}
	n.t.Cleanup(func() { _ = stream.Close() })
	_, err = bufio.NewReader(stream).ReadString('\n')
	return stream, err
}

func (n *node) connect(protocol, path string) (io.ReadCloser, error) {
	if protocol == "WebSocket" {
		conn, err := websocket.Dial(strings.Replace(n.url, "http", "ws", 1)+path, "", n.url)
		if failure, ok := errors.AsType[*websocket.DialError](err); ok && errors.Is(failure.Err, websocket.ErrBadStatus) {
			return nil, errRefused
		}
		return conn, err
	}
	var only http.Protocols
	only.SetUnencryptedHTTP2(strings.HasSuffix(protocol, "2"))
	only.SetHTTP1(!only.UnencryptedHTTP2())
	client := &http.Client{Transport: &http.Transport{Protocols: &only, DisableKeepAlives: true}}
	response, err := client.Get(n.url + path)
	switch {
	case err != nil:
		return nil, err
	case response.StatusCode == http.StatusTooManyRequests:
		return nil, errors.Join(errRefused, response.Body.Close())
	}
	return response.Body, nil
}

// opens tries several streams at once, on the nodes in turn, and checks how many run.
func (f fleet) opens(protocol, path string, want, tried int) (streams []io.ReadCloser) {
	f[0].t.Helper()
	var mu sync.Mutex
	inParallel(tried, tried, func(i int) reply {
		stream, err := f[i%len(f)].open(protocol, path)
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			streams = append(streams, stream)
		} else if !errors.Is(err, errRefused) {
			f[0].t.Errorf("%s: %v", protocol, err)
		}
		return reply{}
	})
	if len(streams) != want {
		f[0].t.Fatalf("%s: %d of %d run; want %d", protocol, len(streams), tried, want)
	}
	return streams
}

func (n *node) awaitSlots(zone string, held int) {
	n.t.Helper()
	n.await(fmt.Sprint(held, " slots to be held"), func() bool {
		usage := n.admin(http.MethodPost, "/sliding_ratelimit/zones/"+zone+"/inspect", `{"ip": "127.0.0.1"}`)
		return strings.Contains(usage.body, fmt.Sprintf(`"window":"concurrent","used":%d,`, held))
	})
}

func TestTwoOfSixStreamsRun(t *testing.T) {
	forStores(t, "memory redis cluster sharded postgres", func(t *testing.T, s *server) {
		backend := startStreamer(t)
		site := zoneAt("refusing", "2/concurrent", s.block(patient)) + zoneAt("waiting", "2/concurrent", "max_wait 1m", s.block(patient)) + backend.proxy
		f := fleet{startCaddy(t, site)}
		if s.line != nil {
			f = append(f, startCaddy(t, site))
		}
		finish := func() {}
		for _, protocol := range protocols {
			first := f.opens(protocol, "/refusing", 2, 6)
			for _, endOne := range []func(){
				func() { _ = first[0].Close() },
				func() { backend.ends <- finish },
				func() { backend.ends <- func() { panic(http.ErrAbortHandler) } },
			} {
				endOne()
				f[0].awaitSlots("refusing", 1)
				f.opens(protocol, "/refusing", 1, 4)
				f[0].await("the backend to see two", func() bool { running, _ := backend.counts(); return running == 2 })
			}
			backend.ends <- finish
			backend.ends <- finish
			f[0].awaitSlots("refusing", 0)
		}

		backend.mu.Lock()
		backend.most = 0
		backend.mu.Unlock()
		for _, protocol := range protocols {
			var ender sync.WaitGroup
			ender.Go(func() {
				f[0].await("four to wait", func() bool {
					return f[0].metric(`waiting_requests{zone="waiting"}`)+f[len(f)-1].metric(`waiting_requests{zone="waiting"}`) == float64(8/len(f))
				})
				for range 6 {
					backend.ends <- finish
				}
			})
			f.opens(protocol, "/waiting", 6, 6)
			ender.Wait()
			f[0].awaitSlots("waiting", 0)
		}
		if _, most := backend.counts(); most != 2 {
			t.Errorf("the backend saw %d at once", most)
		}
	})
}

func TestAKilledNodesSlotsReturnAndAnothersStay(t *testing.T) {
	forStores(t, "redis postgres", func(t *testing.T, s *server) {
		site := zoneAt("api", "3/concurrent 100/1h", s.block(patient)) + startStreamer(t).proxy
		living, dying := startCaddy(t, site), startCaddy(t, site)
		streams := fleet{living}.opens("WebSocket", "/api", 1, 1)
		fleet{dying}.opens("WebSocket", "/api", 2, 3)
		dying.Kill()
		killed := time.Now()
		living.awaitSlots("api", 1)
		if took := time.Since(killed); took > 30*time.Second {
			t.Errorf("it took %s", took)
		}
		// The first stream is older than those whose slots have expired.
		streams = append(streams, fleet{living}.opens("WebSocket", "/api", 2, 3)...)
		shown, _ := living.cli("inspect", "api", "127.0.0.1")
		contains(t, shown, "concurrent  3 of 3", "5 of 100")

		// Caddy's proxy has a data race if it stops while a WebSocket is closing.
		for _, stream := range streams {
			_ = stream.Close()
		}
		living.awaitSlots("api", 0)
	})
}

func TestABurstWaitsForRoom(t *testing.T) {
	forStores(t, "memory redis postgres", func(t *testing.T, s *server) {
		n := startCaddy(t, "log\n"+zoneAt("api", "2/3s", "max_wait 7500ms", s.block(patient))+"respond 200")
		n.expect("/api", []int{200}, "X-Key", "connects to the store")
		if got, want := inParallel(10, 10, func(int) reply { return n.get("/api") }), (map[int]int{200: 6, 429: 4}); !maps.Equal(got, want) {
			t.Errorf("got %v; want %v", got, want)
		}
		n.await("the access log", func() bool { return len(n.logged("handled request")) == 11 })
		waited := strings.Count(n.Log(), `"decision":"allowed","key":"127.0.0.1","waited":`)
		if counted := n.metric(`wait_duration_seconds_count{zone="api"}`); waited != 4 || counted != 4 {
			t.Errorf("the access log has %d waits, and the metric %v", waited, counted)
		}
	})
}

func TestAFloodWaitsForSlotsAndAllOfItIsServed(t *testing.T) {
	forFleets(t, func(block string) string {
		return zoneAt("api", "4/concurrent 1000000/1h", "max_wait 4m", block)
	}, func(t *testing.T, f fleet) {
		const keys = 5
		if got, _ := f.flood("/api", scaled(4000), keys, scaled(4000)); !maps.Equal(got, map[int]int{200: keys * scaled(4000)}) {
			t.Errorf("got %v", got)
		}
		f[0].awaitUsage("api", "0", scaled(4000))
		f[0].awaitUsage("api", "0", 0) // of the slots
	})
}

func TestAStopThatIsKilledWhileItWaitsForAStreamHasSaved(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "1/1h", "memory {\npersist .\n}")+startStreamer(t).proxy)
	size := func() int {
		saved, _ := os.ReadFile(filepath.Join(n.dir, "api.log.counts"))
		return len(saved)
	}
	n.await("the first saving", func() bool { return size() > 0 })
	empty := size()
	fleet{n}.opens("events over HTTP/1.1", "/api", 1, 1)

	began := time.Now()
	if err := syscall.Kill(n.PID(), syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	n.await("the next", func() bool { return size() > empty })
	if took := time.Since(began); took > 20*time.Second {
		t.Errorf("it took %s, so it was only the usual one", took)
	}
	n.Kill()
	n.Start()
	n.expect("/api", []int{429})
}

func TestCountsPersistOverRestarts(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "3/1h", "ban 2h", "memory {\npersist\n}")+zoneAt("blocked", "1/1h", "memory {\npersist Caddyfile/limits\n}"))
	contains(t, n.awaitLog("counts cannot be saved"), `"zone":"blocked"`, "not a directory")
	n.expect("/blocked", []int{200, 429})
	n.expect("/api", []int{200, 200})
	n.expect("/api", []int{200, 200, 200, 429}, "X-Key", "banned")

	restart := func(signal syscall.Signal, meanwhile func()) {
		n.Stop(signal)
		meanwhile()
		n.client.CloseIdleConnections()
		n.Start()
	}
	restart(syscall.SIGTERM, func() {})
	restart(syscall.SIGKILL, func() {})
	n.expect("/api", []int{200, 429})
	if wait := n.get("/api", "X-Key", "banned").header.Get("Retry-After"); wait < "7000" || len(wait) != 4 {
		t.Errorf("the banned key is to wait %s s", wait)
	}

	restart(syscall.SIGTERM, func() {
		if err := os.Truncate(filepath.Join(n.dir, "caddy", "sliding_ratelimit", "api.log.counts"), 40); err != nil {
			t.Fatal(err)
		}
	})
	contains(t, n.awaitLog("saved counts cannot be loaded"), "cut short or damaged", "api.log.counts.damaged")
	n.expect("/api", []int{200, 200, 200, 429})
}

func TestUploadsThatStallGiveTheirSlotsToAnotherClient(t *testing.T) {
	t.Parallel()
	const slots = 20
	g := newGate()
	n := startCaddy(t, fmt.Sprintf("sliding_ratelimit /refusing %[1]d/concurrent {\nkey global\n}\nsliding_ratelimit /waiting %[1]d/concurrent {\nkey global\nmax_wait 25s\n}\n", slots)+
		startBackend(t, func(_ http.ResponseWriter, r *http.Request) {
			g.reached.Add(1)
			_, _ = io.Copy(io.Discard, r.Body)
		}))
	answers := make(chan string, 2*slots)
	for i := range 2 * slots {
		conn, err := net.Dial("tcp", testserver.Address(n.port))
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = conn.Close() }()
		_, _ = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n%9000s", []string{"/refusing", "/waiting"}[i%2], "")
		go func() {
			line, _ := bufio.NewReader(conn).ReadString('\n')
			answers <- line
		}()
	}
	n.await("the uploads to hold every slot", func() bool { return g.reached.Load() == 2*slots })

	other := []string{"X-Forwarded-For", "192.0.2.7"}
	n.expect("/waiting", []int{200}, other...)
	n.await("the other zone to let it in", func() bool { return n.get("/refusing", other...).status == http.StatusOK })
	for range 2 {
		contains(t, <-answers, " 408 ")
	}
}
