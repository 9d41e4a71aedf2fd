package routeinfo

import (
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
)

// This file follows the headers and variables that handlers set for a simulated request.

var clientPlaceholder = regexp.MustCompile(`\{http\.(auth\.|vars\.client_ip|request\.(host|remote|tls|uri))`)

func (req simulatedRequest) withHeaders(h *headers.Handler) simulatedRequest {
	const prefix = "http.request.header."
	if h.Request != nil {
		for _, name := range h.Request.Delete {
			req = req.setting(prefix+name, false)
		}
		for name, values := range h.Request.Set {
			// A gateway may limit by the client's own credentials, and then swap them for the backend's.
			value := strings.Join(values, "")
			describesClient := (req.responding || clientPlaceholder.MatchString(value)) && !strings.EqualFold(name, "Authorization")
			if req = req.setting(prefix+name, describesClient); describesClient && strings.Contains(value, string(ReverseProxy)+"header.") {
				req = req.setting(fromResponse+prefix+name, true)
			}
		}
	}
	return req
}

func (req simulatedRequest) withVars(vars caddyhttp.VarsMiddleware) simulatedRequest {
	for name, value := range vars {
		req = req.setting("http.vars."+name, true)
		if root, isText := value.(string); name == "root" && isText && req.root != unknownRoot {
			req.root = root
		} else if name == "fs" {
			req.root = unknownRoot
		}
	}
	return req
}

// setting notes that a handler sets what a placeholder reads. If meantForLimiters is true,
// the limiters that the request has passed have run too early to read it.
func (req simulatedRequest) setting(placeholder string, meantForLimiters bool) simulatedRequest {
	names := []string{strings.ToLower(placeholder)}
	req.set, req.maySet = union(req.set, names), union(req.maySet, names)
	if meantForLimiters && req.obstacle == nil {
		req.passed.noteSetAfter(names[0])
	}
	return req
}

// passedLimiters is a linked list, latest first, so that requests can share it. It forks where two branches have joined.
type passedLimiters struct {
	limiter              *Findings // nil at a fork
	earlier, alternative *passedLimiters
	noted                []string // the limiters from here back know of these already
}

func (p *passedLimiters) noteSetAfter(name string) {
	for ; p != nil && !slices.Contains(p.noted, name); p = p.earlier {
		p.noted = append(p.noted, name)
		if p.limiter != nil {
			p.limiter.setAfter = union(p.limiter.setAfter, []string{name})
		}
		p.alternative.noteSetAfter(name)
	}
}
