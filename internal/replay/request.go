package replay

import (
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
)

const (
	userPlaceholder = "http.auth.user.id"
	varsPrefix      = "http.vars."

	// namePlaceholder is the client's host name, in a log that has no address for it.
	namePlaceholder key.Placeholder = "replay.client_name"
)

// request presents log entries to Caddy's matchers and placeholders, and to key
// templates, as the server would have. One request is refilled for each entry.
type request struct {
	key.Request
	options  accesslog.Options
	replacer *caddy.Replacer
	entry    *accesslog.Entry
	needsURL bool // parsing one is slow, and a replay by address with no filter reads none
}

func newRequest(options accesslog.Options, needsURL bool) *request {
	r := &request{options: options, needsURL: needsURL, replacer: caddy.NewEmptyReplacer()}
	r.HTTP = caddyhttp.PrepareRequest(&http.Request{URL: &url.URL{}, Header: http.Header{}}, r.replacer, nil, nil)
	r.Values = r
	return r
}

func (r *request) fill(entry *accesslog.Entry) {
	r.entry = entry
	r.HTTP.RemoteAddr = net.JoinHostPort(entry.RemoteIP, "0")
	r.HTTP.Method, r.HTTP.Host, r.HTTP.Proto = entry.Method, entry.Host, entry.Proto
	if r.needsURL {
		r.HTTP.RequestURI, r.HTTP.URL = entry.URI, parseURI(entry.URI)
	}
	for i, name := range r.options.Headers {
		r.HTTP.Header[name] = entry.Headers[i]
	}
}

// parseURI also takes what only another server, or a log filter, lets through.
func parseURI(uri string) *url.URL {
	if parsed, err := url.ParseRequestURI(uri); err == nil {
		return parsed
	}
	path, query, _ := strings.Cut(uri, "?")
	return &url.URL{Path: path, RawQuery: query}
}

// GetString returns the value of a placeholder.
func (r *request) GetString(placeholder string) (value string, known bool) {
	switch placeholder {
	case userPlaceholder:
		return r.entry.User, true
	case string(namePlaceholder):
		return r.entry.ClientName, true
	}
	if name, ok := strings.CutPrefix(placeholder, varsPrefix); ok {
		for i, field := range r.options.Fields {
			if field == name {
				return r.entry.Fields[i], true
			}
		}
	}
	return r.replacer.GetString(unrewritten(placeholder))
}

// unrewritten drops the orig_ from a placeholder, as a log holds only the
// request that arrived.
func unrewritten(placeholder string) string {
	if rest, ok := strings.CutPrefix(placeholder, "http.request.orig_"); ok {
		return "http.request." + rest
	}
	return placeholder
}
