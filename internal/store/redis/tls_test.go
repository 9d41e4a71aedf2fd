package redis

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func overTLS(host string, server testserver.TLSRedis, roots *x509.CertPool) Options {
	return Options{
		Addresses: []string{fmt.Sprintf("%s:%d", host, server.TLSPort)},
		TLS:       &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots},
	}
}

// expectOneCount has two nodes take turns at keys with a limit of 3.
func expectOneCount(t *testing.T, o Options) {
	t.Helper()
	nodes := []store.Store{open(t, o, nil), open(t, o, nil)}
	for key := range byte(8) {
		for i := range 5 {
			op := take(algorithms.Log, key, 3, hour).Op
			var result store.Result
			if err := nodes[i%2].Do(&op, &result); err != nil || result.OK != (i < 3) {
				t.Fatalf("request %d of key %d: allowed is %t, with the error %v", i+1, key, result.OK, err)
			}
		}
	}
}

func TestATLSClusterMayAnnounceAddressesThatItsCertificateLacks(t *testing.T) {
	t.Parallel()
	certificate := testserver.NewCertificate(t, "localhost")
	nodes := testserver.StartTLSCluster(t, certificate)
	o := overTLS("localhost", nodes[0], certificate.Roots)
	o.Cluster = true
	expectOneCount(t, o)
	for i, node := range nodes {
		if node.ScriptCalls() == 0 {
			t.Errorf("master %d was not used", i)
		}
	}
}

func TestASentinelMayAnnounceAnAddressThatTheMastersCertificateLacks(t *testing.T) {
	t.Parallel()
	certificate := testserver.NewCertificate(t, "localhost")
	sentinel := testserver.StartTLSSentinel(t, certificate, testserver.StartTLSRedis(t, certificate))
	o := overTLS("localhost", sentinel, certificate.Roots)
	o.Sentinel = testserver.SentinelMaster
	expectOneCount(t, o)
}

func TestWhichCertificatesAnAnnouncedServerMayHave(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		validFor, serverName string
		untrusted            bool
		want                 string
	}{
		"its own address":                       {validFor: "127.0.0.1", want: "accepted"},
		"any configured host":                   {validFor: "localhost", want: "accepted"},
		"another name":                          {validFor: "other.test", want: "wrong name"},
		"a configured host, from an unknown CA": {validFor: "localhost", untrusted: true, want: "unknown CA"},
		"server_name":                           {validFor: "other.test", serverName: "other.test", want: "accepted"},
		"a configured host, with server_name":   {validFor: "localhost", serverName: "other.test", want: "wrong name"},
		"its own address, with server_name":     {validFor: "127.0.0.1", serverName: "other.test", want: "wrong name"},
	} {
		t.Run(name, func(t *testing.T) {
			certificate := testserver.NewCertificate(t, c.validFor)
			server := testserver.StartTLSRedis(t, certificate)
			o := overTLS("localhost", server, certificate.Roots)
			o.Addresses, o.TLS.ServerName = append([]string{"never-dialled.test:6379"}, o.Addresses...), c.serverName
			if c.untrusted {
				o.TLS.RootCAs = x509.NewCertPool()
			}
			_, err := o.dial(t.Context(), testserver.Address(server.TLSPort), Login{})
			got := fmt.Sprint(err)
			switch {
			case err == nil:
				got = "accepted"
			case errors.As(err, new(x509.HostnameError)):
				got = "wrong name"
			case errors.As(err, new(x509.UnknownAuthorityError)):
				got = "unknown CA"
			}
			if got != c.want {
				t.Errorf("got %s; want %s", got, c.want)
			}
		})
	}
}
