package routeinfo

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Findings are what simulated requests met on their way to a limiter, and after it. Whatever
// cannot be known without a real request counts in the config's favour.
type Findings struct {
	// Host is the first of its site's, or "" in a site for any host.
	Host string

	// Obstacle is nil if any request may come to the limiter.
	Obstacle *Obstacle

	// AfterFailedLogin is whether requests come to it only once they have failed to log in.
	AfterFailedLogin bool

	setBefore, maySetBefore, setAfter []string
}

// Obstacle is what keeps a request from a limiter that it was meant for.
type Obstacle struct {
	// Path is what the client asked for, as a matcher spells it. It is empty for any request.
	Path string

	// RewrittenTo is the path that the limiter's matcher saw. If it is empty, TakenBy
	// names the handler that answered, or is Handle.
	RewrittenTo, TakenBy string
}

// Handle stands for an earlier route of the limiter's group, of which only one runs.
const Handle = "handle"

// IsSetBefore reports whether a handler before the limiter always sets or removes the request header
// or variable that a placeholder reads, so that the client has no say in it.
func (f *Findings) IsSetBefore(placeholder string) bool { return covers(f.setBefore, placeholder) }

// IsSetTooLate reports whether authentication sets it, but only after the limiter.
func (f *Findings) IsSetTooLate(placeholder string) bool {
	return covers(f.setAfter, placeholder) && !covers(f.maySetBefore, placeholder)
}

// covers takes names in lower case, which may have a * as Caddy's header deletions do.
func covers(names []string, placeholder string) bool {
	placeholder = strings.ToLower(placeholder)
	return slices.ContainsFunc(names, func(name string) bool {
		prefix, suffix, wild := strings.Cut(name, "*")
		return name == placeholder || wild && strings.HasPrefix(placeholder, prefix) && strings.HasSuffix(placeholder, suffix)
	})
}

// limiterResults gathers the simulated requests that came to one limiter.
type limiterResults struct {
	byPath, anyPath []simulatedRequest
	obstacle        *Obstacle // of the first that was kept from it
	host            string
	setAfter        []string
}

func (a *limiterResults) add(req simulatedRequest) {
	switch {
	case req.obstacle != nil && a.obstacle == nil:
		a.obstacle = req.obstacle
	case req.obstacle != nil:
	case req.asked == "":
		a.anyPath = append(a.anyPath, req)
	default:
		a.byPath = append(a.byPath, req)
	}
}

func (a *limiterResults) findings() *Findings {
	f := &Findings{Host: a.host, setAfter: a.setAfter}
	came := a.byPath
	if len(came) == 0 {
		// The simulated request of an unknown path passes every path matcher, so it proves no way in.
		f.Obstacle, came = a.obstacle, a.anyPath
	}
	f.AfterFailedLogin = len(came) > 0 && !slices.ContainsFunc(came, func(req simulatedRequest) bool { return !req.failedLogin })
	for i, req := range came {
		if i == 0 {
			f.setBefore, f.maySetBefore = req.set, req.maySet
		}
		f.setBefore, f.maySetBefore = intersection(f.setBefore, req.set), intersection(f.maySetBefore, req.maySet)
	}
	return f
}

// Findings may be asked for once all routes have been provisioned.
func (p *Place) Findings() *Findings {
	p.survey.simulated.Do(p.survey.simulate)
	return p.findings
}

func (s *Survey) simulate() {
	met := map[caddyhttp.MiddlewareHandler]*limiterResults{}
	for _, p := range s.places {
		met[p.handler] = new(limiterResults)
	}
	stepsLeft := maxSteps
	for _, server := range s.servers {
		sim := simulator{limiters: met, named: server.NamedRoutes, stepsLeft: &stepsLeft}
		var behindLogin []site
		for s, routes := range bySite(server.Routes) {
			sim.simulateSite(s, routes, false)
			if sim.authenticatesAll(routes) {
				behindLogin = append(behindLogin, s)
			}
		}
		for s, routes := range bySite(errorRoutes(server.Errors)) {
			sim.simulateSite(s, routes, slices.ContainsFunc(behindLogin, s.equal))
		}
	}
	for _, p := range s.places {
		p.findings = met[p.handler].findings()
	}
}
