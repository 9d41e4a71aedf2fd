package redis

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// These bounds keep a script from holding the server for more than a few milliseconds.
// Work is counted in windows: an operation on a key does one unit for each of its rates.
const (
	maxScriptKeys = 128
	maxScriptWork = 256
)

// command is one command, and the calls that it answers.
type command struct {
	script     *script          // nil for a reset, metadata or a resolve
	keys       [][]*shared.Call // each key's calls
	work       int
	withSource bool // the server has forgotten the script

	record   commitRecord
	oneSlot  bool // all its names are in one Cluster slot
	keyAlone bool // it names nothing but its key, whose slot is moving
}

func (c *command) redirected() bool { return c.keys[0][0].Redirected }

// pack puts calls into as few commands as the bounds allow.
func (b *backend) pack(calls []*shared.Call) (commands []*command) {
	scripted := make([]*shared.Call, 0, len(calls))
	var apart [][]*shared.Call // these come after the key's other calls, whose in-flight records are stored by then
	var bans []*shared.Call
	for i, call := range calls {
		switch kind := call.Op.Kind; {
		case call.Op.BanTerms != nil:
			bans = append(bans, call)
		case kind == store.Reset || kind == store.Metadata || kind == store.Resolve:
			// Outside the script, a reset also clears a key that the script cannot read.
			commands = append(commands, &command{keys: [][]*shared.Call{calls[i : i+1]}})
		case kind == store.Survey || kind == store.Forgive:
			apart = append(apart, calls[i:i+1])
		default:
			scripted = append(scripted, call)
		}
	}

	var open [len(b.scripts)]*command // by algorithm, the command that has room
	oneSlot := b.oneKeyPerScript.Load()
	for _, group := range slices.Concat(shared.GroupByKey(scripted), apart, shared.GroupByKey(bans)) {
		algorithm, alone := group[0].Op.Limits.Algorithm, group[0].Probe || group[0].Op.BanTerms != nil || oneSlot
		for len(group) > 0 {
			n, work := fitting(group)
			c := open[algorithm]
			if c == nil || alone || len(c.keys) == maxScriptKeys || c.work+work > maxScriptWork {
				c = &command{script: &b.scripts[algorithm], oneSlot: oneSlot}
				commands = append(commands, c)
			}
			if !alone {
				open[algorithm] = c
			}
			c.keys, c.work, group = append(c.keys, group[:n]), c.work+work, group[n:]
		}
	}
	return commands
}

// fitting returns how many of one key's calls fit into a script, and their work.
func fitting(group []*shared.Call) (calls, work int) {
	if shared.HasTracking(group) {
		// Trackings are never merged, so each is work of its own.
		group = group[:min(len(group), maxScriptWork/2)]
		work = len(group)
	}
	for run := range runs(group) {
		windows := len(run[0].Op.Limits.Windows)
		if work+windows > maxScriptWork {
			break
		}
		calls, work = calls+len(run), work+windows
	}
	return calls, work
}

// keyNames returns the names of the keys, and then the names of their in-flight records.
// A proxy that routes by the first name thus keeps a key and its records together.
func (b *backend) keyNames(keys [][]*shared.Call) []any {
	names := make([]any, len(keys))
	for k, calls := range keys {
		op := &calls[0].Op
		names[k] = b.keyName(op.Limits.Zone, op)
		if shared.HasTracking(calls) {
			names = append(names, b.keyName(op.Limits.Zone+store.InFlightSuffix, op))
		}
	}
	return names
}

func (b *backend) arguments(c *command) []any {
	op := &c.keys[0][0].Op
	switch op.Kind {
	case store.Metadata:
		return b.metadataArguments(op)
	case store.Resolve:
		return b.resolveArguments(op)
	}
	names := b.keyNames(c.keys)
	if op.BanTerms != nil {
		names = append(names, b.metadataName(store.HistoryName, op), b.metadataName(store.AddressName, op))
	}
	if c.script == nil {
		return append([]any{"del"}, names...)
	}
	if c.record.name != "" {
		names = append(names, c.record.name)
	}
	args := append(make([]any, 0, len(names)+8), "evalsha", c.script.hash, len(names))
	if c.withSource {
		args[0], args[1] = "eval", c.script.source
	}
	args = append(args, names...)
	clock := b.scriptClock()
	return encode(args, clock, cmp.Or(clock, time.Now().UnixMilli()), c.keys, c.record)
}

// scriptClock returns the time to give a script, or 0 if it is to ask the server.
func (b *backend) scriptClock() int64 {
	if b.Clock == nil {
		return 0
	}
	return b.Clock()
}
