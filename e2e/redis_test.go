package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// expectCounting checks that the block reaches a store, under both algorithms.
func expectCounting(t *testing.T, block string) *node {
	t.Helper()
	n := startCaddy(t, zoneAt("log", "2/1h", "on_error deny", block)+zoneAt("counter", "2/366d", "algorithm counter", "on_error deny", block))
	n.expect("/log", []int{200, 200, 429})
	n.expect("/counter", []int{200, 200, 429})
	return n
}

func TestRedisOverAUnixSocketWithADatabaseAndPrefix(t *testing.T) {
	t.Parallel()
	socket := filepath.Join(testserver.Dir(t), "redis.sock")
	redis := testserver.StartRedis(t, "unixsocket "+socket)
	expectCounting(t, "redis unix://"+socket+"?db=3 {\nprefix shop\n"+patient+"\n}")
	if keys := redis.Do("eval", "redis.call('SELECT', 3) return redis.call('KEYS', 'shop:v1:log:log:*')", 0); keys == "[]" {
		t.Errorf("database 3 lacks the key: %s", redis.Do("info", "keyspace"))
	}
}

// selfSigned writes a certificate that is its own authority, and its key.
func selfSigned(t *testing.T, name string) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name}, DNSNames: []string{name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	certFile, keyFile = filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	if err := errors.Join(certErr, keyErr,
		os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600),
		os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	return certFile, keyFile
}

// startTLSRedis returns a server, its address for TLS, and the block that trusts it.
func startTLSRedis(t *testing.T) (redis *testserver.Redis, address, tls string) {
	cert, key := selfSigned(t, "redis.internal")
	port := testserver.Port(t)
	redis = testserver.StartRedis(t, fmt.Sprint("tls-port ", port), "tls-cert-file "+cert, "tls-key-file "+key, "tls-auth-clients no")
	return redis, testserver.Address(port), "tls {\nca " + cert + "\nserver_name redis.internal\n}"
}

func TestRedisOverTLSWithAPrivateCAAndAClientCertificate(t *testing.T) {
	t.Parallel()
	serverCert, serverKey := selfSigned(t, "redis.internal")
	clientCert, clientKey := selfSigned(t, "caddy.internal")
	port := testserver.Port(t)
	testserver.StartRedis(t, fmt.Sprint("tls-port ", port), "tls-cert-file "+serverCert, "tls-key-file "+serverKey, "tls-ca-cert-file "+clientCert)
	block := func(options ...string) string {
		return "redis " + testserver.Address(port) + " {\n" + patient + "\ntls {\n" + strings.Join(options, "\n") + "\n}\n}"
	}
	ca, cert, name := "ca "+serverCert, "cert "+clientCert+" "+clientKey, "server_name redis.internal"

	n := expectCounting(t, block(ca, cert, name))
	for _, lacking := range []string{block(cert, name), block(ca, name), block(ca, cert)} {
		n.reload(zoneAt("log", "2/1h", "on_error deny", lacking))
		n.expect("/log", []int{503})
	}
}

// documentedRights returns the rules of the ACL user in the docs.
func documentedRights(t *testing.T) string {
	page, err := os.ReadFile("../docs/fleet.md")
	match := regexp.MustCompile(`(?m)^ACL SETUSER caddy on >\S+ (.*)$`).FindSubmatch(page)
	if err != nil || match == nil {
		t.Fatal("the docs have no ACL user: ", err)
	}
	return string(match[1])
}

func TestTheDocumentedRightsAreEnough(t *testing.T) {
	t.Parallel()
	for _, cluster := range []bool{false, true} {
		t.Run(fmt.Sprint("cluster ", cluster), func(t *testing.T) {
			t.Parallel()
			rights := documentedRights(t)
			var nodes []*testserver.Redis
			if cluster {
				nodes, rights = testserver.StartCluster(t, 0), rights+" +cluster|slots +asking"
			} else {
				nodes = append(nodes, testserver.StartRedis(t))
			}
			for _, node := range nodes {
				args := []any{"acl", "setuser", "caddy", "on", ">p{a}ss"}
				for rule := range strings.FieldsSeq(rights) {
					args = append(args, rule)
				}
				node.Do(args...)
			}
			secret := filepath.Join(t.TempDir(), "password")
			if err := os.WriteFile(secret, []byte("\ufeffp{a}ss \r\n\n"), 0o600); err != nil {
				t.Fatal(err)
			}
			block := redisServer(nodes...).block(patient, "username caddy", "password {file."+secret+"}")
			n := expectCounting(t, block)

			// A long log is written in place, with other commands.
			n.reload(zoneAt("long", "1000/1h", "on_error deny", block) + zoneAt("held", "1/1h", "count status 200", "ban 1h", "on_error deny", block))
			n.expect("/held", []int{200, 429})
			for range 200 {
				n.expect("/long", []int{200})
				time.Sleep(time.Millisecond) // makes each request an entry of its own
			}
			if out, err := n.cli("reset", "long", "127.0.0.1"); err != nil {
				t.Error(out)
			}
			for _, node := range nodes {
				expectNoDenials(t, node)
			}
		})
	}
}

// expectNoDenials allows for CONFIG GET, whose right is optional and only brings a warning.
func expectNoDenials(t *testing.T, redis *testserver.Redis) {
	t.Helper()
	if denied := redis.Do("acl", "log"); strings.Count(denied, " object ") != strings.Count(denied, " object config|get ") {
		t.Errorf("Redis denied %s", denied)
	}
}

func TestAUserWithoutAPasswordIsNotTheDefaultUser(t *testing.T) {
	t.Parallel()
	n := startCaddy(t, zoneAt("api", "2/1h", redisServer(testserver.StartRedis(t)).block(patient, "username caddy", "password {env.SRL_UNSET}")))
	contains(t, n.awaitLog("store down"), "WRONGPASS")
}

func TestALocalClockNeedsNoTime(t *testing.T) {
	t.Parallel()
	s := redisServer(testserver.StartRedis(t, "user caddy on >pw ~* +@all -time"))
	n := expectCounting(t, s.block(patient, "username caddy", "password pw", "clock local"))
	n.reload(zoneAt("log", "2/1h", "on_error deny", s.block(patient, "username caddy", "password pw")))
	n.expect("/log", []int{503})
}

func TestRiskyServerSettingsAreWarnedOfOnce(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t, "maxmemory-policy volatile-lru", "cluster-enabled yes")
	site := eachOnError(redisServer(redis).block(patient))
	n := startCaddy(t, site)
	n.awaitLog("Cluster node")
	n.reload(site)
	n.get("/local")
	for _, warning := range []string{"eviction policy volatile-lru", "Cluster node"} {
		if lines := n.logged(warning); len(lines) != 1 {
			t.Errorf("%q was logged %d times", warning, len(lines))
		}
	}
}

func TestValidateTouchesNoNetwork(t *testing.T) {
	t.Parallel()
	redis := testserver.StartRedis(t)
	connections := func() string {
		return regexp.MustCompile(`total_connections_received:(\d+)`).FindStringSubmatch(redis.Do("info", "stats"))[1]
	}
	before := connections()
	n := &node{t: t, dir: t.TempDir(), port: 8080, adminAddress: "off"}
	n.write("Caddyfile", n.caddyfile(zoneAt("a", "1/1s", "redis "+redis.Address)+zoneAt("b", "1/1s", "postgres postgres://"+redis.Address)))
	if output, err := n.command("validate").CombinedOutput(); err != nil || connections() != before {
		t.Errorf("%v; %s became %s\n%s", err, before, connections(), output)
	}
}
