package visitor

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// shelf is a Place in memory.
type shelf struct {
	sync.Mutex
	text string
	down bool
}

func (s *shelf) Load() (string, error) {
	s.Lock()
	defer s.Unlock()
	if s.down {
		return "", errors.New("it is down")
	}
	return s.text, nil
}

func (s *shelf) Store(text string) error {
	s.Lock()
	defer s.Unlock()
	s.text = text
	return nil
}

func secretOn(places ...Place) *Secret {
	return &Secret{Now: time.Now, Places: places, Known: new(Keys)}
}

func cookieFrom(s *Secret, host string) string {
	h := http.Header{}
	s.Give(h, httptest.NewRequest(http.MethodGet, "http://"+host, nil), true)
	cookie, _, _ := strings.Cut(h.Get("Set-Cookie"), ";")
	return cookie
}

func take(s *Secret, host, cookies string) (v Visitor, rest string) {
	r := httptest.NewRequest(http.MethodGet, "http://"+host, nil)
	r.Header.Set("Cookie", cookies)
	v = s.Take(r)
	return v, r.Header.Get("Cookie")
}

func TestACookieCountsForMoreAsItAges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, issued := secretOn(), time.Now()
		cookie := cookieFrom(s, "example.com")
		for age, want := range map[time.Duration]int{
			-time.Minute: 1, 0: 2, time.Minute - 1: 2, time.Minute: 4, time.Hour: 8, 24 * time.Hour: 16, cookieLife - 1: 16, cookieLife: 1,
		} {
			later := &Secret{Now: func() time.Time { return issued.Add(age) }, Known: s.Known}
			if v, _ := take(later, "EXAMPLE.com:8443", cookie); v.Class.Weight() != want {
				t.Errorf("at %s its class weighs %d; want %d", age, v.Class.Weight(), want)
			}
		}
	})
}

func TestOnlyAWholeCookieOfThisHostCounts(t *testing.T) {
	s := secretOn()
	cookie := cookieFrom(s, "example.com")
	forged := []string{cookie[:len(cookie)-1], cookie + "A", cookieFrom(s, "other.example.com"), cookieFrom(secretOn(), "example.com"), CookieName + "="}
	for i := len(CookieName) + 1; i < len(cookie); i++ {
		forged = append(forged, cookie[:i]+map[bool]string{true: "B", false: "A"}[cookie[i] == 'A']+cookie[i+1:])
	}
	for _, text := range forged {
		if v, rest := take(s, "example.com", "a=1; "+text+"; b=2"); v != (Visitor{}) || rest != "a=1; b=2" {
			t.Errorf("%s gives %v, and leaves %q", text, v, rest)
		}
	}
	first, _ := take(s, "example.com", cookie)
	if second, rest := take(s, "example.com", forged[0]+";"+cookie); first.Class == Stranger || second != first || rest != "" {
		t.Errorf("got %v and %v, and %q is left", first, second, rest)
	}
}

func TestNodesComeToShareTheOldestSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared, ownOfB := new(shelf), new(shelf)
		a, b := secretOn(new(shelf), shared), secretOn(ownOfB, shared)
		knows := func(s *Secret, cookie string) {
			t.Helper()
			if v, _ := take(s, "x", cookie); v.Class == Stranger {
				t.Error("the cookie is a stranger's")
			}
		}
		compare := func(s *Secret) { time.Sleep(compareEvery); s.keys(); synctest.Wait() }
		old := cookieFrom(a, "x")

		time.Sleep(time.Second)
		shared.down = true
		during := cookieFrom(b, "x")
		shared.down, shared.text = false, ""
		compare(b)
		compare(a)
		compare(b)
		knows(b, old)
		knows(b, during)
		knows(a, cookieFrom(b, "x"))
		knows(secretOn(ownOfB), old)
	})
}

func FuzzTake(f *testing.F) {
	s := &Secret{Now: func() time.Time { return time.Unix(1e9, 0) }, Places: []Place{&shelf{text: "v1 1 " + strings.Repeat("ab", 32)}}, Known: new(Keys)}
	f.Add("a=1; "+cookieFrom(s, "other")+";b", "x")
	f.Add(CookieName+"="+strings.Repeat("A", 56), "[::1]:80")
	f.Fuzz(func(t *testing.T, cookies, host string) {
		r := &http.Request{Host: "fuzzed" + host, Header: http.Header{"Cookie": {cookies}}}
		if v := s.Take(r); v != (Visitor{}) {
			t.Errorf("it gives %v", v)
		}
		if _, err := r.Cookie(CookieName); err == nil {
			t.Errorf("the backend gets it in %q", r.Header["Cookie"])
		}
	})
}
