package postgres

import (
	"cmp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// metadataCall is a call on metadata, and a row for each of its names.
type metadataCall struct {
	call *shared.Call
	rows []*row
}

// metadataCallOf takes its rows from rs, so several calls can share a row.
func (rs rows) metadataCallOf(call *shared.Call) metadataCall {
	m := metadataCall{call: call}
	for _, name := range call.Op.Metadata.Names {
		m.rows = append(m.rows, rs.metadata(name, &call.Op))
	}
	return m
}

// metadata returns the row of the text with that name beside op's key.
func (rs rows) metadata(name string, op *store.Op) *row {
	return rs.named(store.MetadataZone(op.Limits.Zone, name) + ":" + op.Key.String())
}

func (rs rows) named(key string) *row {
	rs[key] = cmp.Or(rs[key], &row{err: errContended})
	return rs[key]
}

// apply runs the call, and leaves in the rows what is to be written.
func (m metadataCall) apply(clock int64) {
	op, result := m.call.Op.Metadata, &m.call.Result
	result.Clock, result.OK, result.Texts = clock, false, nil
	if len(op.Writes) == 0 {
		for _, r := range m.rows {
			result.Texts = append(result.Texts, string(r.state))
		}
		return
	}
	if m.err() != nil || op.Guarded && string(m.rows[0].state) != op.Expected {
		return
	}
	for i, w := range op.Writes {
		m.rows[i].set(w.Text, clock+w.Life)
	}
	result.OK = true
}

// err is what keeps a write from running. A read takes no locks.
func (m metadataCall) err() (err error) {
	for i := range m.call.Op.Metadata.Writes {
		err = cmp.Or(err, m.rows[i].err)
	}
	return err
}
