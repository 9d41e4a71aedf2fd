package redis

import (
	"context"
	"errors"
	"slices"
	"strings"

	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

var errReplaced = errors.New("the server is no longer the master")

// conn runs batches on one server.
type conn struct {
	*backend
	client            *goredis.Client
	pipeline, address string
	broken            bool
	untracked         []untrackedCall // of the running batch
}

// untrackedCall is a call, and the copy on its key alone that runs in its place.
type untrackedCall struct{ original, sent *shared.Call }

// Run implements shared.Conn. A batch is one round trip, and another for whatever
// the server turned down without running it.
func (c *conn) Run(ctx context.Context, calls []*shared.Call) (usable bool) {
	if c.replaced(c.address) {
		shared.SetErr(calls, &shared.Retry{Cause: errReplaced, Pipeline: c.pipeline})
		return false
	}
	for commands := c.pack(calls); len(commands) > 0; {
		sent := commands
		commands = nil
		for i, reply := range c.send(ctx, sent) {
			commands = append(commands, c.receive(sent[i], reply)...)
		}
	}
	for _, u := range c.untracked {
		u.original.Result, u.original.Err = u.sent.Result, u.sent.Err
		u.original.Result.Untracked = u.sent.Err == nil
	}
	c.untracked = nil
	return !c.broken
}

// send returns a reply for each command.
func (c *conn) send(ctx context.Context, commands []*command) []*goredis.Cmd {
	replies := make([]*goredis.Cmd, len(commands))
	for i, cmd := range commands {
		replies[i] = goredis.NewCmd(ctx, c.arguments(cmd)...)
	}
	if len(commands) == 1 && !commands[0].redirected() {
		_ = c.client.Process(ctx, replies[0]) // the reply holds the error
		return replies
	}
	pipe := c.client.Pipeline()
	for i, cmd := range commands {
		if cmd.redirected() {
			pipe.Do(ctx, "asking")
		}
		_ = pipe.Process(ctx, replies[i]) // only queues
	}
	_, err := pipe.Exec(ctx)
	for _, reply := range replies {
		if reply.Err() == nil && reply.Val() == nil {
			reply.SetErr(err)
		}
	}
	return replies
}

// receive hands a reply to the command's calls. It returns the commands to send
// for the calls that have not run.
func (c *conn) receive(cmd *command, reply *goredis.Cmd) (again []*command) {
	first := cmd.keys[0][0]
	switch err := reply.Err(); {
	case first.Op.Kind == store.Metadata && (err == nil || errors.Is(err, goredis.Nil)):
		first.Err = readMetadata(first, reply.Val())
	case first.Op.Kind == store.Metadata && goredis.HasErrorPrefix(err, "NOPERM"):
		first.Err = shared.Deny(explain(err))
	case err == nil && cmd.script == nil:
	case err == nil:
		if rest := decode(cmd.keys, reply.Val(), c.outcomeOf); len(rest) > 0 {
			cmd.keys = rest
			return []*command{cmd}
		}
	case goredis.HasErrorPrefix(err, "NOSCRIPT") && !cmd.withSource:
		cmd.withSource = true
		return []*command{cmd}
	case goredis.HasErrorPrefix(err, "CROSSSLOT") && len(cmd.keys) > 1:
		c.oneKeyAScript.Store(true)
		return c.pack(slices.Concat(cmd.keys...))
	case goredis.HasErrorPrefix(err, "TRYAGAIN") && (shared.HasTracking(cmd.keys[0]) || first.Op.BanTerms != nil):
		// While a slot moves, a Cluster runs nothing on two of its keys. The count matters more
		// than the in-flight records, but a limit on running requests cannot do without them, nor can forgiving.
		// A ban likewise matters more than its history and its address.
		var calls []*shared.Call
		for _, call := range slices.Concat(cmd.keys...) {
			if call.Op.ClaimsSlot() || call.Op.Kind == store.Forgive {
				call.Err = shared.Unsent{Cause: err}
				continue
			}
			sent := &shared.Call{Op: call.Op, Redirected: call.Redirected}
			sent.Op.Tracking, sent.Op.BanTerms = nil, nil
			calls, c.untracked = append(calls, sent), append(c.untracked, untrackedCall{call, sent})
		}
		return c.pack(calls)
	default:
		_, replied := errors.AsType[goredis.Error](err)
		c.broken = c.broken || !replied
		shared.SetErr(slices.Concat(cmd.keys...), c.outcomeOf(err))
	}
	if first.Probe && first.Err != nil && anyDenial.MatchString(first.Err.Error()) {
		first.Err = shared.Deny(first.Err)
	}
	return nil
}

// outcomeOf returns what a failure means for a call. Some show that it did not
// run, and that a new connection may lead to a better server or login. A script
// meets READONLY at a key's first write.
func (c *conn) outcomeOf(err error) error {
	text := err.Error()
	if errors.Is(err, errClosed) || strings.Contains(text, "READONLY") || strings.HasPrefix(text, "NOAUTH") {
		c.broken = true
		return &shared.Retry{Cause: err, Pipeline: c.pipeline}
	}
	return c.failed(c.address, explain(err))
}

// Close implements shared.Conn.
func (c *conn) Close() { _ = c.client.Close() } // nobody is left to tell
