// Package postgres is the store that nodes share through PostgreSQL.
//
// A key is a row that holds an encoded ledger. A batch is one transaction of
// two round trips: lock and read, then write and commit. The database brings
// the locks and the clock, and the arithmetic is the memory store's own.
package postgres

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

const (
	// The main lane serves the keys that it can lock at once. It leaves the others
	// to a lane that waits, so that a row which someone else holds delays only its own key.
	mainLane      = ""
	contendedLane = "contended"

	// maxConnections is for the main lane to a far server. The contended lane and
	// upkeep have one more each.
	maxConnections   = 8
	otherConnections = 2
)

// New returns a store that connects on first use.
func New(o Options) *shared.Store {
	return shared.New(shared.Options{Timeout: o.Timeout}, func(advise func(string)) shared.Backend { return open(o, advise) })
}

type backend struct {
	Options
	sql         statements
	schemaReady atomic.Bool
	upkeep      *upkeep
}

func open(o Options, advise func(message string)) *backend {
	b := &backend{Options: o, sql: newStatements(&o)}
	b.upkeep = startUpkeep(b, advise)
	return b
}

// Route implements shared.Backend.
func (*backend) Route(store.Key) string { return mainLane }

// Shards implements shared.Backend.
func (*backend) Shards() map[string]store.Key { return map[string]store.Key{mainLane: {}} }

// LocksKeys implements shared.Backend.
func (*backend) LocksKeys() bool { return true }

// Connections implements shared.Backend.
func (b *backend) Connections(lane string) int {
	switch {
	case lane == contendedLane:
		return 1
	case strings.Contains(b.Pool.ConnString(), "pool_max_conns"):
		return max(1, min(int(b.Pool.MaxConns)-otherConnections, maxConnections))
	}
	return maxConnections
}

// Connect implements shared.Backend.
func (b *backend) Connect(ctx context.Context, lane string) (shared.Conn, error) {
	db, err := b.connect(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{backend: b, db: db, lane: lane}
	// The name may lead to another database by now, and connecting has the time to make a table.
	if err := b.ensureSchema(ctx, db); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (b *backend) connect(ctx context.Context) (*pgx.Conn, error) {
	config := b.Pool.ConnConfig.Copy()
	severalHosts := slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool {
		return f.Host != config.Host || f.Port != config.Port
	})
	if severalHosts && config.ConnectTimeout == 0 {
		config.ConnectTimeout = max(2*b.Timeout, 2*time.Second) // or a frozen host would hide the next
	}
	return pgx.ConnectConfig(ctx, config)
}

// Close implements shared.Backend.
func (b *backend) Close() { b.upkeep.stop() }

// conn runs batches on one connection.
type conn struct {
	*backend
	db   *pgx.Conn
	lane string
}

// Run implements shared.Conn. The contended lane waits its turn for rows, but only
// briefly: then it serves whichever have come free, and queues the rest again.
func (c *conn) Run(ctx context.Context, calls []*shared.Call) (usable bool) {
	var err error
	if !c.schemaReady.Load() {
		err = c.ensureSchema(ctx, c.db)
	}
	if err == nil && c.lane == contendedLane {
		err = c.transact(ctx, calls, c.sql.lockAll)
	}
	if err == nil && c.lane == mainLane || hasCode(err, lockTimeout) {
		err = c.transact(ctx, calls, c.sql.lockFree)
	}

	_, inDoubt := errors.AsType[commitError](err)
	usable = !c.db.IsClosed() && !hasCode(err, readOnly, notSupported)
	switch {
	case err == nil:
	case hasCode(err, lockTimeout):
		shared.SetErr(calls, errContended)
	case !usable && (!inDoubt || hasCode(err, idleInTransaction)):
		shared.SetErr(calls, &shared.Retry{Cause: err, Lane: c.lane})
	default:
		c.schemaReady.Store(false) // the table may be what went wrong
		shared.SetErr(calls, err)
	}
	return usable
}

// Close implements shared.Conn.
func (c *conn) Close() { hangUp(c.db) }

func hangUp(db *pgx.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = db.Close(ctx) // nobody is left to tell
}

// The SQLSTATEs that the store acts on. A standby gives one of the first two.
const (
	readOnly          = "25006"
	notSupported      = "0A000"
	idleInTransaction = "25P03"
	lockTimeout       = "55P03"
)

func hasCode(err error, codes ...string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, pgErr.Code)
}
