package slidingratelimit

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"go.uber.org/zap"
)

// UnmarshalCaddyfile reads the directive, without its matcher:
//
//	sliding_ratelimit [<matcher>] [<rate>...] {
//		zone           <name>
//		limit          <n>
//		window         <duration>
//		rate           <rate>...
//		algorithm      log | counter
//		max_entries    <n>
//
//		key            <template> | global
//		on_missing_key ip | skip | reject | shared
//		ipv4_prefix    <bits>
//		ipv6_prefix    <bits>
//		exempt         <cidr | address | private_ranges>...
//
//		plan <placeholder> {
//			<value> <rate>... | unlimited
//		}
//		cost           <n | placeholder>
//		cost_header    <response header>
//		count          passed | attempts | status <code | 4xx>...
//		ban            <duration>
//		mode           enforce | observe | <placeholder>
//
//		headers        off | [draft-10] [draft-6] [x-ratelimit]
//		response       auto | json | problem | error
//		status         <code>
//		jitter         <percent>
//		show_keys
//
//		memory {
//			max_size <size>
//		}
//		redis <url | host:port>... {
//			cluster
//			sharded
//			sentinel          <master name>
//			username          <text>
//			password          <text>
//			sentinel_username <text>
//			sentinel_password <text>
//			tls {
//				ca          <file>
//				cert        <file> <key file>
//				server_name <name>
//			}
//			prefix  <text>
//			clock   server | local
//			timeout <duration>
//		}
//		postgres <url> {
//			table   <name>
//			durable
//			timeout <duration>
//		}
//		on_error local | allow | deny
//	}
func (h *Handler) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	_, _, err := h.parse(d, &Handler{})
	return err
}

// parse reads the directive, takes the stores that it lacks from defaults, and
// checks the whole.
func (h *Handler) parse(d *caddyfile.Dispenser, defaults *Handler) (*parser, *rules, error) {
	p := newParser(d, h)
	if err := appendRates(&h.Rates, p.root.args); err != nil {
		return nil, nil, p.root.wrap(err)
	}
	if err := p.block("", p.root, p.directiveOptions()); err != nil {
		return nil, nil, err
	}
	if !p.ownMemory && h.Redis == nil && h.Postgres == nil {
		h.Redis, h.Postgres = defaults.Redis, defaults.Postgres
	}
	h.Memory, h.OnError = cmp.Or(h.Memory, defaults.Memory), cmp.Or(h.OnError, defaults.OnError)

	r, _, err := h.resolve()
	return p, r, p.locate(errors.Join(err, p.checkBareMemory()))
}

func parseDirective(helper httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	helper.Next()
	matcher, err := helper.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	defaults, _ := helper.Option(moduleName).(*Handler)
	h := new(Handler)
	p, r, err := h.parse(helper.Dispenser, cmp.Or(defaults, &Handler{}))
	if err != nil {
		return nil, err
	}

	seen, _ := helper.State[moduleName].(map[string]*rules)
	if seen == nil {
		seen = map[string]*rules{}
		helper.State[moduleName] = seen
	}
	if h.Zone == "" {
		// The name goes into the JSON, where one directive may become several
		// handlers. Named routes have a State of their own, so they are set apart.
		h.Zone = unusedName(derivedName(r, fmt.Sprint(asJSON(matcher), helper.IsNamedRoute())), seen, p.root)
	} else if earlier := seen[h.Zone]; earlier != nil {
		if err := r.conflict(h.Zone, earlier); err != nil {
			return nil, p.locate(err)
		}
	}
	seen[h.Zone] = r
	return helper.NewRoute(matcher, h), nil
}

// unusedName numbers equal directives in file order, so that they count apart.
func unusedName(name string, seen map[string]*rules, at *line) string {
	numbered := name
	for n := 2; seen[numbered] != nil; n++ {
		numbered = fmt.Sprintf("%s_%d", name, n)
	}
	if numbered != name {
		caddy.Log().Named("http.handlers."+moduleName).Warn(
			"this directive equals an earlier one, so reordering them would swap their counts; give each a zone",
			zap.String("zone", numbered), zap.String("file", at.File), zap.Int("line", at.Line))
	}
	return numbered
}

// parseGlobalOption reads the default stores:
//
//	sliding_ratelimit {
//		memory { ... }
//		redis ... | postgres ...
//		on_error local | allow | deny
//	}
func parseGlobalOption(d *caddyfile.Dispenser, earlier any) (any, error) {
	defaults := new(Handler)
	p := newParser(d, defaults)
	switch {
	case earlier != nil:
		return nil, p.root.wrap(errors.New("the global option is repeated; merge the two blocks"))
	case len(p.root.args) > 0:
		return nil, p.root.wrap(errors.New("the global option only sets stores and on_error; put rates in a directive, inside a site"))
	}
	if err := p.block("", p.root, p.storeOptions()); err != nil {
		return nil, err
	}
	var c checker
	defaults.resolveStores(&c)
	return defaults, p.locate(errors.Join(c.err, p.checkBareMemory()))
}
