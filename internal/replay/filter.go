package replay

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

// filter is one of Caddy's own matchers, under the name of its flag.
type filter struct {
	flag    string
	matcher interface{ Match(*http.Request) bool }
	passed  bool // whether any request got past it
}

// filters let through the requests that match them all.
type filters struct {
	all     []filter
	sawHost bool
}

func newFilters(c *setting.Checker, hosts, paths, methods []string) *filters {
	f := &filters{}
	if len(hosts) > 0 {
		for _, host := range hosts {
			if _, _, err := net.SplitHostPort(host); err == nil {
				c.Failf("--host", "%q would match nothing; write the name alone, without a scheme or a port", host)
			}
		}
		matcher := caddyhttp.MatchHost(hosts)
		c.Check("--host", matcher.Provision(caddy.Context{}))
		f.all = append(f.all, filter{flag: "--host", matcher: matcher})
	}
	if len(paths) > 0 {
		matcher := caddyhttp.MatchPath(paths)
		c.Check("--path", matcher.Provision(caddy.Context{}))
		f.all = append(f.all, filter{flag: "--path", matcher: matcher})
	}
	if len(methods) > 0 {
		var matcher caddyhttp.MatchMethod
		for _, method := range methods {
			matcher = append(matcher, strings.ToUpper(strings.TrimSpace(method)))
		}
		f.all = append(f.all, filter{flag: "--method", matcher: matcher})
	}
	return f
}

func (f *filters) match(r *http.Request) bool {
	f.sawHost = f.sawHost || r.Host != ""
	for i := range f.all {
		if !f.all[i].matcher.Match(r) {
			return false
		}
		f.all[i].passed = true
	}
	return true
}

// whyNoMatch names the filter that no request got past, if there is one.
func (f *filters) whyNoMatch() error {
	var flags []string
	for _, filter := range f.all {
		flags = append(flags, filter.flag)
		switch {
		case filter.passed:
			continue
		case filter.flag == "--host" && !f.sawHost:
			return errors.New("no request matches --host, as the log records no hosts; leave the flag out")
		case filter.flag == "--path":
			return fmt.Errorf("no request matches %s; a path matches exactly unless it has a *, as in '/api/*'", strings.Join(flags, " and "))
		}
		return fmt.Errorf("no request matches %s", strings.Join(flags, " and "))
	}
	return nil
}
