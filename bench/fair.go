package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
)

// Each overload meets a backend of four workers, which take 50 ms unless a request says otherwise.
const (
	workers, usualMillis = 4, 50
	overloadFor          = 7 * time.Second
	warmsUpIn            = 2 * time.Second
)

// knownSecret lets the benchmark make the cookies of visitors who came earlier.
type knownSecret struct{}

func (knownSecret) Load() (string, error) { return "v1 1 " + strings.Repeat("5e", 32), nil }
func (knownSecret) Store(string) error    { return nil }

func cookieAged(age time.Duration) string {
	secret := visitor.Secret{Now: func() time.Time { return time.Now().Add(-age) }, Places: []visitor.Place{knownSecret{}}, Known: new(visitor.Keys)}
	h := http.Header{}
	secret.Give(h, &http.Request{Host: "127.0.0.1"}, false)
	return cookieIn(h)
}

func cookieIn(h http.Header) string {
	cookie, _, _ := strings.Cut(h.Get("Set-Cookie"), ";")
	return cookie
}

// overload is one load's run through one proxy. Only what begins after it has warmed up counts.
type overload struct {
	ctx     context.Context
	url     string
	client  *http.Client
	began   time.Time
	clients sync.WaitGroup

	mu            sync.Mutex
	running, most int
	busy          map[string]time.Duration // of the backend, by tenant
	seconds       map[string]series        // of the visits that were served, by kind
	visits        map[string]int
}

func (o *overload) counts(at time.Time) bool {
	since := at.Sub(o.began)
	return since >= warmsUpIn && since < overloadFor
}

func (o *overload) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	millis, _ := strconv.Atoi(r.Header.Get("X-Millis"))
	began := time.Now()
	o.mu.Lock()
	o.running++
	o.most = max(o.most, o.running)
	o.mu.Unlock()
	time.Sleep(time.Duration(cmp.Or(millis, usualMillis)) * time.Millisecond)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.running--; o.counts(began) {
		o.busy[r.Header.Get("X-Org")] += time.Since(began)
	}
}

func (o *overload) ask(headers ...string) (served bool, h http.Header) {
	r, _ := http.NewRequest(http.MethodGet, o.url, nil)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := o.client.Do(r)
	if err != nil {
		return false, nil
	}
	_, _ = io.Copy(io.Discard, response.Body)
	_ = response.Body.Close()
	return response.StatusCode == http.StatusOK, response.Header
}

// visit times a kind of client.
func (o *overload) visit(kind string, served func() bool) {
	began := time.Now()
	if wasServed := served(); o.counts(began) {
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.visits[kind]++; wasServed {
			o.seconds[kind] = append(o.seconds[kind], time.Since(began).Seconds())
		}
	}
}

func (o *overload) served(kind string) float64 {
	return float64(len(o.seconds[kind])) / float64(o.visits[kind])
}

func (o *overload) outcome(kind string) string {
	if len(o.seconds[kind]) == 0 {
		return "0%"
	}
	return fmt.Sprintf("%.0f%% within %.2f s", 100*o.served(kind), o.seconds[kind].quantile(0.95))
}

// keep has so many connections ask again and again.
func (o *overload) keep(connections int, headers ...string) {
	for range connections {
		o.clients.Go(func() {
			for o.ctx.Err() == nil {
				o.ask(headers...)
			}
		})
	}
}

// each starts so many clients a second, whatever becomes of them.
func (o *overload) each(perSecond int, client func()) {
	o.clients.Go(func() {
		for n := 0; o.ctx.Err() == nil; n++ {
			time.Sleep(time.Until(o.began.Add(time.Duration((float64(n) + rand.Float64()) / float64(perSecond) * float64(time.Second)))))
			o.clients.Go(client)
		}
	})
}

var addresses atomic.Uint32

func browser(cookie string) []string {
	n := addresses.Add(1)
	return []string{"Sec-Fetch-Dest", "document", "Cookie", cookie, "X-Forwarded-For", fmt.Sprintf("10.%d.%d.%d", byte(n>>16), byte(n>>8), byte(n))}
}

// firstVisit follows one reload.
func (o *overload) firstVisit() bool {
	served, h := o.ask(browser("")...)
	if !served && h.Get("Refresh") != "" {
		time.Sleep(time.Second)
		served, _ = o.ask(browser(cookieIn(h))...)
	}
	return served
}

func (o *overload) swarm(bot func()) {
	o.each(10*workers*1000/usualMillis, bot)
	o.each(10, func() {
		o.visit("returning", func() bool { served, _ := o.ask(browser(cookieAged(2 * time.Hour))...); return served })
	})
	o.each(10, func() { o.visit("new", o.firstVisit) })
}

func (o *overload) swarmOutcome() string {
	return fmt.Sprintf("Returning %s; new %s", o.outcome("returning"), o.outcome("new"))
}

