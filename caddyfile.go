package slidingratelimit

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

// UnmarshalCaddyfile reads the directive, without its matcher:
//
//	sliding_ratelimit [<matcher>] [<rate>...] {
//		zone           <name>
//		limit          <n>
//		window         <duration> | calendar-day | calendar-month | concurrent
//		rate           <rate>...
//		rate_from      <placeholder>
//		timezone       <IANA name>
//		algorithm      log | counter
//		max_entries    <n>
//
//		key            <template> | global
//		ignore_case
//		ignore_accents
//		max_body       <size>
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
//		cost_body      [llm] [<path>...]
//		count          passed | attempts | status <code | 4xx>...
//		reserve        on | off
//		reset_on       <code | 2xx>...
//		ban            <duration>...
//		max_wait       <duration>
//		fair           <template> | visitors
//		weight         <n | placeholder>
//		mode           enforce | observe | <placeholder>
//
//		headers        off | [draft-12] [draft-10] [draft-6] [x-ratelimit]
//		response       auto | json | problem | html | openai | error
//		status         <code>
//		jitter         <percent>
//		show_keys
//
//		memory {
//			max_size <size>
//			persist  [<directory> | off]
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
//			unlogged
//			timeout <duration>
//		}
//		on_error local | allow | deny
//		lease
//	}
func (h *Handler) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	_, _, err := h.parse(d, &Handler{})
	return err
}

// grammar has a row for each option of the directive.
func (h *Handler) grammar(p *setting.Parser) setting.Grammar {
	grammar := setting.Grammar{
		"zone":           readZone(&h.Zone),
		"limit":          readLimit(&h.Limit),
		"window":         readWindow(&h.Window),
		"rate":           readRates(&h.Rates),
		"rate_from":      setting.Text(&h.RateFrom),
		"timezone":       setting.Text(&h.Timezone),
		"algorithm":      readAlgorithm(&h.Algorithm),
		"max_entries":    setting.Number(&h.MaxEntries),
		"key":            readKey(&h.Key),
		"ignore_case":    setting.Flag(&h.IgnoreCase),
		"ignore_accents": setting.Flag(&h.IgnoreAccents),
		"max_body":       setting.Size(&h.MaxBody, leastMaxBody, "1MiB"),
		"on_missing_key": setting.Word(&h.OnMissingKey),
		"ipv4_prefix":    setting.Number(&h.IPv4Prefix),
		"ipv6_prefix":    setting.Number(&h.IPv6Prefix),
		"exempt":         setting.Words(&h.Exempt),
		"plan":           h.readPlans(p),
		"cost":           setting.Text(&h.Cost),
		"cost_header":    setting.Text(&h.CostHeader),
		"cost_body":      setting.Texts(&h.CostBody),
		"reset_on":       setting.Values("value", h.readResetOn),
		"count":          setting.Values("value", h.readCount),
		"reserve":        setting.Switch(&h.Reserve),
		"ban":            h.readBan,
		"max_wait":       readMaxWait(&h.MaxWait),
		"fair":           readKey(&h.Fair),
		"weight":         setting.Text(&h.Weight),
		"mode":           setting.Word(&h.Mode),
		"headers":        setting.Words(&h.Headers),
		"response":       setting.Word(&h.Response),
		"status":         setting.Number(&h.Status),
		"jitter":         setting.Percent(&h.Jitter),
		"show_keys":      setting.Flag(&h.ShowKeys),
		"lease":          setting.Flag(&h.Lease),
	}
	maps.Copy(grammar, h.storeGrammar(p))
	return grammar
}

// storeGrammar has the options that the directive shares with the global option.
func (h *Handler) storeGrammar(p *setting.Parser) setting.Grammar {
	return setting.Grammar{
		"memory":   readMemory(p, &h.Memory),
		"redis":    readRedis(p, &h.Redis),
		"postgres": readPostgres(p, &h.Postgres),
		"on_error": setting.Word(&h.OnError),
	}
}

