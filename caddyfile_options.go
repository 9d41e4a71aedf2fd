package slidingratelimit

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

// The readers here only turn words into config. Whether that config makes sense
// is for resolve to say, so that JSON is held to the same rules.

func (p *parser) directiveOptions() map[string]reader {
	readers := map[string]reader{
		"zone":           readZone(&p.Zone),
		"limit":          readLimit(&p.Limit),
		"window":         readDuration(&p.Window),
		"rate":           readRates(&p.Rates),
		"algorithm":      readAlgorithm(&p.Algorithm),
		"max_entries":    readNumber(&p.MaxEntries),
		"key":            readKey(&p.Key),
		"on_missing_key": readKeyword(&p.OnMissingKey),
		"ipv4_prefix":    readNumber(&p.IPv4Prefix),
		"ipv6_prefix":    readNumber(&p.IPv6Prefix),
		"exempt":         readKeywords(&p.Exempt),
		"plan":           p.readPlans,
		"cost":           readText((*string)(&p.Cost)),
		"cost_header":    readText(&p.CostHeader),
		"count":          p.readCount,
		"ban":            readDuration(&p.Ban),
		"mode":           readKeyword(&p.Mode),
		"headers":        readKeywords(&p.Headers),
		"response":       readKeyword(&p.Response),
		"status":         readNumber(&p.Status),
		"jitter":         readPercent(&p.Jitter),
		"show_keys":      readFlag(&p.ShowKeys),
	}
	maps.Copy(readers, p.storeOptions())
	return readers
}

func (p *parser) storeOptions() map[string]reader {
	return map[string]reader{"memory": p.readMemory, "redis": p.readRedis, "postgres": p.readPostgres, "on_error": readKeyword(&p.OnError)}
}

func memoryOptions(m *Memory) map[string]reader {
	return map[string]reader{"max_size": readValue(func(text string) error {
		size, err := humanize.ParseBytes(text)
		if err != nil || size > math.MaxInt64 || size < leastMaxSize {
			return fmt.Errorf("%q is not a size of at least 4KiB; write it as in 128MiB", text)
		}
		m.MaxSize = new(int64(size))
		return nil
	})}
}

func (p *parser) redisOptions(r *Redis) map[string]reader {
	return map[string]reader{
		"cluster":           readFlag(&r.Cluster),
		"sharded":           readFlag(&r.Sharded),
		"sentinel":          readHostText(&r.Sentinel),
		"username":          readHostText(&r.Username),
		"password":          readHostText(&r.Password),
		"sentinel_username": readHostText(&r.SentinelUsername),
		"sentinel_password": readHostText(&r.SentinelPassword),
		"prefix":            readHostText(&r.Prefix),
		"clock":             readKeyword(&r.Clock),
		"timeout":           readDuration(&r.Timeout),
		"tls": func(l *line) error {
			if r.TLS = new(RedisTLS); len(l.args) > 0 {
				return errors.New("it takes no value; write tls alone, or with a block")
			}
			return p.block("redis tls", l, tlsOptions(r.TLS))
		},
	}
}

func tlsOptions(t *RedisTLS) map[string]reader {
	return map[string]reader{
		"ca":          readHostText(&t.CA),
		"server_name": readHostText(&t.ServerName),
		"cert": func(l *line) error {
			if err := l.expect(2, 2, "two files, the certificate and its key"); err != nil {
				return err
			}
			t.Cert, t.Key = hostText(l.args[0]), hostText(l.args[1])
			return nil
		},
	}
}

func postgresOptions(p *Postgres) map[string]reader {
	return map[string]reader{"table": readHostText(&p.Table), "durable": readFlag(&p.Durable), "timeout": readDuration(&p.Timeout)}
}

func (p *parser) readMemory(l *line) error {
	if len(l.args) > 0 {
		return errors.New("it takes no value; put max_size in a block under it")
	}
	if p.ownMemory = !l.braces; len(l.block) == 0 {
		return nil
	}
	p.Memory = new(Memory)
	return p.block("memory", l, memoryOptions(p.Memory))
}

func (p *parser) checkBareMemory() error {
	if p.ownMemory && (p.Redis != nil || p.Postgres != nil) {
		return &optionError{"memory", errors.New("on its own it means no shared store, but one is set here; remove it, or give it max_size to size the fallback")}
	}
	return nil
}

func (p *parser) readRedis(l *line) error {
	p.Redis = new(Redis)
	for _, address := range l.args {
		p.Redis.Addresses = append(p.Redis.Addresses, hostText(address))
	}
	return p.block("redis", l, p.redisOptions(p.Redis))
}

func (p *parser) readPostgres(l *line) error {
	if len(l.args) > 1 {
		return errors.New("it takes one URL; quote a connection string that has spaces")
	}
	p.Postgres = &Postgres{URL: hostText(strings.Join(l.args, ""))}
	return p.block("postgres", l, postgresOptions(p.Postgres))
}

func (p *parser) readPlans(l *line) error {
	if len(l.args) != 1 {
		return errors.New("it takes one placeholder and a block, as in plan {vars.plan} { ... }")
	}
	p.Plan, p.Plans = l.args[0], map[string]Plan{}
	for _, entry := range l.block {
		option := "plan " + entry.Text
		if first := p.lines[option]; first != nil {
			return entry.wrap(fmt.Errorf("%s is repeated from line %d; give it once, with all its rates on that line", option, first.Line))
		}
		p.lines[option] = entry
		plan := Plan{Unlimited: len(entry.args) == 1 && len(entry.block) == 0 && strings.EqualFold(entry.args[0], "unlimited")}
		if !plan.Unlimited {
			if err := readRates(&plan.Rates)(entry); err != nil {
				return entry.wrap(&optionError{option, err})
			}
		}
		p.Plans[entry.Text] = plan
	}
	return nil
}

var statusPattern = regexp.MustCompile(`^(?:(\d{3})|(\d)xx)$`)

func (p *parser) readCount(l *line) error {
	var words []string
	if err := readKeywords(&words)(l); err != nil {
		return err
	}
	if p.Count = words[0]; p.Count != "status" && len(words) > 1 {
		return errors.New("only status is followed by more; write passed, attempts, or as in status 401 403")
	}
	for _, word := range words[1:] {
		match := statusPattern.FindStringSubmatch(word)
		if match == nil || word[0] == '0' {
			return fmt.Errorf("%q is not a status; write it as in 401 or 4xx", word)
		}
		status, _ := strconv.Atoi(match[1] + match[2])
		p.CountStatus = append(p.CountStatus, status)
	}
	return nil
}
