package postgres

import (
	"cmp"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// row is one stored key of a batch: a ledger, a ledger's in-flight records, or metadata.
type row struct {
	state   []byte
	expires int64
	changed bool
	err     error // what is wrong with this key alone
}

func (r *row) set(text string, expires int64) {
	r.state, r.expires, r.changed = []byte(text), expires, true
}

// rows are a batch's rows by their keys.
type rows map[string]*row

// add returns a new row, which counts as contended until it is locked.
func (rs rows) add(zone string, op *store.Op) *row {
	r := &row{err: errContended}
	rs[prefixOf(zone, op.Limits)+op.Key.String()] = r
	return r
}

// prefixOf returns what a row's key has before the fingerprint.
func prefixOf(zone string, limits *store.Limits) string {
	return zone + ":" + limits.Algorithm.String() + ":"
}

// group is the calls on one key.
type group struct {
	calls    []*shared.Call
	usage    *row
	inFlight *row // not among the batch's rows if no call has a Tracking

	history, address *row // nil unless a call has BanTerms
}

func (rs rows) groupOf(calls []*shared.Call) group {
	op := &calls[0].Op
	g := group{calls: calls, usage: rs.add(op.Limits.Zone, op)}
	if shared.HasTracking(calls) {
		g.inFlight = rs.add(op.Limits.Zone+store.InFlightSuffix, op)
	} else {
		g.inFlight = new(row)
	}
	if slices.ContainsFunc(calls, func(c *shared.Call) bool { return c.Op.BanTerms != nil }) {
		g.history, g.address = rs.metadata(store.HistoryName, op), rs.metadata(store.AddressName, op)
	}
	return g
}

// err is what keeps the group's calls from running.
func (g group) err() error {
	if g.history != nil {
		return cmp.Or(g.usage.err, g.inFlight.err, g.history.err, g.address.err)
	}
	return cmp.Or(g.usage.err, g.inFlight.err)
}

// apply runs the calls, and leaves in the rows what is to be written.
func (g group) apply(clock int64, unlocked rows) {
	if g.err() != nil {
		return
	}
	l, usageErr := ledger.Decode(g.calls[0].Op.Limits.Algorithm, g.usage.state)
	inFlight, inFlightErr := ledger.DecodeInFlight(g.inFlight.state)
	if err := cmp.Or(usageErr, inFlightErr); err != nil {
		if !slices.ContainsFunc(g.calls, func(c *shared.Call) bool { return c.Op.Kind == store.Reset }) {
			g.usage.err = err
			return
		}
		// A reset clears what cannot be read.
		l, inFlight, g.usage.changed, g.inFlight.changed = new(ledger.Ledger), ledger.InFlightList{}, true, true
	}

	for _, call := range g.calls {
		switch {
		case call.Op.Kind == store.Resolve:
			resolve(call, unlocked)
		case call.Op.BanTerms != nil:
			g.ban(l, call, clock)
		default:
			g.usage.changed = l.Apply(inFlight.Screen(&call.Op, clock), clock, &call.Result) || g.usage.changed
		}
		if call.Op.Tracking != nil {
			g.inFlight.changed = inFlight.Apply(&call.Op, &call.Result) || g.inFlight.changed
		}
	}
	if g.usage.changed {
		g.usage.state, g.usage.expires = l.Encode(make([]byte, 0, len(g.usage.state)+32)), l.Expires()
	}
	if g.inFlight.changed {
		g.inFlight.state, g.inFlight.expires = inFlight.Encode()
	}
}

// ban runs a ban that has terms.
func (g group) ban(l *ledger.Ledger, call *shared.Call, clock int64) {
	history, terms := store.ParseHistory(string(g.history.state)), call.Op.BanTerms
	if !l.Apply(history.Escalate(&call.Op, clock), clock, &call.Result) {
		return
	}
	g.usage.changed = true
	if len(terms.RepeatEnds) > 0 {
		history = history.With(&call.Result)
		g.history.set(history.Text(), history.Ends)
	}
	if terms.Address.IsValid() {
		g.address.set(terms.Address.String(), call.Result.BannedUntil)
	}
}

// changes are what a transaction writes.
type changes struct {
	keys    []string
	expires []int64
	states  [][]byte
	removed []string
}

func (rs rows) anyChanged() bool {
	for _, r := range rs {
		if r.changed {
			return true
		}
	}
	return false
}

func changesOf(rows rows) (c changes) {
	for key, r := range rows {
		switch {
		case r.err != nil:
		case len(r.state) == 0:
			c.removed = append(c.removed, key)
		case r.changed:
			c.keys = append(c.keys, key)
			c.expires = append(c.expires, r.expires)
			c.states = append(c.states, r.state)
		}
	}
	return c
}