// homes tells where each option belongs. Only the names in it are used.
func homes() map[string]setting.Grammar {
	return map[string]setting.Grammar{
		"a site's directive": new(Handler).grammar(nil),
		"the memory block":   new(Memory).grammar(),
		"the redis block":    new(Redis).grammar(nil),
		"redis's tls block":  new(RedisTLS).grammar(),
		"the postgres block": new(Postgres).grammar(),
	}
}

// parse reads the directive, takes the stores that it lacks from defaults, and
// checks the whole.
func (h *Handler) parse(d *caddyfile.Dispenser, defaults *Handler) (*setting.Parser, *definition, error) {
	p := setting.NewParser(d, homes())
	if err := appendRates(&h.Rates, p.Root.Args); err != nil {
		return nil, nil, p.Root.Wrap(err)
	}
	if err := p.Block("", p.Root, h.grammar(p)); err != nil {
		return nil, nil, err
	}
	if !hasBareMemory(p) && len(h.storeBlocks()) == 0 {
		h.Redis, h.Postgres = defaults.Redis, defaults.Postgres
	}
	h.Memory, h.OnError = h.Memory.withDefaults(defaults.Memory), cmp.Or(h.OnError, defaults.OnError)

	zone, _, err := h.resolve()
	return p, zone, p.Locate(errors.Join(err, h.checkBareMemory(p)))
}

func parseDirective(helper httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	helper.Next()
	matcher, err := helper.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	defaults, _ := helper.Option(moduleName).(*Handler)
	h := new(Handler)
	p, zone, err := h.parse(helper.Dispenser, cmp.Or(defaults, &Handler{}))
	if err != nil {
		return nil, err
	}

	names, _ := helper.State[moduleName].(*caddyfileNames)
	if names == nil {
		names = newCaddyfileNames(helper.IsNamedRoute())
		helper.State[moduleName] = names
	}
	if h.Zone == "" {
		// The name goes into the JSON, where one directive may become several handlers.
		h.Zone, err = names.derive(zone, asJSON(matcher), p.Root)
	} else {
		err = names.declare(h.Zone, zone)
	}
	if err != nil {
		return nil, p.Locate(err)
	}
	routes := helper.NewRoute(matcher, h)
	if second := routeinfo.SecondMatcher(matcher); second != nil {
		routes = append(routes, helper.NewRoute(second, h)...)
	}
	return routes, nil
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
	p := setting.NewParser(d, homes())
	switch {
	case earlier != nil:
		return nil, p.Root.Wrap(errors.New("the global option is repeated; merge the two blocks"))
	case len(p.Root.Args) > 0:
		return nil, p.Root.Wrap(errors.New("the global option only sets stores and on_error; put rates in a directive, inside a site"))
	}
	if err := p.Block("", p.Root, defaults.storeGrammar(p)); err != nil {
		return nil, err
	}
	var c setting.Checker
	defaults.resolveStores(&c, new(definition))
	return defaults, p.Locate(errors.Join(c.Err, defaults.checkBareMemory(p)))
}

func readZone(to *string) setting.Reader {
	return func(l *setting.Line) error {
		if len(l.Block) > 0 {
			return errors.New("it takes a name and no block; one directive is one zone, so move these options up a level")
		}
		return setting.Text(to)(l)
	}
}

func readKey(to *string) setting.Reader {
	return func(l *setting.Line) error {
		if len(l.Args) > 1 {
			return errors.New("it takes one template; join its placeholders, as in {client_ip}:{path}")
		}
		if err := setting.Text(to)(l); err != nil || !strings.EqualFold(*to, "global") {
			return err
		}
		*to = "global"
		return nil
	}
}

func readAlgorithm(to *string) setting.Reader {
	return setting.Value(func(text string) error {
		algorithm, err := rate.ParseAlgorithm(text)
		*to = algorithm.String()
		return err
	})
}

func readLimit(to **int64) setting.Reader {
	return setting.Value(func(text string) error {
		if strings.Contains(text, "/") {
			return fmt.Errorf("%q has a window in it; write rate %s", text, text)
		}
		limit, err := rate.ParseLimit(text)
		*to = &limit
		return err
	})
}

