package routeinfo

import (
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
)

// This file follows the headers and variables that handlers set on a simulated request's way.

var clientPlaceholder = regexp.MustCompile(`\{http\.(auth\.|vars\.client_ip|request\.(host|remote|tls|uri))`)

func (req simulatedRequest) withHeaders(h *headers.Handler) simulatedRequest {
	const prefix = "http.request.header."
	if h.Request != nil {
		for _, name := range h.Request.Delete {
			req = req.setting(prefix+name, false)
		}
		for name, values := range h.Request.Set {
			// A gateway may limit by the client's own credentials, and then swap them for the backend's.
			describesClient := req.responding || clientPlaceholder.MatchString(strings.Join(values, ""))
			req = req.setting(prefix+name, describesClient && !strings.EqualFold(name, "Authorization"))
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
// those that the simulated request has passed already have run too early to read it.
func (req simulatedRequest) setting(placeholder string, meantForLimiters bool) simulatedRequest {
	names := []string{strings.ToLower(placeholder)}
	req.set, req.maySet = union(req.set, names), union(req.maySet, names)
	if meantForLimiters && req.obstacle == nil {
		for _, limiter := range req.passed {
			limiter.setAfter = union(limiter.setAfter, names)
		}
	}
	return req
}
