package testcaddy

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

// NewRequest takes headers as names and values in turn. The name "from" sets
// the peer's address.
func NewRequest(target string, headers ...string) *http.Request {
	method, path, explicit := strings.Cut(target, " ")
	if !explicit {
		method, path = http.MethodGet, target
	}
	r := httptest.NewRequest(method, path, nil)
	for pair := range slices.Chunk(headers, 2) {
		if pair[0] == "from" {
			r.RemoteAddr = net.JoinHostPort(pair[1], "1234")
		} else {
			r.Header.Add(pair[0], pair[1])
		}
	}
	return r
}

// Answer is a recorded response.
type Answer struct {
	*httptest.ResponseRecorder
	t testing.TB
}

// Serve passes a request to the handlers, with no network.
func (f *Fixture) Serve(r *http.Request) Answer {
	recorder := httptest.NewRecorder()
	f.Server.ServeHTTP(recorder, r)
	return Answer{recorder, f.TB}
}

// Get serves the request that NewRequest makes.
func (f *Fixture) Get(target string, headers ...string) Answer {
	return f.Serve(NewRequest(target, headers...))
}

// Expect sends requests one after another, as many as the statuses in want:
// "200*3 429" is four.
func (f *Fixture) Expect(want, target string, headers ...string) Answer {
	f.Helper()
	return f.ExpectOf(want, func() *http.Request { return NewRequest(target, headers...) })
}

// ExpectOf is Expect with requests of the caller's making.
func (f *Fixture) ExpectOf(want string, request func() *http.Request) (last Answer) {
	f.Helper()
	for word := range strings.FieldsSeq(want) {
		status, times := 0, 1
		_, _ = fmt.Sscanf(word, "%d*%d", &status, &times)
		for i := range times {
			r := request()
			if last = f.Serve(r); last.Code != status {
				f.Fatalf("%.60s %.60q: request %d of %s in %q got %d %v", r.URL, r.Header, i+1, word, want, last.Code, last.Header())
			}
		}
	}
	return last
}

// Has checks fields as they were when the response began. Several lines are
// joined by " | ", and "" means none.
func (a Answer) Has(namesAndValues ...string) Answer {
	a.t.Helper()
	for pair := range slices.Chunk(namesAndValues, 2) {
		if got := strings.Join(a.Result().Header.Values(pair[0]), " | "); got != pair[1] {
			a.t.Errorf("%s is %q; want %q", pair[0], got, pair[1])
		}
	}
	return a
}

// Says checks the body.
func (a Answer) Says(want string) Answer {
	a.t.Helper()
	if got := a.Body.String(); got != want {
		a.t.Errorf("the body is %s; want %s", got, want)
	}
	return a
}
