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
		key := store.MetadataZone(call.Op.Limits.Zone, name) + ":" + call.Op.Key.String()
		rs[key] = cmp.Or(rs[key], &row{err: errContended})
		n.rows = append(n.rows, rs[key])
	}
	return n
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
		n.rows[i].state, n.rows[i].expires, n.rows[i].changed = []byte(w.Text), clock+w.Life, true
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
