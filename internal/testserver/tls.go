package testserver

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"time"
)

// Certificate is a self-signed one, which is its own CA.
type Certificate struct {
	Roots *x509.CertPool

	file string // holds its key too
}

// NewCertificate returns one that is valid for just that name or IP address.
func NewCertificate(t T, host string) Certificate {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test"}, IsCA: true, BasicConstraintsValid: true,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	public, publicErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, privateErr := x509.MarshalPKCS8PrivateKey(key)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: public}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...)
	c := Certificate{Roots: x509.NewCertPool(), file: filepath.Join(Dir(t), "certificate.pem")}
	if err := errors.Join(publicErr, privateErr, os.WriteFile(c.file, text, 0o600)); err != nil {
		t.Fatal(err)
	}
	c.Roots.AppendCertsFromPEM(text)
	return c
}

func (c Certificate) redisConfig(port int) []string {
	return []string{
		fmt.Sprint("tls-port ", port), "tls-auth-clients no", "tls-replication yes",
		"tls-cert-file " + c.file, "tls-key-file " + c.file, "tls-ca-cert-file " + c.file,
	}
}

// TLSRedis is a server that speaks TLS on a second port. Its Client uses the plain one.
type TLSRedis struct {
	*Redis
	TLSPort int
}

// StartTLSRedis starts a standalone server with the given extra lines of config.
func StartTLSRedis(t T, c Certificate, config ...string) TLSRedis {
	t.Helper()
	port := Port(t)
	return TLSRedis{StartRedis(t, append(c.redisConfig(port), config...)...), port}
}

// StartTLSCluster starts two masters that share the slots, and announce their IP addresses.
func StartTLSCluster(t T, c Certificate) []TLSRedis {
	t.Helper()
	nodes := make([]TLSRedis, 2)
	for i := range nodes {
		nodes[i] = StartTLSRedis(t, c, "cluster-enabled yes", "tls-cluster yes", "cluster-announce-ip 127.0.0.1")
		nodes[i].Do("cluster", "set-config-epoch", i+1)
		nodes[i].TakeSlots(i*clusterSlots/len(nodes), (i+1)*clusterSlots/len(nodes))
	}
	nodes[1].Do("cluster", "meet", "127.0.0.1", nodes[0].TLSPort)
	for _, node := range nodes {
		node.Await("cluster_state:ok", "cluster", "info")
	}
	return nodes
}

// StartTLSSentinel starts a Sentinel that announces the IP address of master.
func StartTLSSentinel(t T, c Certificate, master TLSRedis) TLSRedis {
	t.Helper()
	port := Port(t)
	config := append(c.redisConfig(port), fmt.Sprintf("sentinel monitor %s 127.0.0.1 %d 1", SentinelMaster, master.TLSPort))
	return TLSRedis{startRedis(t, config, func(file string) *exec.Cmd { return exec.Command(redisProgram(t), file, "--sentinel") }), port}
}
