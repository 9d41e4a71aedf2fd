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
	records           commitRecords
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
		u.original.Result.Untracked = u.sent.Err == nil && u.original.Op.Tracking != nil
	}
	c.untracked = nil
	return !c.broken
}

// send returns a reply for each command.
func (c *conn) send(ctx context.Context, commands []*command) []*goredis.Cmd {
	replies := make([]*goredis.Cmd, len(commands))
	c.records.beginRoundTrip()
	for i, cmd := range commands {
		cmd.record = c.recordFor(cmd)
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
	case first.Op.Kind == store.Resolve && err == nil:
		first.Err = readOutcome(first, reply.Val())
	case err == nil && cmd.script == nil:
	case err == nil:
		if rest := decode(cmd.keys, reply.Val(), c.outcomeOf); len(rest) > 0 {
			cmd.keys = rest
			return []*command{cmd}
		}
	case goredis.HasErrorPrefix(err, "NOSCRIPT") && !cmd.withSource:
		cmd.withSource = true
		return []*command{cmd}
	case goredis.HasErrorPrefix(err, "CROSSSLOT") && cmd.script != nil && !cmd.oneSlot:
		c.oneKeyPerScript.Store(true)
		return c.pack(slices.Concat(cmd.keys...))
	case goredis.HasErrorPrefix(err, "TRYAGAIN") && !cmd.keyAlone:
		return c.onKeyAlone(cmd, err)
	default:
		c.fail(cmd, err)
	}
	if first.Probe && first.Err != nil && anyDenial.MatchString(first.Err.Error()) {
		first.Err = shared.Deny(first.Err)
	}
	return nil
}

// onKeyAlone returns the commands for a slot that is moving, where a Cluster runs nothing on two
// keys. The count matters more than the records beside it. A call that needs the records fails.
func (c *conn) onKeyAlone(cmd *command, cause error) []*command {
	var calls []*shared.Call
	for _, call := range slices.Concat(cmd.keys...) {
		if op := &call.Op; cmd.script == nil || op.ClaimsSlot() || op.Kind == store.Forgive || op.BanTerms != nil {
			call.Err = shared.Unsent{Cause: cause}
			continue
		}
		sent := &shared.Call{Op: call.Op, Redirected: call.Redirected}
		sent.Op.Tracking = nil
		calls, c.untracked = append(calls, sent), append(c.untracked, untrackedCall{call, sent})
	}
	commands := c.pack(calls)
	for _, alone := range commands {
		alone.keyAlone = true
	}
	return commands
}

// fail leaves a script in doubt even if the error is a reply, since that may be a proxy's timeout.
func (c *conn) fail(cmd *command, err error) {
	_, replied := errors.AsType[goredis.Error](err)
	c.broken = c.broken || !replied
	outcome := c.outcomeOf(err)
	if _, retry := errors.AsType[*shared.Retry](outcome); retry || replied && cmd.record.name == "" {
		shared.SetErr(slices.Concat(cmd.keys...), outcome)
	} else {
		c.leaveInDoubt(cmd, outcome)
	}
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
	if strings.Contains(text, "OOM command") {
		err = shared.Full{Cause: err}
	}
	return c.failed(c.address, explain(err))
}

// Close implements shared.Conn.
func (c *conn) Close() { _ = c.client.Close() } // nobody is left to tell
