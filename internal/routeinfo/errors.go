package routeinfo

import (
	"context"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// This file works out whether error routes handle a status.

func (p *Place) handlesError(r *http.Request, status int) bool {
	srv := p.surveyed().server
	if handled := p.errorRoutes.handles(r, status); handled || len(srv.errorSites) == 0 {
		return handled
	}
	own := slices.IndexFunc(srv.sites, func(s site) bool { return s.Terminal && s.matches(r) })
	return slices.ContainsFunc(srv.errorSites, func(e site) bool {
		// A wildcard or catch-all site's error routes match other sites' hosts too.
		foreign := e.Terminal && own >= 0 && e.hostsKey != srv.sites[own].hostsKey && srv.hasSite[e.hostsKey]
		return !foreign && e.matches(r) && routeList{e.route}.handles(r, status)
	})
}

// handles reports whether an error of the status may reach a handler. Only matchers on
// the status alone are asked, since the others will see the request as it first came.
func (l routeList) handles(r *http.Request, status int) bool {
	return slices.ContainsFunc(l, func(errorRoute route) bool {
		return allowsError(errorRoute.MatcherSets, r, status) &&
			slices.ContainsFunc(errorRoute.handlers, func(h handler) bool { return h.name != "subroute" || h.branches[0].routes.handles(r, status) })
	})
}

func allowsError(sets caddyhttp.MatcherSets, r *http.Request, status int) bool {
	return len(sets) == 0 || slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		return !slices.ContainsFunc(set, func(matcher any) bool { return rulesOut(matcher, r, status) })
	})
}

const statusPlaceholder = "http.error.status_code"

var onStatusAlone = regexp.MustCompile(`^(\{http\.error\.status_code\}|in|[\s\d\[\](),<>=!&|])+$`)

func rulesOut(matcher any, r *http.Request, status int) bool {
	if vars, ok := matcher.(*caddyhttp.VarsMatcher); ok && len(*vars) == 1 {
		statuses := (*vars)["{"+statusPlaceholder+"}"]
		return statuses != nil && !slices.ContainsFunc(statuses, anyPlaceholder.MatchString) && !slices.Contains(statuses, strconv.Itoa(status))
	}
	expression, ok := matcher.(*caddyhttp.MatchExpression)
	if !ok || !onStatusAlone.MatchString(expression.Expr) {
		return false
	}
	replacer := caddy.NewEmptyReplacer()
	replacer.Set(statusPlaceholder, status)
	matches, err := expression.MatchWithError(r.WithContext(context.WithValue(r.Context(), caddy.ReplacerCtxKey, replacer)))
	return err == nil && !matches
}
