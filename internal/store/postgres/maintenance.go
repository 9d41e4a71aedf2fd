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

	// vacuumAfter is how many bytes of large rows a node writes before it runs VACUUM itself.
	// Autovacuum comes by once a minute at best.
	vacuumAfter = 16 << 20

	// keptOpen is how long the connection waits for another sweep. It is too short
	// for a server to close it first.
	keptOpen = 5 * time.Second

	// maintenanceTimeout bounds one statement of maintenance.
	maintenanceTimeout = 30 * time.Second
)

// maintenance looks after the table. Its failures are not reported: decisions meet the
// same trouble and report it, and the next round tries again.
type maintenance struct {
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

func startMaintenance(b *backend, advise func(message string)) *maintenance {
	ctx, cancel := context.WithCancel(context.Background())
	m := &maintenance{backend: b, advise: advise, cancel: cancel}
	m.running.Go(func() { m.run(ctx) })
	return m
}

func (m *maintenance) stop() {
	m.cancel()
	m.running.Wait()
	m.disconnect()
}

func (m *maintenance) disconnect() {
	if m.db != nil {
		hangUp(m.db)
		m.db = nil
	}
}

// recordWrites is told what a transaction has written.
func (m *maintenance) recordWrites(c changes) {
	if len(c.keys) == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.firstExpiry, m.wrote = min(m.firstExpiry, slices.Min(c.expires)), true
	for _, state := range c.states {
		if len(state) > largeState {
			m.churn += len(state)
		}
	}
}

func (m *maintenance) run(ctx context.Context) {
	var swept time.Time
	var busyPause time.Duration
	idlePause, settled := firstIdlePause, m.Unlogged
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Second):
		}
		if !m.schemaReady.Load() {
			continue
		}
		settled = settled || m.makeLogged(ctx)
		if due, busy := m.claimSweep(time.Since(swept), busyPause, idlePause); due {
			began := time.Now()
			_ = m.sweep(ctx)
			// The pause grows with the table, so sweeping stays a small load.
			swept, busyPause = time.Now(), min(50*time.Since(began), time.Minute)
			idlePause = min(idleBackoff*idlePause, lastIdlePause)
			if busy {
				idlePause = firstIdlePause
			}
		}
		if time.Since(swept) > keptOpen {
			m.disconnect()
		}
		if m.claimVacuum() {
			_ = m.step(ctx, func(ctx context.Context) error {
				_, err := m.db.Exec(ctx, "VACUUM (SKIP_LOCKED, TRUNCATE false) "+m.Table.Sanitize())
				return err
			})
		}
	}
}

// claimSweep reports whether a row has expired and the pause is over, and whether
// the node has written since the last sweep. The node's own clock is good enough here.
func (m *maintenance) claimSweep(since, busyPause, idlePause time.Duration) (due, busy bool) {
	now := time.Now().UnixMilli()
	if m.Clock != nil {
		now = m.Clock()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	busy = m.wrote
	due = now >= m.firstExpiry && since >= busyPause && (busy || since >= idlePause)
	if due {
		m.firstExpiry, m.wrote = math.MaxInt64, false
	}
	return due, busy
}

func (m *maintenance) expect(expiry int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.firstExpiry = min(m.firstExpiry, expiry)
}

func (m *maintenance) claimVacuum() (due bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	due = m.churn > vacuumAfter
	if due {
		m.churn = 0
	}
	return due
}

// step runs work with a connection and a deadline.
func (m *maintenance) step(ctx context.Context, work func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	if m.db == nil {
		if m.db, err = m.connect(ctx); err != nil {
			return err
		}
	}
	if err = work(ctx); err != nil {
		m.disconnect() // it may lead to a standby
	}
	return err
}

// sweep deletes expired rows. It skips any that a decision holds, and since it
// reads the clock first, no later decision can need what it deletes.
func (m *maintenance) sweep(ctx context.Context) error {
	var now int64
	err := m.step(ctx, func(ctx context.Context) error {
		if _, err := m.checkSchema(ctx, m.db); err != nil {
			m.schemaReady.Store(false) // a newer node may have upgraded the table
			return err
		}
		return m.db.QueryRow(ctx, readClock).Scan(&now)
	})
	if m.Clock != nil {
		now = m.Clock()
	}
	for after, seen := "", sweepStep; err == nil && seen == sweepStep; {
		var firstExpiry *int64
		err = m.step(ctx, func(ctx context.Context) error {
			return m.inTransaction(ctx, func(tx pgx.Tx) error {
				return tx.QueryRow(ctx, m.sql.sweep, after, now, sweepStep).Scan(&after, &seen, &firstExpiry)
			})
		})
		if firstExpiry != nil {
			m.expect(*firstExpiry)
		}
	}
	if err != nil {
		m.expect(0)
	}
	return err
}

// makeLogged converts an unlogged table, with its rows. Nothing converts
// a table back, so nodes whose configs differ cannot fight over it.
func (m *maintenance) makeLogged(ctx context.Context) (settled bool) {
	_ = m.step(ctx, func(ctx context.Context) error {
		logged, err := m.checkSchema(ctx, m.db)
		if err != nil || logged {
			settled = logged
			return err
		}
		statement := "ALTER TABLE " + m.Table.Sanitize() + " SET LOGGED"
		err = m.inTransaction(ctx, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, statement+"; "+resetCommit)
			return err
		})
		settled = !hasCode(err, lockTimeout)
		if settled && err != nil {
			m.advise(fmt.Sprintf("the table is unlogged, so a crash would empty it, and it cannot be converted (%v); run %s, or write unlogged in the postgres block", err, statement))
		}
		return nil
	})
	return settled
}

// inTransaction runs work under the same settings as decisions.
func (m *maintenance) inTransaction(ctx context.Context, work func(pgx.Tx) error) error {
	return pgx.BeginTxFunc(ctx, m.db, pgx.TxOptions{BeginQuery: begin + "; " + m.sql.settings}, work)
}
