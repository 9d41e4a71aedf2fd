// Package visitor tells browsers apart by a cookie, which counts for more the older it is.
// Nothing is stored for a visitor.
package visitor

import (
	"crypto/hmac"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"net/http"
	"net/url"
	"strings"
	"time"
)

// CookieName is the name of the visitor's cookie.
const CookieName = "srl_visitor"

// A cookie is these parts in URL-safe base64. The time is in Unix seconds, and the MAC is the
// start of an HMAC-SHA-256 over the rest and the host. Browsers keep it, so it is a stored format.
const (
	version = 1

	idAt, timeAt, macAt, cookieBytes = 1, 17, 25, 42
)

const (
	cookieLife = 365 * 24 * time.Hour

	// maxSkew is how far ahead of this node's clock another node's clock may be.
	maxSkew = 5 * time.Second

	// maxCookiesTried bounds the work for a request with many cookies of the name.
	maxCookiesTried = 3
)

// Class is how old a visitor's cookie is.
type Class int

// Stranger is a visitor with no valid cookie.
const Stranger Class = 0

// ClassNames are the classes' labels in metrics.
var ClassNames = [...]string{"stranger", "under_1m", "under_1h", "under_1d", "older"}

// Weight returns the weight that all the visitors of a class share.
func (c Class) Weight() int { return 1 << c }

func classOf(age time.Duration) Class {
	class := Stranger + 1
	for _, bound := range [...]time.Duration{time.Minute, time.Hour, 24 * time.Hour} {
		if age >= bound {
			class++
		}
	}
	return class
}

// Visitor is who a request's cookie says it is from. The zero value is a stranger.
type Visitor struct {
	Class Class
	ID    [timeAt - idAt]byte
}

// Take returns a request's visitor, and removes the cookie, which is nothing to the backend.
func (s *Secret) Take(r *http.Request) (v Visitor) {
	lines, kept, tried := r.Header["Cookie"], []string(nil), 0
	if !strings.Contains(strings.Join(lines, ""), CookieName) {
		return v
	}
	for _, line := range lines {
		for pair := range strings.SplitSeq(line, ";") {
			switch name, value, _ := strings.Cut(strings.TrimSpace(pair), "="); {
			case strings.TrimSpace(name) != CookieName:
				kept = append(kept, strings.TrimSpace(pair))
			case v.Class == Stranger && tried < maxCookiesTried:
				v, tried = s.read(value, hostOf(r)), tried+1
			}
		}
	}
	if delete(r.Header, "Cookie"); kept != nil {
		r.Header["Cookie"] = []string{strings.Join(kept, "; ")}
	}
	return v
}

func (s *Secret) read(value, host string) Visitor {
	var cookie [cookieBytes]byte
	if len(value) != base64.RawURLEncoding.EncodedLen(cookieBytes) {
		return Visitor{}
	}
	if n, _ := base64.RawURLEncoding.Decode(cookie[:], []byte(value)); n != cookieBytes || cookie[0] != version {
		return Visitor{}
	}
	age := s.Now().Sub(time.Unix(int64(binary.BigEndian.Uint64(cookie[timeAt:])), 0))
	for _, k := range s.keys() {
		if age >= -maxSkew && age < cookieLife && hmac.Equal(cookie[macAt:], k.sign(cookie[:macAt], host)[:cookieBytes-macAt]) {
			return Visitor{classOf(age), [timeAt - idAt]byte(cookie[idAt:timeAt])}
		}
	}
	return Visitor{}
}

// Give has a response bring a new cookie.
func (s *Secret) Give(h http.Header, r *http.Request, overHTTPS bool) {
	cookie := [cookieBytes]byte{version}
	_, _ = rand.Read(cookie[idAt:timeAt])
	binary.BigEndian.PutUint64(cookie[timeAt:], uint64(s.Now().Unix()))
	copy(cookie[macAt:], s.keys()[0].sign(cookie[:macAt], hostOf(r)))
	h.Add("Set-Cookie", (&http.Cookie{
		Name: CookieName, Value: base64.RawURLEncoding.EncodeToString(cookie[:]), Path: "/",
		MaxAge: int(cookieLife.Seconds()), HttpOnly: true, Secure: overHTTPS, SameSite: http.SameSiteLaxMode,
	}).String())
}

// hostOf leaves out the port, as cookies do.
func hostOf(r *http.Request) string { return strings.ToLower((&url.URL{Host: r.Host}).Hostname()) }
