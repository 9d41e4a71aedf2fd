package postgres

import (
	"cmp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// note is a call on notes, and a row for each of its names.
type note struct {
	call *shared.Call
	rows []*row
}

// noteOf takes its rows from rs, where several calls can share one.
func (rs rows) noteOf(call *shared.Call) note {
	n := note{call: call}
	for _, name := range call.Op.Metadata.Names {
		n.rows = append(n.rows, rs.metadata(name, &call.Op))
	}
	return n
}

// metadata returns the row of the text with that name beside op's key.
func (rs rows) metadata(name string, op *store.Op) *row {
	key := store.MetadataZone(op.Limits.Zone, name) + ":" + op.Key.String()
	rs[key] = cmp.Or(rs[key], &row{err: errContended})
	return rs[key]
}

// apply runs the call, and leaves in the rows what is to be written.
func (n note) apply(clock int64) {
	notes, result := n.call.Op.Metadata, &n.call.Result
	result.Clock, result.OK, result.Texts = clock, false, nil
	if len(notes.Writes) == 0 {
		for _, r := range n.rows {
			result.Texts = append(result.Texts, string(r.state))
		}
		return
	}
	if n.err() != nil || notes.Guarded && string(n.rows[0].state) != notes.Expected {
		return
	}
	for i, w := range notes.Writes {
		n.rows[i].set(w.Text, clock+w.Life)
	}
	result.OK = true
}

// err is what keeps a write from running. A read takes no locks.
func (n note) err() (err error) {
	for i := range n.call.Op.Metadata.Writes {
		err = cmp.Or(err, n.rows[i].err)
	}
	return err
}
