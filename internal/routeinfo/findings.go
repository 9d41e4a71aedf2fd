package routeinfo

import (
	"cmp"
	"slices"
	"strings"
)

// Findings are what simulated requests met on their way to a limiter, and after it. Whatever
// cannot be known without a real request counts in the config's favour.
type Findings struct {
	// Host is the first host of the limiter's site, or "" in a site for any host.
	Host string

	// Obstacle is nil if any request may come to the limiter.
	Obstacle *Obstacle

	// AfterFailedLogin is whether requests come to it only once they have failed to log in.
	AfterFailedLogin bool

	setBefore, maySetBefore, setAfter []string

	usageCalls *[]usageCall // of its site; nil until a request has reached it

	// These say whether any request has reached the limiter, and any with a known path.
	reached, reachedByPath bool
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

// IsSetTooLate reports whether authentication sets what a placeholder reads, but only after the
// limiter.
func (f *Findings) IsSetTooLate(placeholder string) bool {
	return covers(f.setAfter, placeholder) && !covers(f.maySetBefore, placeholder)
}

// IsCopiedTooLate reports whether forward_auth sets what a placeholder reads, but only after the
// limiter.
func (f *Findings) IsCopiedTooLate(placeholder string) bool {
	return f.IsSetTooLate(placeholder) && covers(f.setAfter, fromResponse+placeholder)
}

// UsageHandler tells clients their usage.
type UsageHandler interface{ ReportsOn(zone string) bool }

// usageCall is a request that a UsageHandler has answered, and what handlers may have set for it.
type usageCall struct {
	handler UsageHandler
	maySet  []string
}

// IsForgeableForUsage reports whether forward_auth sets what a placeholder reads for the limiter, but
// not for a UsageHandler of the zone in the same site.
func (f *Findings) IsForgeableForUsage(placeholder, zone string) bool {
	return covers(f.maySetBefore, fromResponse+placeholder) && slices.ContainsFunc(*f.usageCalls, func(call usageCall) bool {
		return call.handler.ReportsOn(zone) && !covers(call.maySet, placeholder)
	})
}

// fromResponse comes before a name in setAfter that is copied from an upstream's response.
const fromResponse = "response:"

// covers reports whether any of names matches the placeholder. The names are in lower case, and may
// have a * as Caddy's header deletions do.
func covers(names []string, placeholder string) bool {
	placeholder = strings.ToLower(placeholder)
	return slices.ContainsFunc(names, func(name string) bool {
		prefix, suffix, wild := strings.Cut(name, "*")
		return name == placeholder || wild && strings.HasPrefix(placeholder, prefix) && strings.HasSuffix(placeholder, suffix)
	})
}

// add keeps only what also holds for req. An unknown path passes every path matcher, so it
// proves no way in, and counts only until a known path has reached the limiter.
func (f *Findings) add(req simulatedRequest) {
	f.Host = cmp.Or(f.Host, req.host)
	if req.obstacle == nil {
		f.usageCalls = req.usageCalls
	}
	byPath := req.obstacle == nil && req.asked != ""
	switch {
	case f.reachedByPath && !byPath:
	case req.obstacle != nil:
		f.Obstacle = cmp.Or(f.Obstacle, req.obstacle)
	case !f.reached || byPath && !f.reachedByPath:
		f.AfterFailedLogin, f.setBefore, f.maySetBefore, f.reached = req.failedLogin, req.set, req.maySet, true
	default:
		f.AfterFailedLogin = f.AfterFailedLogin && req.failedLogin
		f.setBefore, f.maySetBefore = intersection(f.setBefore, req.set), intersection(f.maySetBefore, req.maySet)
	}
	if byPath {
		f.Obstacle, f.reachedByPath = nil, true
	}
}

// Findings may be asked for once all routes have been provisioned.
func (p *Place) Findings() *Findings {
	p.survey.simulated.Do(p.survey.simulate)
	return &p.findings
}
