package postgres

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// row is one stored key of a batch.
type row struct {
	algorithm algorithms.Algorithm
	state     []byte
	err       error // what is wrong with this key alone

	ledger  *ledger.Ledger // nil while there is an error
	changed bool
}

// rows are a batch's rows by their keys.
type rows map[string]*row

// add returns the row of a key, which counts as contended until it is locked.
func (rs rows) add(limits *store.Limits, key store.Key) *row {
	name := limits.Zone + ":" + limits.Algorithm.String() + ":" + key.String()
	if rs[name] == nil {
		rs[name] = &row{algorithm: limits.Algorithm, err: errContended}
	}
	return rs[name]
}

// group is the calls on one key.
type group struct {
	calls []*shared.Call
	usage *row
	marks *row // nil if no call has a Marking
}

func (rs rows) groupOf(calls []*shared.Call) group {
	op := &calls[0].Op
	g := group{calls: calls, usage: rs.add(op.Limits, op.Key)}
	if limits := shared.MarkLimits(calls); limits != nil {
		g.marks = rs.add(limits, op.Key)
	}
	return g
}

// err is what keeps the group's calls from running.
func (g group) err() error {
	if g.usage.err == nil && g.marks != nil {
		return g.marks.err
	}
	return g.usage.err
}

// changes are what a transaction writes.
type changes struct {
	keys    []string
	expires []int64
	states  [][]byte
	removed []string
	needed  bool // whether any ledger changed
}

func (g group) apply(clock int64) {
	g.usage.decode(slices.ContainsFunc(g.calls, func(c *shared.Call) bool { return c.Op.Kind == store.Reset }))
	if g.marks != nil {
		g.marks.decode(slices.ContainsFunc(g.calls, func(c *shared.Call) bool { return c.Op.Kind == store.Reset && c.Op.Marking != nil }))
	}
	if g.err() != nil {
		return
	}
	for _, call := range g.calls {
		g.usage.changed = g.usage.ledger.Apply(&call.Op, clock, &call.Result) || g.usage.changed
		if call.Op.Marking != nil {
			g.marks.changed = g.marks.ledger.ApplyMarking(&call.Op, clock, &call.Result) || g.marks.changed
		}
	}
}

// decode reads a row that is locked. A reset clears what cannot be read.
func (r *row) decode(resetting bool) {
	if r.err != nil {
		return
	}
	r.ledger, r.err = ledger.Decode(r.algorithm, r.state)
	if r.err != nil && resetting {
		r.ledger, r.err, r.changed = new(ledger.Ledger), nil, true
	}
}

func (b *backend) changesOf(rows rows) (c changes) {
	for key, r := range rows {
		switch {
		case r.err != nil:
		case r.ledger.Empty():
			c.removed = append(c.removed, key)
		case r.changed:
			c.keys = append(c.keys, key)
			c.expires = append(c.expires, r.ledger.Expires()+b.Grace.Milliseconds())
			c.states = append(c.states, r.ledger.Encode(make([]byte, 0, len(r.state)+32)))
		}
		c.needed = c.needed || r.changed
	}
	return c
}
