package routeinfo

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

type fakeLimiter struct {
	caddyhttp.MiddlewareHandler
	place *Place
}

func (*fakeLimiter) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers." + limiterModule}
}

// config is one server, whose routes a test writes as Caddy leaves them after provisioning.
type config struct {
	caddyhttp.Server
	survey Survey
}

func (c *config) limiter() *fakeLimiter {
	l := new(fakeLimiter)
	l.place = c.survey.Locate(caddy.Context{Context: context.WithValue(context.Background(), caddyhttp.ServerCtxKey, &c.Server)}, l)
	return l
}

func routeOf(handlers ...caddyhttp.MiddlewareHandler) caddyhttp.Route {
	return caddyhttp.Route{Handlers: handlers}
}

func routeFor(path, group string, handlers ...caddyhttp.MiddlewareHandler) caddyhttp.Route {
	return caddyhttp.Route{MatcherSets: caddyhttp.MatcherSets{{&caddyhttp.MatchPath{path}}}, Group: group, Handlers: handlers}
}

func invoke(name string) *caddyhttp.Invoke { return &caddyhttp.Invoke{Name: name} }

func TestInvokersShareANamedRoute(t *testing.T) {
	b := builder{survey: new(Survey), named: map[string]*caddyhttp.Route{"x": {}}, built: map[string]routeList{}}
	first, second := b.handler(invoke("x")), b.handler(invoke("x"))
	if &first.branches[0].routes[0] != &second.branches[0].routes[0] {
		t.Error("the named route was built twice")
	}
}

func TestACycleOfNamedRoutesIsWholeFromEachEntrance(t *testing.T) {
	b := builder{survey: new(Survey), built: map[string]routeList{}, named: map[string]*caddyhttp.Route{
		"a": new(routeOf(invoke("b"))), "b": new(routeOf(invoke("a"))),
	}}
	var got []string
	b.routes(caddyhttp.RouteList{routeOf(invoke("a")), routeOf(invoke("b"))}).eachHandler(func(h handler, _ []caddyhttp.MatcherSets) {
		name := h.module.(*caddyhttp.Invoke).Name
		if h.recursive {
			name += " again"
		}
		got = append(got, name)
	})
	if want := []string{"a", "b", "a again", "b", "a", "b again"}; !slices.Equal(got, want) {
		t.Errorf("the invocations are %q; want %q", got, want)
	}
}

func TestOnlyOneRouteOfEachGroupCanFollow(t *testing.T) {
	var c config
	first := c.limiter()
	c.Routes = caddyhttp.RouteList{
		routeFor("/*", "own", first),
		routeFor("/own", "own", c.limiter()),
		routeFor("/a/hidden*", "a"),
		routeFor("/a/hidden/b", "b", c.limiter()),
		routeFor("/a/*", "a", c.limiter()),
	}
	for path, want := range map[string]bool{"/own": false, "/a/open": true, "/a/hidden": false, "/a/hidden/b": true, "/other": false} {
		r := caddyhttp.PrepareRequest(httptest.NewRequest(http.MethodGet, path, nil), caddy.NewReplacer(), nil, nil)
		if got := first.place.MayMeetAnother(r); got != want {
			t.Errorf("%s may meet another: %t; want %t", path, got, want)
		}
	}
}

func TestAVariableIsTooLateForTheLimitersOfBothBranches(t *testing.T) {
	var c config
	before, inRoutes, inErrors, after := c.limiter(), c.limiter(), c.limiter(), c.limiter()
	branches := &caddyhttp.Subroute{
		Routes: caddyhttp.RouteList{routeOf(inRoutes)},
		Errors: &caddyhttp.HTTPErrorConfig{Routes: caddyhttp.RouteList{routeOf(inErrors)}},
	}
	c.Routes = caddyhttp.RouteList{routeOf(before, branches, &caddyhttp.VarsMiddleware{"plan": "pro"}, after)}
	for i, l := range []*fakeLimiter{before, inRoutes, inErrors, after} {
		if got, want := l.place.Findings().IsSetTooLate("http.vars.plan"), l != after; got != want {
			t.Errorf("too late for limiter %d: %t; want %t", i, got, want)
		}
	}
}

func TestTheFirstUnprovisionedRouteIsFoundAmongEmptyOnes(t *testing.T) {
	states := map[rune]caddyhttp.Route{'-': {}, 'p': routeOf(invoke("x")), 'u': {HandlersRaw: []json.RawMessage{nil}}}
	for _, spelled := range []string{"", "---", "pp-", "u", "-u", "p---pu", "pu---u", "p-p-u--", "u------"} {
		var routes caddyhttp.RouteList
		for _, state := range spelled {
			routes = append(routes, states[state])
		}
		var want *caddyhttp.Route
		if i := slices.Index([]rune(spelled), 'u'); i >= 0 {
			want = &routes[i]
		}
		if firstUnprovisioned(routes) != want {
			t.Errorf("%q gave the wrong route", spelled)
		}
	}
}
