package slidingratelimit

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// sharedStore is a shared store's config, made ready for this host.
type sharedStore struct {
	// id is equal for configs that can share their connections.
	id          [sha256.Size]byte
	description string
	open        func() *shared.Store
}

// host expands placeholders and reads files. It keeps all that it hands out,
// so that a rotated password or certificate makes a different store.
type host struct {
	checker
	read []byte
}

// shared returns nil for a zone that counts in memory.
func (s *stores) shared() (*sharedStore, error) {
	var h host
	var config *sharedStore
	switch {
	case s.redis != nil:
		config = h.redis(s.redis)
	case s.postgres != nil:
		config = h.postgres(s.postgres)
	}
	if config == nil || h.err != nil {
		return nil, h.err
	}
	config.id = sha256.Sum256(append(h.read, asJSON(s.redis)+asJSON(s.postgres)...))
	return config, nil
}

// expand leaves all other braces alone, since a password may hold them.
func (h *host) expand(option, text string) string {
	text = hostPlaceholder.ReplaceAllStringFunc(text, func(placeholder string) string {
		value, _ := caddy.NewReplacer().GetString(placeholder[1 : len(placeholder)-1])
		fromFile := strings.HasPrefix(placeholder, "{file.")
		if fromFile {
			value = strings.TrimSpace(strings.TrimPrefix(value, "\ufeff")) // editors add these
		}
		// One config can serve hosts with and without a login, but only by the environment.
		if value == "" && (!isLogin(option) || fromFile) {
			h.failf(option, "%s expands to nothing; set it where Caddy runs", placeholder)
		}
		return value
	})
	h.read = fmt.Appendf(h.read, "%q", text)
	return text
}

func isLogin(option string) bool {
	return strings.HasSuffix(option, "password") || strings.HasSuffix(option, "username")
}

func (h *host) file(option, name string) []byte {
	data, err := os.ReadFile(h.expand(option, name))
	h.check(option, err)
	h.read = append(h.read, data...)
	return data
}

func (h *host) duration(d Duration) time.Duration {
	return time.Duration(h.millis("timeout", d, 0)) * time.Millisecond
}

// quietRedis keeps an outage to the one line that names its cause.
var quietRedis = sync.OnceFunc(func() {
	redis.LogTo(func(message string) { caddy.Log().Named("go-redis").Debug(message) })
})

func (h *host) redis(r *Redis) *sharedStore {
	o := h.redisServers(r)
	o.Sharded, o.Timeout = r.Sharded, h.duration(r.Timeout)
	o.TLS = cmp.Or(h.tls(r.TLS), o.TLS)
	o.Prefix = h.expand("redis prefix", r.Prefix)
	if !keyPrefix.MatchString(o.Prefix) {
		h.failf("redis prefix", "%s expands to %q; use 1 to 64 letters, digits or any of _ . : / -", r.Prefix, o.Prefix)
	}
	o.FreshLogins = freshLogins(r, o.Logins)
	if r.Clock == "local" {
		o.Clock = func() int64 { return time.Now().UnixMilli() }
	}
	if testClock != nil {
		o.Clock, o.Prelude = testClock, testPrelude
	}
	return &sharedStore{description: o.String(), open: func() *shared.Store {
		quietRedis()
		return redis.New(o)
	}}
}

// redisServers returns the options that say where the servers are and how to log in.
func (h *host) redisServers(r *Redis) redis.Options {
	o := redis.Options{Cluster: r.Cluster, Sentinel: h.expand("redis sentinel", r.Sentinel)}
	o.Login.Username = h.expand("redis username", r.Username)
	o.Login.Password = h.expand("redis password", r.Password)
	o.SentinelLogin.Username = h.expand("redis sentinel_username", r.SentinelUsername)
	o.SentinelLogin.Password = h.expand("redis sentinel_password", r.SentinelPassword)
	for _, address := range r.Addresses {
		h.redisAddress(&o, address, h.expand("redis", address))
	}
	return o
}

// freshLogins returns a function that reads the logins again. While a file is
// empty or missing, as it may be during a rotation, the last good ones stay.
func freshLogins(r *Redis, last redis.Logins) func() redis.Logins {
	var mu sync.Mutex
	return func() redis.Logins {
		mu.Lock()
		defer mu.Unlock()
		var h host
		if o := h.redisServers(r); h.err == nil {
			last = o.Logins
		}
		return last
	}
}

func (h *host) tls(t *RedisTLS) *tls.Config {
	if t == nil {
		return nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: h.expand("redis tls server_name", t.ServerName)}
	if t.CA != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(h.file("redis tls ca", t.CA)) {
			h.failf("redis tls ca", "%s holds no certificate; it must be in PEM form", t.CA)
		}
	}
	if t.Cert != "" {
		certificate, err := tls.X509KeyPair(h.file("redis tls cert", t.Cert), h.file("redis tls cert", t.Key))
		h.check("redis tls cert", err)
		config.Certificates = []tls.Certificate{certificate}
	}
	return config
}

func (h *host) postgres(p *Postgres) *sharedStore {
	o := postgres.Options{Durable: p.Durable, Timeout: h.duration(p.Timeout), Clock: testClock}
	var err error
	o.Table, err = postgres.ParseTable(h.expand("postgres table", p.Table))
	h.check("postgres table", err)
	o.Pool, err = postgres.ParseURL(h.expand("postgres", p.URL))
	if h.check("postgres", err); err != nil {
		return nil
	}
	return &sharedStore{description: o.String(), open: func() *shared.Store { return postgres.New(o) }}
}
