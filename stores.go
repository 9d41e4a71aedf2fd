package slidingratelimit

import (
	"cmp"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/zone"
)

const (
	defaultMaxSize = 128 << 20
	leastMaxSize   = 4 << 10
)

var (
	keyPrefix       = regexp.MustCompile(`^[A-Za-z0-9_.:/-]{1,64}$`)
	hostPlaceholder = regexp.MustCompile(`\{(env|file)\.[^{}]+\}`)
)

// stores are a zone's checked store blocks, with their defaults filled in and
// their placeholders still to be expanded.
type stores struct {
	maxBytes int64
	onError  zone.OnError
	redis    *Redis
	postgres *Postgres
}

func (h *Handler) resolveStores(c *checker) stores {
	s := stores{
		maxBytes: c.number("memory max_size", cmp.Or(h.Memory, &Memory{}).MaxSize, defaultMaxSize, leastMaxSize, math.MaxInt64),
		onError:  keyword(c, "on_error", h.OnError, zone.OnErrorLocal, zone.OnErrorAllow, zone.OnErrorDeny),
	}
	if h.Redis != nil && h.Postgres != nil {
		c.failf("postgres", "a zone has one shared store, and this one has redis too; remove one")
	}
	if h.Redis != nil {
		s.redis = h.Redis.resolve(c)
	}
	if h.Postgres != nil {
		s.postgres = h.Postgres.resolve(c)
	}
	return s
}

func (r Redis) resolve(c *checker) *Redis {
	r.Prefix = cmp.Or(r.Prefix, "srl")
	r.Clock = keyword(c, "redis clock", r.Clock, "server", "local")
	r.Timeout = c.timeout("redis timeout", r.Timeout, 250)
	switch {
	case len(r.Addresses) == 0:
		c.failf("redis", "there is no address; give one, as in redis://localhost:6379")
	case r.Cluster && r.Sentinel != "":
		c.failf("redis sentinel", "it cannot go with cluster; remove one")
	case len(r.Addresses) > 1 && !r.Cluster && r.Sentinel == "":
		c.failf("redis", "a standalone server has one address, not %d; add cluster, or sentinel with the master's name", len(r.Addresses))
	case r.Sentinel == "" && r.SentinelUsername+r.SentinelPassword != "":
		c.failf("redis", "a Sentinel login is given without sentinel; add it with the master's name, or use username and password")
	case !keyPrefix.MatchString(hostPlaceholder.ReplaceAllString(r.Prefix, "x")):
		c.failf("redis prefix", "%q is not a prefix; use 1 to 64 letters, digits or any of _ . : / -", r.Prefix)
	case r.TLS != nil && (r.TLS.Cert == "") != (r.TLS.Key == ""):
		c.failf("redis tls", "a client certificate needs both cert and key")
	}
	trial := redis.Options{Cluster: r.Cluster, Sentinel: r.Sentinel}
	for _, address := range r.Addresses {
		if !hostPlaceholder.MatchString(address) {
			c.redisAddress(&trial, address, address)
		}
	}
	return &r
}

func (c *checker) redisAddress(o *redis.Options, written, address string) {
	if strings.TrimSpace(address) == "" {
		c.failf("redis", "an address is empty; give one, as in redis://localhost:6379")
	} else if err := o.AddAddress(address); err != nil {
		c.failf("redis", "the address %q is wrong: %w", withoutSecrets(written), err)
	}
}

// urlParts finds a URL's scheme, and a harmless host, port and path at its end.
var urlParts = regexp.MustCompile(`(?s)^(\w+://)?(?:([^=]*@)?((?:[\w./{}-]*|\[[\w:]+\])(?::\d{1,5})?(?:/\d*)?)|.*)$`)

// withoutSecrets keeps of a URL, however malformed, only what cannot be a password.
func withoutSecrets(url string) string {
	parts := urlParts.FindStringSubmatch(url)
	switch scheme, login, host := parts[1], parts[2], parts[3]; {
	case scheme+host == url:
		return url
	case login != "":
		return scheme + "***@" + host
	default:
		return scheme + "***"
	}
}

func (p Postgres) resolve(c *checker) *Postgres {
	p.Table = cmp.Or(p.Table, moduleName)
	p.Timeout = c.timeout("postgres timeout", p.Timeout, 1000)
	if strings.TrimSpace(p.URL) == "" {
		c.failf("postgres", "there is no URL; give one, as in postgres://caddy@localhost/limits")
	} else if !hostPlaceholder.MatchString(p.URL) {
		c.check("postgres", postgres.CheckURL(p.URL))
	}
	_, err := postgres.ParseTable(hostPlaceholder.ReplaceAllString(p.Table, "x"))
	c.check("postgres table", err)
	return &p
}

func (c *checker) timeout(option string, d Duration, fallback int64) Duration {
	millis := c.millis(option, d, fallback)
	if millis > time.Hour.Milliseconds() {
		c.failf(option, "%q is too long; the most is 1h", d)
	}
	return Duration(rate.FormatDuration(millis))
}