func readWindow(to *Duration) setting.Reader {
	return setting.Value(func(text string) error {
		size, err := rate.ParseSize(text)
		*to = Duration(rate.FormatSize(size))
		return err
	})
}

func readMaxWait(to *Duration) setting.Reader {
	return func(l *setting.Line) error {
		if len(l.Args) == 1 && slices.Contains([]string{"off", "0", "0s"}, strings.ToLower(l.Args[0])) {
			return errors.New("no request waits unless it or fair is set, so remove the line")
		}
		return setting.Duration(to)(l)
	}
}

func readRates(to *[]Rate) setting.Reader {
	return setting.Values("rate", func(texts []string) error { return appendRates(to, texts) })
}

func appendRates(to *[]Rate, texts []string) error {
	for _, text := range texts {
		if strings.IndexAny(text, "/@*") == 0 {
			return fmt.Errorf("%q is not a rate; the matcher goes first, right after the directive's name, and there can be only one", text)
		}
		if strings.HasSuffix(text, "/*") {
			return errors.New("a matcher of paths begins with a slash, as in /api/*")
		}
		if strings.ContainsAny(text, ":@") {
			return fmt.Errorf("%q is not a rate; a store goes in the directive's block, as in redis <url>", setting.WithoutSecrets(text))
		}
		if word, advice := setting.Foreign(text); advice != "" && !strings.Contains(text, "/") {
			return fmt.Errorf("%q is not a rate; %s", word, advice)
		}
		w, err := rate.Parse(text)
		if err != nil {
			return err
		}
		*to = append(*to, Rate{Limit: &w.Limit, Window: Duration(rate.FormatSize(w.Size))})
	}
	return nil
}

func (h *Handler) readPlans(p *setting.Parser) setting.Reader {
	readPlan := func(l *setting.Line) (err error) {
		plan := Plan{Unlimited: len(l.Args) == 1 && len(l.Block) == 0 && strings.EqualFold(l.Args[0], "unlimited")}
		if !plan.Unlimited {
			err = readRates(&plan.Rates)(l)
		}
		h.Plans[l.Text] = plan
		return err
	}
	return func(l *setting.Line) error {
		if len(l.Args) != 1 {
			return errors.New("it takes one placeholder and a block, as in plan {vars.plan} { ... }")
		}
		h.Plan, h.Plans = l.Args[0], map[string]Plan{}
		for _, entry := range l.Block {
			if err := p.Option("plan "+entry.Text, "rates", entry, readPlan); err != nil {
				return err
			}
		}
		return nil
	}
}

func (h *Handler) readCount(words []string) error {
	h.Count = strings.ToLower(words[0])
	if h.Count != "status" && len(words) > 1 {
		return errors.New("only status is followed by more; write passed, attempts, or as in status 401 403")
	}
	return appendStatuses(&h.CountStatus, words[1:])
}

func (h *Handler) readResetOn(words []string) error { return appendStatuses(&h.ResetOn, words) }

func (h *Handler) readBan(l *setting.Line) error {
	var durations []Duration
	for _, text := range l.Args {
		millis, err := rate.ParseDuration(text)
		if err != nil {
			return err
		}
		durations = append(durations, Duration(rate.FormatDuration(millis)))
	}
	if err := l.Expect(1, math.MaxInt, "at least one duration"); err != nil {
		return err
	}
	h.Ban, h.RepeatBans = durations[0], durations[1:]
	return nil
}

var statusPattern = regexp.MustCompile(`^(?:(\d{3})|(\d)xx)$`)

func appendStatuses(to *[]int, words []string) error {
	for _, word := range words {
		word = strings.ToLower(word)
		match := statusPattern.FindStringSubmatch(word)
		if match == nil || word[0] == '0' {
			return fmt.Errorf("%q is not a status; write it as in 401 or 4xx", word)
		}
		status, _ := strconv.Atoi(match[1] + match[2])
		*to = append(*to, status)
	}
	return nil
}
