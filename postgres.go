package slidingratelimit

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// Postgres configures a store in PostgreSQL 14 or later.
type Postgres struct {
	// The connection URL, which may hold {env.*} and {file.*} placeholders.
	URL string `json:"url,omitempty"`

	// The table, as name or schema.name. It is created if it is missing.
	// Deployments that share a database need one each. Default: `sliding_ratelimit`.
	Table string `json:"table,omitempty"`

	// Makes each batch of writes wait for the disk. Without it only operators' changes wait, and a crash
	// of the database can lose the counts of its last moments.
	Durable bool `json:"durable,omitempty"`

	// Keeps the table out of the write-ahead log, and so out of replicas and archives.
	// A crash or failover empties it. A table that is logged already stays so.
	Unlogged bool `json:"unlogged,omitempty"`

	// The longest that the server may keep a request waiting. Time in which this
	// node is short of CPU does not count. Default: 1s.
	Timeout Duration `json:"timeout,omitempty"`
}

const defaultPostgresTimeout = time.Second

func readPostgres(p *setting.Parser, to **Postgres) setting.Reader {
	return func(l *setting.Line) error {
		if len(l.Args) > 1 {
			return errors.New("it takes one URL; quote a connection string that has spaces")
		}
		*to = &Postgres{URL: strings.Join(l.HostArgs(), "")}
		return p.Block("postgres", l, (*to).grammar())
	}
}

func (p *Postgres) grammar() setting.Grammar {
	return setting.Grammar{
		"table":    setting.HostText(&p.Table),
		"durable":  setting.Flag(&p.Durable),
		"unlogged": setting.Flag(&p.Unlogged),
		"timeout":  setting.Duration(&p.Timeout),
	}
}

func (p Postgres) check(c *setting.Checker) storeBlock {
	p.Table = cmp.Or(p.Table, moduleName)
	p.Timeout = Duration(rate.FormatDuration(p.timeout(c).Milliseconds()))
	if strings.TrimSpace(p.URL) == "" {
		c.Failf("postgres", "there is no URL; give one, as in postgres://caddy@localhost/limits")
	} else if !setting.DependsOnHost(p.URL) {
		c.Check("postgres", postgres.CheckURL(p.URL))
	}
	if p.Durable && p.Unlogged {
		c.Failf("postgres unlogged", "it does not go with durable, since a crash empties an unlogged table; remove one of them")
	}
	_, err := postgres.ParseTable(setting.OnAnyHost(p.Table))
	c.Check("postgres table", err)
	return &p
}

func (p *Postgres) timeout(c *setting.Checker) time.Duration {
	return c.Timeout("postgres timeout", string(p.Timeout), defaultPostgresTimeout)
}

func (p *Postgres) prepare(h *setting.Host) (description string, open func() *shared.Store) {
	table, err := postgres.ParseTable(h.Expand("postgres table", p.Table))
	h.Check("postgres table", err)
	pool, err := postgres.ParseURL(h.Expand("postgres", p.URL))
	h.Check("postgres", err)
	if h.Err != nil {
		return "", nil
	}
	o := postgres.Options{Pool: pool, Table: table, Durable: p.Durable, Unlogged: p.Unlogged, Timeout: p.timeout(&h.Checker), Clock: clock.Injected}
	return o.String(), func() *shared.Store { return postgres.New(o) }
}
