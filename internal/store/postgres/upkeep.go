package postgres

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// sweepStep rows are looked at by one statement.
	sweepStep = 1000

	// vacuumAfter bytes of large rows, the node does not wait for autovacuum,
	// which comes by once a minute at best.
	vacuumAfter = 16 << 20

	// upkeepTimeout bounds one statement of upkeep.
	upkeepTimeout = 30 * time.Second
)

// keepUp looks after the table until ctx ends. Its failures are not reported:
// decisions meet the same trouble and report it, and the next round tries again.
func (b *backend) keepUp(ctx context.Context) {
	var nextSweep time.Time
	durable := !b.Durable
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		if !b.schemaReady.Load() {
			continue
		}
		if began := time.Now(); began.After(nextSweep) {
			durable = durable || b.makeDurable(ctx)
			_ = b.sweep(ctx)
			// The pause grows with the table, so sweeping stays a small load.
			nextSweep = time.Now().Add(min(50*time.Since(began), time.Minute))
		}
		if b.churn.Load() > vacuumAfter {
			b.churn.Store(0)
			_ = bounded(ctx, func(ctx context.Context) error {
				_, err := b.pool.Exec(ctx, "VACUUM (SKIP_LOCKED, TRUNCATE false) "+b.Table.Sanitize())
				return err
			})
		}
	}
}

func bounded(ctx context.Context, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, upkeepTimeout)
	defer cancel()
	return step(ctx)
}

// sweep deletes expired rows. It skips any that a decision holds, and since it
// reads the clock first, no later decision can need what it deletes.
func (b *backend) sweep(ctx context.Context) error {
	var now int64
	err := bounded(ctx, func(ctx context.Context) error {
		if _, err := b.checkSchema(ctx, b.pool); err != nil {
			b.schemaReady.Store(false) // a newer node may have upgraded the table
			return err
		}
		return b.pool.QueryRow(ctx, readClock).Scan(&now)
	})
	if b.Clock != nil {
		now = b.Clock()
	}
	for after, seen := "", sweepStep; err == nil && seen == sweepStep; {
		err = bounded(ctx, func(ctx context.Context) error {
			return b.inTransaction(ctx, func(tx pgx.Tx) error {
				return tx.QueryRow(ctx, b.sql.sweep, after, now, sweepStep).Scan(&after, &seen)
			})
		})
	}
	return err
}

// makeDurable converts a table that was created without durable. It never
// converts one back, so nodes whose configs differ cannot fight over it.
func (b *backend) makeDurable(ctx context.Context) (settled bool) {
	_ = bounded(ctx, func(ctx context.Context) error {
		logged, err := b.checkSchema(ctx, b.pool)
		if settled = logged; err != nil || logged {
			return err
		}
		statement := "ALTER TABLE " + b.Table.Sanitize() + " SET LOGGED"
		err = b.inTransaction(ctx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, statement)
			return err
		})
		if settled = !isLockTimeout(err); settled && err != nil && b.Warn != nil {
			b.Warn(fmt.Sprintf("durable is set but the table is unlogged (%v); run %s", err, statement))
		}
		return err
	})
	return settled
}

// inTransaction runs work under the same settings as decisions.
func (b *backend) inTransaction(ctx context.Context, work func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{BeginQuery: begin + "; " + b.sql.settings}, work)
}
