package key

import (
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// part is one placeholder of a template.
type part struct {
	placeholder Placeholder
	source      source
	name        string // of the header, query parameter or cookie
}

type source uint8

const (
	fromReplacer source = iota
	fromClientIP
	fromPeer
	fromHeader
	fromQuery
	fromCookie
	fromHost
	fromPath
	fromCertificate
)

// The headers whose values have more than one spelling.
const (
	authorization = "Authorization"
	viewerAddress = "Cloudfront-Viewer-Address"
)

// finding is what became of looking for a value. A key has the worst finding among its parts.
type finding uint8

const (
	found finding = iota
	missing
	unknown
	doubtful // it counts by address, since honest clients send such cookies and queries too
	repeated // with different values
)

func newPart(p Placeholder) part {
	for prefix, source := range map[string]source{HeaderPrefix: fromHeader, QueryPrefix: fromQuery, CookiePrefix: fromCookie} {
		if name, ok := strings.CutPrefix(string(p), prefix); ok {
			if source == fromHeader {
				name = http.CanonicalHeaderKey(name)
			}
			return part{p, source, name}
		}
	}
	if strings.HasPrefix(string(p), "http.request.tls.client.") {
		return part{placeholder: p, source: fromCertificate}
	}
	return part{placeholder: p, source: map[Placeholder]source{
		ClientIP:                     fromClientIP,
		RemoteHost:                   fromPeer,
		"http.request.host":          fromHost,
		"http.request.hostport":      fromHost,
		"http.request.uri.path":      fromPath,
		"http.request.orig_uri.path": fromPath,
	}[p]}
}

func (p *part) isAddress() bool { return p.source == fromClientIP || p.source == fromPeer }

func (p *part) address(r *Request) netip.Addr {
	if p.source == fromClientIP {
		return r.clientIP()
	}
	if host, _, err := net.SplitHostPort(r.HTTP.RemoteAddr); err == nil {
		return ParseAddress(host)
	}
	return ParseAddress(r.HTTP.RemoteAddr)
}

// values returns the raw values of a header, query parameter or cookie.
func (p *part) values(r *Request) (values []string, ifNone finding) {
	switch p.source {
	case fromHeader:
		return r.HTTP.Header[p.name], missing
	case fromCookie:
		return cookies(r.HTTP.Header["Cookie"], p.name), missing
	}
	// Some backends also split on semicolons, where Go drops the whole pair.
	query, err := url.ParseQuery(strings.ReplaceAll(r.HTTP.URL.RawQuery, ";", "&"))
	if err != nil {
		return query[p.name], doubtful // a laxer backend may find it in the part that Go rejects
	}
	return query[p.name], missing
}

// value returns the raw value of a part that is not a header, query parameter, cookie or address.
func (p *part) value(r *Request) (string, finding) {
	if p.source == fromCertificate && (r.HTTP.TLS == nil || len(r.HTTP.TLS.PeerCertificates) == 0) {
		return "", missing // Caddy would give the fingerprint of nothing
	}
	value, known := r.Values.GetString(string(p.placeholder))
	switch {
	case !known:
		return "", unknown
	case value == "":
		return "", missing
	}
	return value, found
}

func (p *part) isHeader(name string) bool { return p.source == fromHeader && p.name == name }

// normal makes one value of the spellings that reach the same resource or account.
func (p *part) normal(value string) string {
	switch {
	case p.isHeader(authorization):
		return normalAuthorization(value)
	case p.source == fromHost:
		return strings.Trim(strings.ToLower(value), "[].")
	case p.source == fromPath:
		return caddyhttp.CleanPath(strings.ToLower(value), true)
	}
	return value
}

// cookies is laxer than net/http, which drops values that backends accept.
// Names match in any case, as they do in Caddy.
func cookies(lines []string, name string) (values []string) {
	for _, line := range lines {
		for pair := range strings.SplitSeq(line, ";") {
			if n, value, _ := strings.Cut(pair, "="); strings.EqualFold(strings.TrimSpace(n), name) {
				values = append(values, strings.Trim(strings.TrimSpace(value), `"`))
			}
		}
	}
	return values
}
