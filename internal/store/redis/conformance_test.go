package redis

import (
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/storetest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// withPrelude has the backend run some Lua ahead of each script. It comes before any connection.
func withPrelude(b shared.Backend, prelude string) *backend {
	altered := b.(*backend)
	for i, s := range altered.scripts {
		altered.scripts[i] = newScript(prelude + s.source)
	}
	altered.metadataScript = prelude + altered.metadataScript
	altered.resolveScript = prelude + altered.resolveScript
	return altered
}

func open(t testing.TB, o Options, clock func() int64) store.Store {
	o.Prefix, o.Timeout, o.Clock = "srl", 10*time.Second, clock
	s := shared.New(shared.Options{Timeout: o.Timeout}, func(advise func(string)) shared.Backend {
		return withPrelude(o.Open(advise), testserver.KeepKeys)
	})
	t.Cleanup(s.Close)
	return s
}

func conform(t *testing.T, o Options, servers ...*testserver.Redis) {
	storetest.Run(t, storetest.Harness{
		Open: func(t *testing.T, nodes int, clock func() int64) (stores []store.Store) {
			for range nodes {
				stores = append(stores, open(t, o, clock))
			}
			return stores
		},
		Dump: func(t *testing.T, zone string) (dump string) {
			for _, server := range servers {
				for _, key := range server.Client.Keys(t.Context(), "srl:v1:"+zone+":*").Val() {
					if !strings.Contains(key, store.MetadataZone(zone, store.CommitName)) {
						dump += server.Do("get", key)
					}
				}
			}
			return dump
		},
	})
}

func TestConformance(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	conform(t, Options{Addresses: []string{server.Address}}, server)

	for _, key := range server.Client.Keys(t.Context(), "*").Val() {
		if ttl := server.Do("pttl", key); ttl == "-1" {
			t.Errorf("%s has no TTL", key)
		}
	}
}

func TestConformanceOnCluster(t *testing.T) {
	t.Parallel()
	nodes := testserver.StartCluster(t, 0)
	conform(t, Options{Addresses: []string{nodes[0].Address}, Cluster: true}, nodes...)
}
