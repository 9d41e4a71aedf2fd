package integration

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// obedient answers with the status and the cost that the query asks for.
func obedient(w http.ResponseWriter, r *http.Request) {
	status, _ := strconv.Atoi(r.URL.Query().Get("status"))
	w.Header()["X-Cost"], w.Header()["X-Tokens-Used"] = r.URL.Query()["cost"], r.URL.Query()["cost"]
	w.WriteHeader(cmp.Or(status, http.StatusOK))
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

// slowBackend is obedient, or a model if it is asked for usage, but keeps each request with hold in its query until the
// test lets it go. That is how these tests make requests overlap.
type slowBackend struct {
	f       *fixture
	proxy   string // the directive that leads to it
	reached atomic.Int64
	arrived chan arrival
}

// arrival is a request at the backend.
type arrival struct {
	id      string
	release func()
}

func (f *fixture) slowBackend() *slowBackend {
	b := &slowBackend{f: f, arrived: make(chan arrival, 1000)}
	b.proxy = f.Backend(func(w http.ResponseWriter, r *http.Request) {
		b.reached.Add(1)
		if r.URL.Query().Has("hold") {
			held, release := context.WithCancel(f.Context())
			defer release()
			b.arrived <- arrival{r.URL.Query().Get("hold"), release}
			<-held.Done()
		}
		if r.URL.Query().Has("usage") {
			model(w, r)
		} else {
			obedient(w, r)
		}
	}) + "\n"
	return b
}

// slowAuth returns a forward_auth that asks the backend of a proxy directive.
func slowAuth(proxy string) string {
	return "forward_auth " + strings.TrimSpace(strings.TrimPrefix(proxy, "reverse_proxy ")) + " {\nuri /?{query}\n}\n"
}

func (b *slowBackend) next() arrival {
	b.f.Helper()
	select {
	case a := <-b.arrived:
		return a
	case <-time.After(30 * time.Second):
		b.f.Fatal("no request reached the backend")
		return arrival{}
	}
}

// hold returns once n requests are at the backend. finish lets them go, and counts their statuses.
func (b *slowBackend) hold(n int, target string) (finish func() map[int]int) {
	b.f.Helper()
	wait := b.f.parallel(n, target)
	var held []arrival
	for range n {
		held = append(held, b.next())
	}
	return func() map[int]int {
		for _, a := range held {
			a.release()
		}
		return wait()
	}
}
