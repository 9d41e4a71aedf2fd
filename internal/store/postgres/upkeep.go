package postgres

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// sweepStep rows are looked at by one statement.
	sweepStep = 1000

	// A node that has written nothing since its last sweep waits this long for the
	// next, and idleBackoff times longer after each, so that the database can go to sleep.
	firstIdlePause = 10 * time.Second
	idleBackoff    = 10
	lastIdlePause  = 6 * time.Hour

	// largeState is about where a row stops being updated within its page.
	largeState = 1024

	// vacuumAfter bytes of large rows, the node does not wait for autovacuum,
	// which comes by once a minute at best.
	vacuumAfter = 16 << 20

	// keptOpen is how long the connection waits for another sweep. It is too short
	// for a server to close it first.
	keptOpen = 5 * time.Second

	// upkeepTimeout bounds one statement of upkeep.
	upkeepTimeout = 30 * time.Second
)

// upkeep looks after the table. Its failures are not reported: decisions meet the
// same trouble and report it, and the next round tries again.
type upkeep struct {
	*backend
	advise  func(message string)
	db      *pgx.Conn // nil until it is needed, and after a failure
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu          sync.Mutex
	firstExpiry int64 // of the rows that this node knows of; 0 until it has looked
	wrote       bool  // since the last sweep
	churn       int   // bytes that only a vacuum can reclaim
}

func startUpkeep(b *backend, advise func(message string)) *upkeep {
	ctx, cancel := context.WithCancel(context.Background())
	u := &upkeep{backend: b, advise: advise, cancel: cancel}
	u.running.Go(func() { u.run(ctx) })
	return u
}

func (u *upkeep) stop() {
	u.cancel()
	u.running.Wait()
	u.disconnect()
}

func (u *upkeep) disconnect() {
	if u.db != nil {
		hangUp(u.db)
		u.db = nil
	}
}

// note hears what a transaction has written.
func (u *upkeep) note(c changes) {
	if len(c.keys) == 0 {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.firstExpiry, u.wrote = min(u.firstExpiry, slices.Min(c.expires)), true
	for _, state := range c.states {
		if len(state) > largeState {
			u.churn += len(state)
		}
	}
}

func (u *upkeep) run(ctx context.Context) {
	var swept time.Time
	var busyPause time.Duration
	idlePause, durable := firstIdlePause, !u.Durable
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		if !u.schemaReady.Load() {
			continue
		}
		durable = durable || u.makeDurable(ctx)
		if due, busy := u.claimSweep(time.Since(swept), busyPause, idlePause); due {
			began := time.Now()
			_ = u.sweep(ctx)
			// The pause grows with the table, so sweeping stays a small load.
			swept, busyPause = time.Now(), min(50*time.Since(began), time.Minute)
			idlePause = min(idleBackoff*idlePause, lastIdlePause)
			if busy {
				idlePause = firstIdlePause
			}
		}
		if time.Since(swept) > keptOpen {
			u.disconnect()
		}
		if u.claimVacuum() {
			_ = u.step(ctx, func(ctx context.Context) error {
				_, err := u.db.Exec(ctx, "VACUUM (SKIP_LOCKED, TRUNCATE false) "+u.Table.Sanitize())
				return err
			})
		}
	}
}

// claimSweep reports whether a row has expired and the pause is over, and whether
// the node has written since the last sweep. The node's own clock is good enough here.
func (u *upkeep) claimSweep(since, busyPause, idlePause time.Duration) (due, busy bool) {
	now := time.Now().UnixMilli()
	if u.Clock != nil {
		now = u.Clock()
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	busy = u.wrote
	due = now >= u.firstExpiry && since >= busyPause && (busy || since >= idlePause)
	if due {
		u.firstExpiry, u.wrote = math.MaxInt64, false
	}
	return due, busy
}

func (u *upkeep) expect(expiry int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.firstExpiry = min(u.firstExpiry, expiry)
}

func (u *upkeep) claimVacuum() (due bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	due = u.churn > vacuumAfter
	if due {
		u.churn = 0
	}
	return due
}

// step runs work with a connection and a deadline.
func (u *upkeep) step(ctx context.Context, work func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, upkeepTimeout)
	defer cancel()
	if u.db == nil {
		if u.db, err = u.connect(ctx); err != nil {
			return err
		}
	}
	if err = work(ctx); err != nil {
		u.disconnect() // it may lead to a standby
	}
	return err
}

// sweep deletes expired rows. It skips any that a decision holds, and since it
// reads the clock first, no later decision can need what it deletes.
func (u *upkeep) sweep(ctx context.Context) error {
	var now int64
	err := u.step(ctx, func(ctx context.Context) error {
		if _, err := u.checkSchema(ctx, u.db); err != nil {
			u.schemaReady.Store(false) // a newer node may have upgraded the table
			return err
		}
		return u.db.QueryRow(ctx, readClock).Scan(&now)
	})
	if u.Clock != nil {
		now = u.Clock()
	}
	for after, seen := "", sweepStep; err == nil && seen == sweepStep; {
		var firstExpiry *int64
		err = u.step(ctx, func(ctx context.Context) error {
			return u.inTransaction(ctx, func(tx pgx.Tx) error {
				return tx.QueryRow(ctx, u.sql.sweep, after, now, sweepStep).Scan(&after, &seen, &firstExpiry)
			})
		})
		if firstExpiry != nil {
			u.expect(*firstExpiry)
		}
	}
	if err != nil {
		u.expect(0)
	}
	return err
}

// makeDurable converts a table that was created without durable. It never
// converts one back, so nodes whose configs differ cannot fight over it.
func (u *upkeep) makeDurable(ctx context.Context) (settled bool) {
	_ = u.step(ctx, func(ctx context.Context) error {
		logged, err := u.checkSchema(ctx, u.db)
		if err != nil || logged {
			settled = logged
			return err
		}
		statement := "ALTER TABLE " + u.Table.Sanitize() + " SET LOGGED"
		err = u.inTransaction(ctx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, statement)
			return err
		})
		settled = !hasCode(err, lockTimeout)
		if settled && err != nil {
			u.advise(fmt.Sprintf("durable is set but the table is unlogged (%v); run %s", err, statement))
		}
		return nil
	})
	return settled
}

// inTransaction runs work under the same settings as decisions.
func (u *upkeep) inTransaction(ctx context.Context, work func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, u.db, pgx.TxOptions{BeginQuery: begin + "; " + u.sql.settings}, work)
}
