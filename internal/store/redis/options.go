package redis

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// Options say how to reach Redis and how to use it.
type Options struct {
	// Addresses are host:port pairs, or the path of one unix socket.
	Addresses []string
	Cluster   bool
	Sentinel  string // the master's name, when Addresses are Sentinels
	DB        int
	TLS       *tls.Config

	Username, Password                 string
	SentinelUsername, SentinelPassword string

	Prefix  string
	Timeout time.Duration

	// Clock, if set, stands in for the server's. It tells Unix milliseconds.
	Clock func() int64

	// Grace lengthens every key's life, for a Clock that runs slower than the server's.
	Grace time.Duration

	// Warn, if set, hears of server settings that endanger the counts.
	Warn func(message string)
}

// AddAddress takes a URL, a host with an optional port, or a socket's path.
// Set the other options first. Its errors never quote a password.
func (o *Options) AddAddress(address string) error {
	switch {
	case strings.HasPrefix(address, "/"):
		address = "unix://" + address
	case strings.HasPrefix(address, "unix//"):
		address = "unix://" + strings.TrimPrefix(address, "unix/")
	case !strings.Contains(address, "://"):
		address = "redis://" + address
	}
	u, err := url.Parse(address)
	if err != nil || strings.Contains(address, "#") {
		return errors.New("it is not a URL or host:port; write redis://host:6379, and percent-encode any password in it")
	}
	database := strings.TrimPrefix(u.Path, "/")
	for name, values := range u.Query() {
		if name != "db" {
			return errors.New("the only query parameter it may have is db; use the options of the redis block instead")
		}
		database = values[0]
	}

	switch u.Scheme {
	case "unix":
		if u.Host != "" || u.Path == "" || o.Cluster || o.Sentinel != "" {
			return errors.New("a socket is for one standalone server, and is written unix:///path/to/redis.sock")
		}
		database = u.Query().Get("db")
		o.Addresses = append(o.Addresses, u.Path)
	case "redis", "rediss", "valkey", "valkeys":
		if err := o.addHost(u); err != nil {
			return err
		}
	default:
		return fmt.Errorf("its scheme %q is unknown; write redis://, rediss:// or unix://", u.Scheme)
	}
	return errors.Join(o.setDatabase(database), o.setLogin(u.User))
}

func (o *Options) addHost(u *url.URL) error {
	if u.Hostname() == "" {
		return errors.New("it has no host; write redis://host:6379")
	}
	if strings.ContainsAny(u.Host, ",;") || strings.Contains(u.Hostname(), ":") && !strings.HasPrefix(u.Host, "[") {
		return errors.New("its host is not one name; put spaces between addresses, and brackets around an IPv6 one")
	}
	port := cmp.Or(u.Port(), "6379")
	if o.Sentinel != "" {
		port = cmp.Or(u.Port(), "26379")
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return errors.New("its port must be from 1 to 65535")
	}
	if o.TLS == nil && (u.Scheme == "rediss" || u.Scheme == "valkeys") {
		o.TLS = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	o.Addresses = append(o.Addresses, net.JoinHostPort(u.Hostname(), port))
	return nil
}

func (o *Options) setDatabase(text string) error {
	if text == "" {
		return nil
	}
	db, err := strconv.Atoi(text)
	switch {
	case err != nil || db < 0:
		return errors.New("its path must be a database number, as in redis://host:6379/0; percent-encode any password in it")
	case o.Cluster && db != 0:
		return errors.New("a Cluster has only database 0; use prefix to keep deployments apart")
	case o.DB != 0 && db != o.DB:
		return errors.New("it names a different database from the address before it")
	}
	o.DB = db
	return nil
}

// setLogin applies a URL's login to the server that the URL names.
func (o *Options) setLogin(login *url.Userinfo) error {
	username, password := &o.Username, &o.Password
	if o.Sentinel != "" {
		username, password = &o.SentinelUsername, &o.SentinelPassword
	}
	secret, _ := login.Password()
	for field, value := range map[*string]string{username: login.Username(), password: secret} {
		if *field != "" && value != "" && *field != value {
			return errors.New("its login differs from one given elsewhere in the block; give it once")
		}
		*field = cmp.Or(*field, value)
	}
	return nil
}

// String describes the server without its secrets.
func (o *Options) String() string {
	addresses := strings.Join(o.Addresses, ",")
	switch {
	case o.Cluster:
		return "redis cluster " + addresses
	case o.Sentinel != "":
		return "redis sentinel " + o.Sentinel + " " + addresses
	}
	return "redis " + addresses
}

// newClient touches no network. It turns off every default of go-redis that
// would repeat a call or outlast a deadline.
func (o *Options) newClient() goredis.UniversalClient {
	u := &goredis.UniversalOptions{
		Addrs: o.Addresses, MasterName: o.Sentinel, DB: o.DB, TLSConfig: o.TLS,
		Username: o.Username, Password: o.Password,
		SentinelUsername: o.SentinelUsername, SentinelPassword: o.SentinelPassword,

		// Or a user without a password would silently be the default user.
		AuthEmptyPassword: o.Username != "", SentinelAuthEmptyPassword: o.SentinelUsername != "",

		MaxRetries: -1, DialerRetries: 1, ContextTimeoutEnabled: true,
		DialTimeout: o.Timeout, ReadTimeout: o.Timeout, WriteTimeout: o.Timeout,

		// One batch is in flight at a time, so connections are few.
		PoolSize: 4, PipelinePoolSize: -1,

		Protocol: 2, DisableIdentity: true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
	switch {
	case o.Cluster:
		cluster := u.Cluster()
		cluster.DisableRoutingPolicies = true
		// The only retries left are redirects, which need no pause.
		cluster.MinRetryBackoff, cluster.MaxRetryBackoff = -1, -1
		return goredis.NewClusterClient(cluster)
	case o.Sentinel != "":
		return goredis.NewFailoverClient(u.Failover())
	}
	simple := u.Simple()
	if strings.HasPrefix(simple.Addr, "/") {
		simple.Network = "unix"
	}
	return goredis.NewClient(simple)
}