var overloads = []struct {
	name, fair string
	start      func(*overload)
	outcome    func(*overload) string
}{
	{"One tenant on 300 connections, five quiet ones", "{header.X-Org}", func(o *overload) {
		o.keep(300, "X-Org", "noisy")
		for tenant := range 5 {
			o.each(2, func() {
				o.visit("quiet", func() bool { served, _ := o.ask("X-Org", fmt.Sprint(tenant)); return served })
			})
		}
	}, func(o *overload) string {
		return fmt.Sprintf("Quiet %s; the backend %.0f%% busy", o.outcome("quiet"), 100*o.allBusy().Seconds()/(workers*(overloadFor-warmsUpIn).Seconds()))
	}},
	{"Requests of 20, 200 and 50 ms, the last of weight 2", "{header.X-Org}", func(o *overload) {
		o.keep(8, "X-Org", "a", "X-Millis", "20")
		o.keep(8, "X-Org", "b", "X-Millis", "200")
		o.keep(8, "X-Org", "c", "X-Weight", "2")
	}, func(o *overload) string {
		share := func(tenant string) float64 { return 100 * o.busy[tenant].Seconds() / o.allBusy().Seconds() }
		return fmt.Sprintf("Shares of %.0f, %.0f and %.0f", share("a"), share("b"), share("c"))
	}},
	{"A swarm at ten times capacity", "visitors", func(o *overload) { o.swarm(func() { o.ask(browser("")...) }) }, (*overload).swarmOutcome},
	{"The same, with no browser's headers", "visitors", func(o *overload) { o.swarm(func() { o.ask(browser("")[4:]...) }) }, (*overload).swarmOutcome},
	{"The same, and it takes the cookie", "visitors", func(o *overload) { o.swarm(func() { o.firstVisit() }) }, (*overload).swarmOutcome},
}

func (o *overload) allBusy() (sum time.Duration) {
	for _, busy := range o.busy {
		sum += busy
	}
	return sum
}

// fairSuite overloads a backend behind a fair cap, one that is first come first served, and HAProxy's.
func fairSuite(s *session) {
	binary, haproxy := s.buildCaddy(), testserver.Program(s, "HAPROXY", "haproxy", "/usr/sbin/haproxy")
	proxies := []string{"fair", "First come, first served", "HAProxy's maxconn"}
	var bars []bar
	heading("Overloads", append([]string{"Load"}, proxies...)...)
	for n, l := range overloads {
		cells := []string{l.name}
		for i, name := range proxies {
			o := &overload{busy: map[string]time.Duration{}, seconds: map[string]series{}, visits: map[string]int{}}
			backend, address := httptest.NewServer(o), testserver.Address(testserver.Port(s))
			command := func() *exec.Cmd {
				return exec.Command(haproxy, "-f", s.file("haproxy.cfg", fmt.Sprintf("global\n maxconn 4000\ndefaults\n mode http\n timeout queue 2s\n timeout connect 5s\n"+
					" timeout client 1m\n timeout server 1m\nlisten site\n bind %s\n server backend %s maxconn %d\n", address, backend.Listener.Addr(), workers)))
			}
			if i < 2 {
				command = cappedCaddy(s, binary, address, backend.URL, []string{l.fair, ""}[i])
			}
			proxy := testserver.Run(s, command, testserver.Listening(address))
			ctx, cancel := context.WithTimeout(context.Background(), overloadFor+time.Second)
			o.ctx, o.url, o.began, o.client = ctx, "http://"+address, time.Now(), &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 4000}}
			l.start(o)
			o.clients.Wait()
			cancel()
			proxy.Kill()
			if backend.Close(); o.most > workers {
				s.Fatalf("%s let %d run at once", name, o.most)
			}
			if cells = append(cells, l.outcome(o)); n == 2 {
				bars = append(bars, bar{name + ": returning", series{o.served("returning")}, i == 0}, bar{name + ": new", series{o.served("new")}, i == 0})
			}
		}
		row(cells...)
	}
	if *chartFile != "" {
		s.check(os.WriteFile(*chartFile, barChart("Share of real visitors served, in a swarm at ten times capacity", "Each caps the backend at four requests, with a wait of 2 s.", bars), 0o644))
	}
}

func cappedCaddy(s *session, binary, address, backend, fair string) func() *exec.Cmd {
	if strings.Contains(fair, "{") {
		fair += "\nweight {header.X-Weight}"
	}
	if fair != "" {
		fair = "fair " + fair
	}
	config := s.file("Caddyfile", fmt.Sprintf("{\nadmin off\npersist_config off\nservers {\ntrusted_proxies static 127.0.0.1\ntrusted_proxies_strict\n}\n}\n"+
		"http://%s {\nbind 127.0.0.1\nsliding_ratelimit %d/concurrent {\nkey global\nmax_wait 2s\n%s\n}\nreverse_proxy %s\n}\n", address, workers, fair, backend))
	return func() *exec.Cmd { return caddyWithKnownSecret(s, binary, config) }
}

func caddyWithKnownSecret(s *session, binary, config string) *exec.Cmd {
	home := filepath.Dir(config)
	text, _ := knownSecret{}.Load()
	s.check(os.MkdirAll(home+"/caddy/sliding_ratelimit", 0o700))
	s.check(os.WriteFile(home+"/caddy/sliding_ratelimit/visitor_secret", []byte(text), 0o600))
	cmd := exec.Command(binary, "run", "--config", config)
	cmd.Env = append(os.Environ(), "XDG_DATA_HOME="+home, "XDG_CONFIG_HOME="+home)
	return cmd
}
