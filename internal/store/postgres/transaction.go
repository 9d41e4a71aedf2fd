package postgres

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// rowsPerWrite bounds a statement whose work grows with the square of its rows.
const rowsPerWrite = 128

var errContended = &shared.Retry{Cause: errors.New("another transaction holds the key's row"), Pipeline: contendedPipeline}

var errStalled = errors.New("the server hung up while the node was stalled")

// commitError is a failure after the commit was sent, which may thus have happened.
type commitError struct{ error }

func (e commitError) Unwrap() error { return e.error }

// transact runs calls in one transaction. If it gets as far as its commit, each call has its
// outcome, which is errContended where the row could not be locked.
func (c *conn) transact(ctx context.Context, calls []*shared.Call, locking locking) error {
	locked, unlocked := rows{}, rows{}
	var onMetadata []metadataCall
	onUsage := make([]*shared.Call, 0, len(calls))
	for _, call := range calls {
		switch {
		case call.Op.Kind == store.Resolve:
			unlocked.named(call.Op.Ticket.Record)
			onUsage = append(onUsage, call)
		case call.Op.Kind != store.Metadata:
			onUsage = append(onUsage, call)
		case len(call.Op.Metadata.Writes) > 0:
			onMetadata = append(onMetadata, locked.metadataCallOf(call))
		default:
			onMetadata = append(onMetadata, unlocked.metadataCallOf(call))
		}
	}
	var groups []group
	for _, calls := range shared.GroupByKey(onUsage) {
		groups = append(groups, locked.groupOf(calls))
	}

	c.record.begin(locked, onUsage)

	defer c.rollBackFailure(ctx)
	began := time.Now()
	clock, err := c.lock(ctx, locked, unlocked, locking)
	if err != nil {
		return err
	}
	for _, g := range groups {
		g.apply(clock, unlocked)
		shared.SetErr(g.calls, g.err())
	}
	for _, m := range onMetadata {
		m.apply(clock)
		m.call.Err = m.err()
	}
	if !locked.anyChanged() {
		// This also drops the rows made only to be locked. If it fails, the answers still stand.
		_, _ = c.db.Exec(ctx, "ROLLBACK")
		return nil
	}
	c.record.write(clock)
	return c.commit(ctx, changesOf(locked), began, slices.ContainsFunc(calls, needsDisk))
}

// needsDisk reports whether a call is an operator's change, whose commit waits for the disk
// even without durable.
func needsDisk(c *shared.Call) bool {
	return c.Op.Kind == store.Reset && !c.Probe || c.Op.Kind == store.Metadata && len(c.Op.Metadata.Writes) > 0
}

func (c *conn) rollBackFailure(ctx context.Context) {
	if c.db.PgConn().TxStatus() == 'E' {
		_, _ = c.db.Exec(ctx, "ROLLBACK") // failing that, the connection is closed
	}
}

// prepare runs every statement on no keys, or pgx would spend two more round trips
// of the first batch on preparing them. A batch meets any error again, and reports it.
func (c *conn) prepare(ctx context.Context) {
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue(c.sql.settings)
	for _, statement := range []string{c.sql.lockFree.insert, c.sql.lockFree.read, c.sql.lockAll.insert, c.sql.lockAll.read, c.sql.remove} {
		batch.Queue(statement, []string{})
	}
	batch.Queue(c.sql.write, []string{}, []int64{}, [][]byte{})
	batch.Queue(readClock)
	batch.Queue(resetCommit)
	batch.Queue("SELECT " + awaitDisk)
	batch.Queue("COMMIT")
	_ = c.db.SendBatch(ctx, &batch).Close()
	c.rollBackFailure(ctx)
}

// lock begins the transaction and fills in the rows. It reads the clock only once it has the locks.
func (c *conn) lock(ctx context.Context, locked, unlocked rows, locking locking) (clock int64, err error) {
	keys := slices.Sorted(maps.Keys(locked))
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue(c.sql.settings)
	batch.Queue(locking.insert, keys)
	batch.Queue(locking.read, keys).Query(locked.fill)
	if len(unlocked) > 0 {
		batch.Queue(c.sql.read, slices.Collect(maps.Keys(unlocked))).Query(unlocked.fill)
	}
	batch.Queue(readClock).QueryRow(func(result pgx.Row) error { return result.Scan(&clock) })
	err = c.db.SendBatch(ctx, &batch).Close()
	if c.Clock != nil {
		clock = c.Clock()
	}
	return clock, err
}

func (rs rows) fill(result pgx.Rows) error {
	var key string
	var state []byte
	_, err := pgx.ForEachRow(result, []any{&key, &state}, func() error {
		rs[key].state, rs[key].err = state, nil
		return nil
	})
	return err
}

// commit ends the transaction that began at the given time.
func (c *conn) commit(ctx context.Context, changes changes, began time.Time, toDisk bool) error {
	// The server hangs up on a node that stalls while it holds rows. Finding that
	// out before the commit is sent leaves no doubt that the batch can run again.
	if time.Since(began) > c.Timeout*3/4 && c.db.Ping(ctx) != nil {
		return errStalled
	}

	var batch pgx.Batch
	for from := 0; from < len(changes.keys); from += rowsPerWrite {
		to := min(from+rowsPerWrite, len(changes.keys))
		batch.Queue(c.sql.write, changes.keys[from:to], changes.expires[from:to], changes.states[from:to])
	}
	if len(changes.removed) > 0 {
		batch.Queue(c.sql.remove, changes.removed)
	}
	if toDisk && !c.Durable {
		batch.Queue(resetCommit)
		batch.Queue("SELECT " + awaitDisk)
	}
	batch.Queue("COMMIT")
	defer c.maintenance.recordWrites(changes)
	if err := c.db.SendBatch(ctx, &batch).Close(); err != nil {
		return commitError{err}
	}
	return nil
}
