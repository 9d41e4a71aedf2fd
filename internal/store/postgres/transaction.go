package postgres

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

// row is one key of a batch.
type row struct {
	calls  []*store.Call
	locked bool
	state  []byte
	err    error // what is wrong with this key alone
}

// changes are what a transaction writes.
type changes struct {
	keys    []string
	expires []int64
	states  [][]byte
	removed []string
	needed  bool // whether any ledger changed
}

// transact runs calls in one transaction and finishes them, except for those
// whose rows it could not lock. It returns these, which have not run.
func (b *backend) transact(ctx context.Context, calls []*store.Call, locking locking) (unserved []*store.Call) {
	rows := map[string]*row{}
	for _, group := range store.GroupByKey(calls) {
		op := &group[0].Op
		rows[op.Limits.Zone+":"+op.Limits.Algorithm.String()+":"+op.Key.String()] = &row{calls: group}
	}

	err := b.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		clock, err := b.lock(ctx, conn, rows, locking)
		if err == nil {
			err = b.commit(ctx, conn, b.apply(rows, clock))
		}
		if conn.Conn().PgConn().TxStatus() == 'E' {
			_, _ = conn.Exec(ctx, "ROLLBACK") // failing that, the pool drops the connection
		}
		return err
	})
	switch {
	case isLockTimeout(err):
		return calls
	case err != nil:
		b.schemaReady.Store(false) // the table may be what went wrong
		store.FinishAll(calls, err)
		return nil
	}
	for _, r := range rows {
		if r.locked {
			store.FinishAll(r.calls, r.err)
		} else {
			unserved = append(unserved, r.calls...)
		}
	}
	return unserved
}

// lock begins the transaction, and reads the clock only once it has the locks.
func (b *backend) lock(ctx context.Context, conn *pgxpool.Conn, rows map[string]*row, locking locking) (clock int64, err error) {
	keys := slices.Sorted(maps.Keys(rows))
	var trip pgx.Batch
	trip.Queue(begin)
	trip.Queue(b.sql.settings)
	trip.Queue(locking.insert, keys)
	trip.Queue(locking.read, keys).Query(func(result pgx.Rows) error {
		var key string
		var state []byte
		_, err := pgx.ForEachRow(result, []any{&key, &state}, func() error {
			rows[key].locked, rows[key].state = true, state
			return nil
		})
		return err
	})
	trip.Queue(readClock).QueryRow(func(result pgx.Row) error { return result.Scan(&clock) })
	err = conn.SendBatch(ctx, &trip).Close()
	if b.Clock != nil {
		clock = b.Clock()
	}
	return clock, err
}

// largeState is about where a row stops being updated within its page.
const largeState = 1024

func (b *backend) apply(rows map[string]*row, clock int64) (c changes) {
	for key, r := range rows {
		if !r.locked {
			continue
		}
		l, changed := r.apply(clock)
		switch {
		case r.err != nil:
		case l.Empty():
			c.removed = append(c.removed, key)
		case changed:
			state := l.Encode(make([]byte, 0, len(r.state)+32))
			c.keys = append(c.keys, key)
			c.expires = append(c.expires, l.Expires()+b.Grace.Milliseconds())
			c.states = append(c.states, state)
			if len(state) > largeState {
				b.churn.Add(int64(len(state)))
			}
		}
		c.needed = c.needed || changed
	}
	return c
}

func (r *row) apply(clock int64) (l *ledger.Ledger, changed bool) {
	l, r.err = ledger.Decode(r.calls[0].Op.Limits.Algorithm, r.state)
	if r.err != nil {
		if !slices.ContainsFunc(r.calls, func(c *store.Call) bool { return c.Op.Kind == store.Reset }) {
			return nil, false
		}
		l, r.err, changed = new(ledger.Ledger), nil, true // a reset clears what cannot be read
	}
	for _, call := range r.calls {
		changed = l.Apply(&call.Op, clock, &call.Result) || changed
	}
	return l, changed
}

func (b *backend) commit(ctx context.Context, conn *pgxpool.Conn, c changes) error {
	if !c.needed {
		_, err := conn.Exec(ctx, "ROLLBACK") // also drops the rows made only to be locked
		return err
	}
	var trip pgx.Batch
	if len(c.keys) > 0 {
		trip.Queue(b.sql.write, c.keys, c.expires, c.states)
	}
	if len(c.removed) > 0 {
		trip.Queue(b.sql.remove, c.removed)
	}
	trip.Queue("COMMIT")
	return conn.SendBatch(ctx, &trip).Close()
}
