package slidingratelimit

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// Redis configures a store in Redis 6.2 or later, or in Valkey. Its addresses,
// logins and file names may hold {env.*} and {file.*} placeholders.
type Redis struct {
	// URLs (redis://, rediss://, unix://) or host:port pairs. A standalone server
	// has one; with `cluster` or `sentinel`, list any of the nodes or Sentinels.
	Addresses []string `json:"addresses,omitempty"`

	// The addresses are nodes of a Cluster.
	Cluster bool `json:"cluster,omitempty"`

	// The addresses are Sentinels, and this is the name of their master.
	Sentinel string `json:"sentinel,omitempty"`

	// The address is a proxy that spreads keys over several servers and routes a
	// script by its first key, so each script gets one key. Without it, such a
	// proxy silently puts keys on the wrong servers. A server that refuses keys
	// of different slots needs no option.
	Sharded bool `json:"sharded,omitempty"`

	// The ACL user on the servers that hold the data.
	Username string `json:"username,omitempty"`

	// The password on the servers that hold the data. One in {file.*} is read
	// again for each connection, so it may be a token that rotates.
	Password string `json:"password,omitempty"`

	// The ACL user on the Sentinels.
	SentinelUsername string `json:"sentinel_username,omitempty"`

	// The password on the Sentinels.
	SentinelPassword string `json:"sentinel_password,omitempty"`

	// Turns TLS on, as a rediss:// address does, and configures it.
	TLS *RedisTLS `json:"tls,omitempty"`

	// The start of every key's name. Deployments that share a server need one
	// each. Default: `srl`.
	Prefix string `json:"prefix,omitempty"`

	// Whose time decides: the `server`'s, or this node's (`local`) for hosts
	// that forbid TIME in scripts. Default: `server`.
	Clock string `json:"clock,omitempty"`

	// The longest that the server may keep a request waiting. Time in which this
	// node is short of CPU does not count. Default: 250ms.
	Timeout Duration `json:"timeout,omitempty"`
}

// RedisTLS configures TLS to Redis. Its files are read at each config load.
type RedisTLS struct {
	// A PEM file of the authorities to trust. Default: the system's.
	CA string `json:"ca,omitempty"`

	// A PEM file with the client certificate.
	Cert string `json:"cert,omitempty"`

	// A PEM file with that certificate's key.
	Key string `json:"key,omitempty"`

	// The name that servers' certificates must have. Default: each one's host.
	ServerName string `json:"server_name,omitempty"`
}

const defaultRedisTimeout = 250 * time.Millisecond

var keyPrefix = regexp.MustCompile(`^[A-Za-z0-9_.:/-]{1,64}$`)

func readRedis(p *setting.Parser, to **Redis) setting.Reader {
	return func(l *setting.Line) error {
		*to = &Redis{Addresses: l.HostArgs()}
		return p.Block("redis", l, (*to).grammar(p))
	}
}

func (r *Redis) grammar(p *setting.Parser) setting.Grammar {
	return setting.Grammar{
		"cluster":           setting.Flag(&r.Cluster),
		"sharded":           setting.Flag(&r.Sharded),
		"sentinel":          setting.HostText(&r.Sentinel),
		"username":          setting.HostText(&r.Username),
		"password":          setting.HostText(&r.Password),
		"sentinel_username": setting.HostText(&r.SentinelUsername),
		"sentinel_password": setting.HostText(&r.SentinelPassword),
		"prefix":            setting.HostText(&r.Prefix),
		"clock":             setting.Word(&r.Clock),
		"timeout":           setting.Duration(&r.Timeout),
		"tls": func(l *setting.Line) error {
			if len(l.Args) > 0 {
				return errors.New("it takes no value; write tls alone, or with a block")
			}
			r.TLS = new(RedisTLS)
			return p.Block("redis tls", l, r.TLS.grammar())
		},
	}
}

func (t *RedisTLS) grammar() setting.Grammar {
	return setting.Grammar{
		"ca":          setting.HostText(&t.CA),
		"server_name": setting.HostText(&t.ServerName),
		"cert": func(l *setting.Line) error {
			if err := l.Expect(2, 2, "two files, the certificate and its key"); err != nil {
				return err
			}
			files := l.HostArgs()
			t.Cert, t.Key = files[0], files[1]
			return nil
		},
	}
}

