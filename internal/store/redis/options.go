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
)

// Options say how to reach Redis and how to use it.
type Options struct {
	// Addresses are host:port pairs, or the path of one unix socket.
	Addresses []string
	Cluster   bool
	Sentinel  string // the master's name, when Addresses are Sentinels
	DB        int
	TLS       *tls.Config

	// Sharded gives each key its own script, for a proxy that routes a script by its first key.
	Sharded bool

	Logins

	// FreshLogins, if set, is asked before each connection, for tokens that rotate.
	FreshLogins func() Logins

	Prefix  string
	Timeout time.Duration

	// Clock, if set, stands in for the server's. It tells Unix milliseconds.
	Clock func() int64
}

// Login is an ACL user, or just a password.
type Login struct{ Username, Password string }

// Logins are for the servers that hold the data, and for the Sentinels.
type Logins struct{ Login, SentinelLogin Login }

func (o *Options) logins() Logins {
	if o.FreshLogins != nil {
		return o.FreshLogins()
	}
	return o.Logins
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
	username, password := &o.Login.Username, &o.Login.Password
	if o.Sentinel != "" {
		username, password = &o.SentinelLogin.Username, &o.SentinelLogin.Password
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
