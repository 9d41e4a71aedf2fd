// Package redis is the store that nodes share through Redis or Valkey:
// standalone, behind Sentinel, or as a Cluster.
package redis

import (
	"context"
	"encoding/base64"
	"errors"
	"strings"

	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/batch"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/lua"
)

// formatVersion is part of every key's name, and changes with the layout of
// either script's keys.
const formatVersion = "v1"

type script struct{ source, hash string }

func newScript(source string) script { return script{source, goredis.NewScript(source).Hash()} }

var scripts = [...]script{
	algorithms.Log:     newScript(lua.Log()),
	algorithms.Counter: newScript(lua.Counter()),
}

// New returns a store that connects on first use.
func New(o Options) *batch.Store {
	return batch.New(func() store.Backend {
		b := &backend{Options: o, client: o.newClient()}
		b.stopAdvice = b.adviseInBackground()
		return b
	}, o.Timeout)
}

type backend struct {
	Options
	client     goredis.UniversalClient
	stopAdvice func()
}

// command is one command and the calls that it answers, grouped by key.
type command struct {
	*goredis.Cmd
	script *script // nil for a reset
	groups [][]*store.Call
}

// NoRetry keeps go-redis from sending again what may have run, which its
// Cluster client does whatever MaxRetries says. Redirects are still followed.
func (*command) NoRetry() bool { return true }

// Run implements store.Backend.
func (b *backend) Run(ctx context.Context, calls []*store.Call) {
	commands := b.commands(ctx, calls)
	b.send(ctx, commands)

	// A server that lacks the script ran nothing, so these are safe to repeat.
	var unknown []*command
	for _, c := range commands {
		if c.Err() != nil && goredis.HasErrorPrefix(c.Err(), "NOSCRIPT") {
			args := c.Args()
			args[0], args[1] = "eval", c.script.source
			c.Cmd = goredis.NewCmd(ctx, args...)
			unknown = append(unknown, c)
		}
	}
	b.send(ctx, unknown)

	for _, c := range commands {
		if err := c.Err(); err != nil {
			b.fail(ctx, c, err)
		} else if c.script == nil {
			store.FinishAll(c.groups[0], nil)
		} else {
			finish(c.groups, c.Val())
		}
	}
}

// commands makes one script call for each algorithm. On a Cluster, where a
// script's keys must share a slot, it makes one for each key.
func (b *backend) commands(ctx context.Context, calls []*store.Call) []*command {
	var commands []*command
	scripted := calls[:0]
	for _, call := range calls {
		if call.Op.Kind != store.Reset {
			scripted = append(scripted, call)
			continue
		}
		// Outside the script, a reset also clears a key that the script cannot read.
		del := goredis.NewCmd(ctx, "del", b.keyName(&call.Op))
		commands = append(commands, &command{Cmd: del, groups: [][]*store.Call{{call}}})
	}

	var shared [len(scripts)]*command
	for _, group := range store.GroupByKey(scripted) {
		algorithm := group[0].Op.Limits.Algorithm
		if shared[algorithm] == nil || b.Cluster {
			shared[algorithm] = &command{script: &scripts[algorithm]}
			commands = append(commands, shared[algorithm])
		}
		shared[algorithm].groups = append(shared[algorithm].groups, group)
	}
	for _, c := range commands {
		if c.script == nil {
			continue
		}
		args := append(make([]any, 0, 4+len(c.groups)), "evalsha", c.script.hash, len(c.groups))
		for _, group := range c.groups {
			args = append(args, b.keyName(&group[0].Op))
		}
		c.Cmd = goredis.NewCmd(ctx, append(args, b.encode(c.groups))...)
	}
	return commands
}

// keyName makes the digest the hash tag, so that a probe of a failed key under
// another zone's name reaches the same Cluster node.
func (b *backend) keyName(op *store.Op) string {
	var digest [22]byte
	base64.RawURLEncoding.Encode(digest[:], op.Key[:])
	return b.Prefix + ":" + formatVersion + ":" + op.Limits.Zone + ":" + op.Limits.Algorithm.String() + ":{" + string(digest[:]) + "}"
}

// send leaves each command's outcome in the command.
func (b *backend) send(ctx context.Context, commands []*command) {
	switch len(commands) {
	case 0:
	case 1:
		commands[0].SetErr(b.client.Process(ctx, commands[0]))
	default:
		pipeline := b.client.Pipeline()
		for _, c := range commands {
			_ = pipeline.Process(ctx, c) // only queues
		}
		_, err := pipeline.Exec(ctx)
		for _, c := range commands {
			if c.Err() == nil && c.Val() == nil {
				c.SetErr(err)
			}
		}
	}
}

func (b *backend) fail(ctx context.Context, c *command, err error) {
	// go-redis would otherwise miss a failover until its slot map grows old.
	if cluster, ok := b.client.(*goredis.ClusterClient); ok {
		cluster.ReloadState(ctx)
	}
	// A server that rejects AUTH as unknown quotes the arguments back.
	if text, _, quotes := strings.Cut(err.Error(), ", with args beginning with"); quotes {
		err = errors.New(text)
	}
	for _, group := range c.groups {
		store.FinishAll(group, err)
	}
}

// Close implements store.Backend.
func (b *backend) Close() {
	b.stopAdvice()
	_ = b.client.Close() // nobody is left to tell
}
