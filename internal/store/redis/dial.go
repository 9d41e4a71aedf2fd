package redis

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// nextServerAfter is how long firstAnswer waits for a server before it also asks the next.
const nextServerAfter = 100 * time.Millisecond

// errClosed means that go-redis found its connection closed, and sent nothing.
var errClosed = errors.New("the server has closed the connection")

// dial connects to address until ctx ends, and returns the options of a client
// that has just that connection. They turn off every default of go-redis that
// would repeat a call or put a deadline on it.
func (o *Options) dial(ctx context.Context, address string, login Login) (*goredis.Options, error) {
	network := "tcp"
	if strings.HasPrefix(address, "/") {
		network = "unix"
	}
	host, _, _ := net.SplitHostPort(address)
	conn, err := o.dialAs(ctx, network, address, host)
	if configured := o.configuredHostFor(err); configured != "" {
		conn, err = o.dialAs(ctx, network, address, configured)
	}
	if err != nil {
		return nil, err
	}

	var taken atomic.Bool
	const noDeadline = -2
	return &goredis.Options{
		Network: network, Addr: address,
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			if taken.Swap(true) {
				return nil, errClosed
			}
			return conn, nil
		},
		Username: login.Username, Password: login.Password,

		// Or a user without a password would silently be the default user.
		AuthEmptyPassword: login.Username != "",

		MaxRetries: -1, DialerRetries: 1, ReadTimeout: noDeadline, WriteTimeout: noDeadline,
		ConnMaxIdleTime: -1, PipelinePoolSize: -1,
		Protocol: 2, DisableIdentity: true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}, nil
}

// dialAs connects to address. With TLS, the server must prove that it is host, or else server_name if that is set.
func (o *Options) dialAs(ctx context.Context, network, address, host string) (net.Conn, error) {
	socket, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	if o.TLS == nil {
		return socket, nil
	}
	config := o.TLS.Clone()
	config.ServerName = cmp.Or(config.ServerName, host)
	conn := tls.Client(socket, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return watchableTLS{conn, socket.(syscall.Conn)}, nil
}

// configuredHostFor returns a configured host that is named by the certificate which err
// refuses, or "". Clusters and Sentinels announce IP addresses, which certificates seldom have.
// Nothing of that certificate is verified yet, so it only picks the name for another handshake.
func (o *Options) configuredHostFor(err error) string {
	mismatch, ok := errors.AsType[x509.HostnameError](err)
	if !ok || o.TLS.ServerName != "" {
		return ""
	}
	for _, address := range o.Addresses {
		if host, _, _ := net.SplitHostPort(address); mismatch.Certificate.VerifyHostname(host) == nil {
			return host
		}
	}
	return ""
}

// watchableTLS lets go-redis look at the socket before it sends a call, to see
// whether the server has hung up. It skips the check for a bare tls.Conn.
type watchableTLS struct {
	net.Conn
	socket syscall.Conn
}

func (c watchableTLS) SyscallConn() (syscall.RawConn, error) { return c.socket.SyscallConn() }

// firstAnswer asks servers in random order until one answers. It does not wait for
// a server to fail before it asks the next, since a frozen server never fails.
func firstAnswer[T any](ctx context.Context, addresses []string, ask func(ctx context.Context, address string) (T, error)) (none T, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		answer T
		err    error
	}
	outcomes := make(chan outcome, len(addresses))
	addresses = slices.Clone(addresses)
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })

	for asked, failed := 0, 0; failed < len(addresses); {
		var askNext <-chan time.Time
		if asked < len(addresses) {
			go func(address string) {
				answer, err := ask(ctx, address)
				outcomes <- outcome{answer, err}
			}(addresses[asked])
			asked++
			askNext = time.After(nextServerAfter)
		}
		select {
		case o := <-outcomes:
			if o.err == nil {
				return o.answer, nil
			}
			err = cmp.Or(err, o.err)
			failed++
		case <-askNext:
		}
	}
	return none, explain(err)
}

// sleep returns false, early, if ctx ends.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