func (r Redis) check(c *setting.Checker) storeBlock {
	r.Prefix = cmp.Or(r.Prefix, "srl")
	r.Clock = setting.Keyword(c, "redis clock", r.Clock, "server", "local")
	r.Timeout = Duration(rate.FormatDuration(r.timeout(c).Milliseconds()))
	switch {
	case len(r.Addresses) == 0:
		c.Failf("redis", "there is no address; give one, as in redis://localhost:6379")
	case r.Cluster && r.Sentinel != "":
		c.Failf("redis sentinel", "it cannot go with cluster; remove one")
	case len(r.Addresses) > 1 && !r.Cluster && r.Sentinel == "":
		c.Failf("redis", "a standalone server has one address, not %d; add cluster, or sentinel with the master's name", len(r.Addresses))
	case r.Sentinel == "" && r.SentinelUsername+r.SentinelPassword != "":
		c.Failf("redis", "a Sentinel login is given without sentinel; add it with the master's name, or use username and password")
	case !keyPrefix.MatchString(setting.OnAnyHost(r.Prefix)):
		c.Failf("redis prefix", "%q is not a prefix; use 1 to 64 letters, digits or any of _ . : / -", r.Prefix)
	case r.TLS != nil && (r.TLS.Cert == "") != (r.TLS.Key == ""):
		c.Failf("redis tls", "a client certificate needs both cert and key")
	}
	trial := redis.Options{Cluster: r.Cluster, Sentinel: r.Sentinel}
	for _, address := range r.Addresses {
		if !setting.DependsOnHost(address) {
			addRedisAddress(c, &trial, address, address)
		}
	}
	return &r
}

func (r *Redis) timeout(c *setting.Checker) time.Duration {
	return c.Timeout("redis timeout", string(r.Timeout), defaultRedisTimeout)
}

func addRedisAddress(c *setting.Checker, o *redis.Options, written, address string) {
	if strings.TrimSpace(address) == "" {
		c.Failf("redis", "an address is empty; give one, as in redis://localhost:6379")
	} else if err := o.AddAddress(address); err != nil {
		c.Failf("redis", "the address %q is wrong: %w", setting.WithoutSecrets(written), err)
	}
}

// quietRedis sends go-redis's own messages to the debug log, so that an outage shows as the one line
// that names its cause.
var quietRedis = sync.OnceFunc(func() {
	redis.LogTo(func(message string) { caddy.Log().Named("go-redis").Debug(message) })
})

func (r *Redis) prepare(h *setting.Host) (description string, open func() *shared.Store) {
	o := r.servers(h)
	o.Sharded, o.Timeout = r.Sharded, r.timeout(&h.Checker)
	o.TLS = cmp.Or(r.TLS.load(h), o.TLS)
	o.Prefix = h.Expand("redis prefix", r.Prefix)
	if !keyPrefix.MatchString(o.Prefix) {
		h.Failf("redis prefix", "%s expands to %q; use 1 to 64 letters, digits or any of _ . : / -", r.Prefix, o.Prefix)
	}
	o.FreshLogins = r.freshLogins(o.Logins)
	if r.Clock == "local" {
		o.Clock = func() int64 { return time.Now().UnixMilli() }
	}
	if clock.Injected != nil {
		o.Clock = clock.Injected
	}
	return o.String(), func() *shared.Store {
		quietRedis()
		return redis.New(o)
	}
}

// servers returns the options that say where the servers are and how to log in.
func (r *Redis) servers(h *setting.Host) redis.Options {
	o := redis.Options{Cluster: r.Cluster, Sentinel: h.Expand("redis sentinel", r.Sentinel)}
	o.Login.Username = h.Expand("redis username", r.Username)
	o.Login.Password = h.Expand("redis password", r.Password)
	o.SentinelLogin.Username = h.Expand("redis sentinel_username", r.SentinelUsername)
	o.SentinelLogin.Password = h.Expand("redis sentinel_password", r.SentinelPassword)
	for _, address := range r.Addresses {
		addRedisAddress(&h.Checker, &o, address, h.Expand("redis", address))
	}
	return o
}

// freshLogins returns a function that reads the logins again. While a file is
// empty or missing, as it may be during a rotation, the last good ones stay.
func (r *Redis) freshLogins(last redis.Logins) func() redis.Logins {
	var mu sync.Mutex
	return func() redis.Logins {
		mu.Lock()
		defer mu.Unlock()
		var h setting.Host
		if o := r.servers(&h); h.Err == nil {
			last = o.Logins
		}
		return last
	}
}

func (t *RedisTLS) load(h *setting.Host) *tls.Config {
	if t == nil {
		return nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: h.Expand("redis tls server_name", t.ServerName)}
	if t.CA != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(h.File("redis tls ca", t.CA)) {
			h.Failf("redis tls ca", "%s holds no certificate; it must be in PEM form", t.CA)
		}
	}
	if t.Cert != "" {
		certificate, err := tls.X509KeyPair(h.File("redis tls cert", t.Cert), h.File("redis tls cert", t.Key))
		h.Check("redis tls cert", err)
		config.Certificates = []tls.Certificate{certificate}
	}
	return config
}
