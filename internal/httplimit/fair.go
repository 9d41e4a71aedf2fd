package httplimit

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
)

// This file is a request's flow, and what a browser is sent under fair visitors.

// visitorState is one request's visitor, which all its zones share.
type visitorState struct {
	visitor.Visitor
	checked, gotCookie bool
}

// noteVisitor comes before anything can let a request pass, so that no backend gets the cookie.
func (g *Group) noteVisitor(s *requestState, r *http.Request) {
	if g.ByVisitors && !s.visitor.checked {
		s.visitor = visitorState{Visitor: g.Secret.Take(r), checked: true}
	}
}

// flowOf reports false if the request gives its flow's value in two ways.
func (g *Group) flowOf(s *requestState, r *http.Request, from key.Values) (flow *limiter.Flow, clear bool) {
	flow = &limiter.Flow{Flow: queue.Flow{ClassWeight: 1, Weight: g.WeightOf(from)}, ByCost: g.hasCosts || g.LateCosts}
	if v := s.visitor; g.ByVisitors && v.Class != visitor.Stranger {
		flow.Class, flow.ClassWeight, flow.ID = int(v.Class), v.Class.Weight(), v.ID
		return flow, true
	}
	k, found := g.Fair.Of(&key.Request{HTTP: r, Values: from})
	flow.ID, flow.Impatient = k.Digest, g.ByVisitors && s.reloads(r)
	return flow, found != key.Ambiguous
}

// reloads reports whether a browser that is refused is to try again by itself. A stranger
// that comes from the page itself keeps no cookies, and would loop.
func (s *requestState) reloads(r *http.Request) bool {
	if r.Method != http.MethodGet || r.Header.Get("Sec-Fetch-Dest") != "document" || r.Header["Sec-Purpose"] != nil {
		return false
	}
	if s.visitor.Class != visitor.Stranger {
		return true
	}
	original, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	referer, err := url.Parse(r.Referer())
	return err != nil || !strings.EqualFold(referer.Host, r.Host) || referer.RequestURI() != original.URL.RequestURI()
}

// ownURL returns the URL that the client asked for, relative to itself. A reload with no URL would
// only scroll, if the browser's address has a fragment.
func ownURL(r *http.Request) string {
	original, _ := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	uri, path := original.URL.RequestURI(), original.URL.EscapedPath()
	return "./" + uri[strings.LastIndexByte(path, '/')+1:]
}

// lacksCookie reports whether the visitor is due a cookie. offerCookie decides if the response can carry it.
func (g *Group) lacksCookie(s *requestState, r *http.Request) bool {
	return g.ByVisitors && r.Method == http.MethodGet && s.visitor.Class == visitor.Stranger && !s.visitor.gotCookie
}

// offerCookie sets the visitor's cookie on HTML that no shared cache may keep.
func (h *Handler) offerCookie(s *requestState, r *http.Request, status int, header http.Header) {
	isHTML := r.Header.Get("Sec-Fetch-Dest") == "document" || strings.Contains(r.Header.Get("Accept"), "text/html") || strings.HasPrefix(header.Get("Content-Type"), "text/html")
	if !h.zone.lacksCookie(s, r) || !isHTML || s.refuser() == nil && h.place.Says(routeinfo.MayBeShared, r, status, header) {
		return
	}
	trusted, _ := caddyhttp.GetVar(r.Context(), caddyhttp.TrustedProxyVarKey).(bool)
	h.zone.Secret.Give(header, r, r.TLS != nil || trusted && r.Header.Get("X-Forwarded-Proto") == "https")
	s.visitor.gotCookie = true
}
