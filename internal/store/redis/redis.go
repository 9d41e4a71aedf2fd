// Package redis is the store that nodes share through Redis or Valkey:
// standalone, behind Sentinel, or as a Cluster.
//
// It uses go-redis for the protocol on single connections, and not for its pools
// or routing. They would hide which server a call waits for, and for how long.
package redis

import (
	"context"
	"encoding/base64"
	"fmt"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/lua"
)

// formatVersion is part of every key's name, and changes with the layout of
// either script's keys.
const formatVersion = "v1"

// maxConnections to a far server let a call wait an eighth of a round trip at most.
const maxConnections = 8

// New returns a store that connects on first use.
func New(o Options) *shared.Store {
	return shared.New(shared.Options{Timeout: o.Timeout, Location: fmt.Sprintf("%s %d %s", &o, o.DB, o.Prefix), MayBeVolatile: true}, o.Open)
}

// Open returns a backend, and touches no network.
func (o Options) Open(advise func(message string)) shared.Backend {
	b := &backend{Options: o, advise: advise, scripts: [...]script{
		algorithms.Log:     newScript(lua.Log()),
		algorithms.Counter: newScript(lua.Counter()),
	}, metadataScript: lua.Metadata(), resolveScript: lua.Resolve()}
	b.oneKeyPerScript.Store(o.Cluster || o.Sharded)
	switch {
	case o.Cluster:
		b.topology = newCluster(&b.Options)
	case o.Sentinel != "":
		b.topology = newSentinels(&b.Options)
	default:
		b.topology = standalone{address: o.Addresses[0]}
	}
	return b
}

type script struct{ source, hash string }

func newScript(source string) script { return script{source, goredis.NewScript(source).Hash()} }

type backend struct {
	Options
	topology
	scripts         [2]script // by algorithm
	oneKeyPerScript atomic.Bool

	metadataScript, resolveScript string // too seldom used to be worth a hash

	advise  func(message string)
	advised atomic.Bool
}

// topology is how the server of a key is found.
type topology interface {
	Route(key store.Key) (pipeline string)
	Shards() map[string]store.Key
	Connections(pipeline string) int
	Close()

	// locate returns the address to which a pipeline should connect now.
	locate(ctx context.Context, pipeline string) (address string, err error)

	// replaced reports whether the server at address is known to have a successor.
	replaced(address string) bool

	// failed is given a call's error, and returns it or a shared.Retry.
	failed(address string, err error) error
}

// standalone is one server. Its name is resolved for each connection.
type standalone struct{ address string }

func (standalone) Route(store.Key) string                           { return "" }
func (standalone) Shards() map[string]store.Key                     { return map[string]store.Key{"": {}} }
func (standalone) Connections(string) int                           { return maxConnections }
func (standalone) Close()                                           {}
func (s standalone) locate(context.Context, string) (string, error) { return s.address, nil }
func (standalone) replaced(string) bool                             { return false }
func (standalone) failed(_ string, err error) error                 { return err }

// LocksKeys implements shared.Backend.
func (*backend) LocksKeys() bool { return false }

// Connect implements shared.Backend. It teaches the server the scripts, so that no
// decision needs a second round trip for that.
func (b *backend) Connect(ctx context.Context, pipeline string) (shared.Conn, error) {
	address, err := b.locate(ctx, pipeline)
	if err != nil {
		return nil, err
	}
	options, err := b.dial(ctx, address, b.logins().Login)
	if err != nil {
		return nil, err
	}
	options.DB = b.DB
	c := &conn{backend: b, client: goredis.NewClient(options), pipeline: pipeline, address: address}

	greeting := c.client.Pipeline()
	for _, s := range b.scripts {
		greeting.Eval(ctx, s.source, nil)
	}
	var info *goredis.StringCmd
	if !b.advised.Load() {
		info = greeting.Info(ctx)
	}
	// A server may refuse these commands and still decide. If it refuses the
	// login, go-redis closes the connection.
	if _, err := greeting.Exec(ctx); err != nil && c.client.PoolStats().IdleConns == 0 {
		c.Close()
		return nil, explain(err)
	}
	if info != nil && !b.advised.Swap(true) {
		b.adviseOn(info.Val())
	}
	return c, nil
}

// tagOf returns the part of a key's name that picks its Cluster slot. It is the
// digest, so a probe under another zone's name reaches the same server.
func tagOf(key store.Key) (tag [22]byte) {
	base64.RawURLEncoding.Encode(tag[:], key[:])
	return tag
}

func (b *backend) keyName(zone string, op *store.Op) string {
	tag := tagOf(op.Key)
	return b.Prefix + ":" + formatVersion + ":" + zone + ":" + op.Limits.Algorithm.String() + ":{" + string(tag[:]) + "}"
}

func (b *backend) metadataName(name string, op *store.Op) string {
	tag := tagOf(op.Key)
	return b.Prefix + ":" + formatVersion + ":" + store.MetadataZone(op.Limits.Zone, name) + ":{" + string(tag[:]) + "}"
}
