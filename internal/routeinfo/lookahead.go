package routeinfo

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// This file works out which limiters can follow which.

// Followed reports whether any request can meet another limiter after this one, on
// its way to the backend. A no is certain.
func (p *Place) Followed() bool { return p.surveyed().meetsAnother != nil }

// MayMeetAnother reports whether r may meet another limiter after this one. A no is nearly certain:
// another module can change a request so that a later route matches after all.
func (p *Place) MayMeetAnother(r *http.Request) bool { return p.Followed() && p.meetsAnother(r) }

// Responder returns the responder whose routes may lead here, or "" for none.
func (p *Place) Responder() Responder { return p.surveyed().responder }

// predicate reports whether a request may meet a limiter. It is nil where no request can.
type predicate func(*http.Request) bool

func always(*http.Request) bool { return true }

func either(a, b predicate) predicate {
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	}
	return func(r *http.Request) bool { return a(r) || b(r) }
}

// scope is what is known of the surroundings of a route or handler.
type scope struct {
	after     predicate // whether a request meets a limiter once it has left
	responder Responder

	mayBeRewritten bool // by any handler of the server
}

// lookAhead goes through routes from the last to the first, and tells each limiter what can follow it.
// It returns whether a request meets a limiter inside the routes.
func lookAhead(routes routeList, outer scope) predicate {
	later := laterRoutes{limiterGroups: map[string]bool{}}
	for _, r := range slices.Backward(routes) {
		var inside, after predicate
		if !r.Terminal {
			after = either(later.outside(r.Group), outer.after)
		}
		for _, h := range slices.Backward(r.handlers) {
			inside = either(h.lookAhead(scope{either(inside, after), outer.responder, outer.mayBeRewritten}), inside)
		}
		if !r.isSecond || outer.mayBeRewritten {
			later.prepend(r, inside)
		}
	}
	return later.outside("")
}

func (h handler) lookAhead(outer scope) (inside predicate) {
	changesRequest := rewrites(h)
	for _, b := range h.branches {
		// The routes of a response are past the backend, so their limiters follow none that is before it.
		switch h.responder {
		case ReverseProxy: // its routes can go on to the next handler, as forward_auth's do
			lookAhead(b.routes, scope{outer.after, ReverseProxy, outer.mayBeRewritten})
			changesRequest = changesRequest || b.routes.contains(rewrites)
		case Intercept:
			lookAhead(b.routes, scope{nil, Intercept, outer.mayBeRewritten})
		default:
			inside = either(inside, lookAhead(b.routes, outer))
		}
	}
	switch p := h.limiter; {
	case p != nil:
		p.inTree, p.meetsAnother, p.responder = true, either(outer.after, p.meetsAnother), cmp.Or(p.responder, outer.responder)
		return always
	case h.recursive: // it may come to a limiter again
		return always
	case changesRequest && outer.after != nil: // the later matchers will see another request
		return always
	}
	return inside
}

// laterRoutes has those routes after some point of a list that decide whether a request meets a limiter.
type laterRoutes struct {
	reversed      []laterRoute
	limiterGroups map[string]bool
}

type laterRoute struct {
	matchers  caddyhttp.MatcherSets
	group     string
	endsGroup bool // a match is certain to keep the request from the rest of the group
	inside    predicate
}

func (l *laterRoutes) prepend(r route, inside predicate) {
	hidesLimiter := r.Group != "" && l.limiterGroups[r.Group]
	if inside == nil && !hidesLimiter {
		return
	}
	l.limiterGroups[r.Group] = true
	matchers, whole := stableMatchers(r.MatcherSets)
	l.reversed = append(l.reversed, laterRoute{matchers, r.Group, hidesLimiter && whole, inside})
}

// outside returns the predicate for a request that has run a route of the group.
// Of the routes in a group, such as a site's handle blocks, only one runs.
func (l *laterRoutes) outside(group string) predicate {
	if len(l.limiterGroups) == 0 || len(l.limiterGroups) == 1 && group != "" && l.limiterGroups[group] {
		return nil
	}
	reversed := l.reversed
	return func(r *http.Request) bool {
		ended := append(make([]string, 0, 4), group)
		for _, later := range slices.Backward(reversed) {
			if later.group != "" && slices.Contains(ended, later.group) {
				continue
			}
			matches, err := later.matchers.AnyMatchWithError(r)
			if err != nil || matches && later.inside != nil && later.inside(r) {
				return true
			}
			if matches && later.endsGroup {
				ended = append(ended, later.group)
			}
		}
		return false
	}
}

// stableMatchers leaves out the matchers that cannot be asked ahead of time, so they
// are taken to match. whole is whether it has left out none.
func stableMatchers(sets caddyhttp.MatcherSets) (kept caddyhttp.MatcherSets, whole bool) {
	whole = true
	for _, set := range sets {
		known := slices.DeleteFunc(slices.Clone(set), func(matcher any) bool { return !isStable(matcher) })
		kept, whole = append(kept, known), whole && len(known) == len(set)
	}
	return kept, whole
}

// isStable reports whether asking a matcher changes nothing, and whether only a
// handler that rewrites the request can change its answer.
func isStable(matcher any) bool {
	switch m := matcher.(type) {
	case *caddyhttp.MatchPath, *caddyhttp.MatchHost, *caddyhttp.MatchMethod, *caddyhttp.MatchQuery:
		return !strings.Contains(fmt.Sprint(m), "{") // any handler can set a placeholder
	case *caddyhttp.MatchClientIP, *caddyhttp.MatchRemoteIP:
		return true
	case *MatchOriginalPath:
		return isStable(&m.Path) && (m.Not == nil || isStable(m.Not))
	case *caddyhttp.MatchNot:
		_, whole := stableMatchers(m.MatcherSets)
		return whole
	}
	return false
}

// rewrites reports whether a handler changes what stable matchers see.
func rewrites(h handler) bool {
	switch m := h.module.(type) {
	case *rewrite.Rewrite:
		return true
	case *headers.Handler:
		ops := cmp.Or(m.Request, new(headers.HeaderOps))
		names := slices.Concat(slices.Collect(maps.Keys(ops.Set)), slices.Collect(maps.Keys(ops.Add)), slices.Collect(maps.Keys(ops.Replace)))
		return slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, "Host") })
	}
	return false
}
