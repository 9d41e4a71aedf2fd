// Package postgres is the store that nodes share through PostgreSQL.
//
// A key is a row that holds an encoded ledger. A batch is one transaction of
// two round trips: lock and read, then write and commit. The database brings
// the locks and the clock, and the arithmetic is the memory store's own.
package postgres

import (
	"context"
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
	// The main pipeline serves the keys that it can lock at once. It leaves the others
	// to a pipeline that waits, so that a row which someone else holds delays only its own key.
	mainPipeline      = ""
	contendedPipeline = "contended"

	// maxConnections is for the main pipeline to a far server. The contended pipeline and
	// maintenance have one connection each.
	maxConnections   = 8
	otherConnections = 2

	// cappedFor is how long a node keeps to fewer connections after the server refused one.
	cappedFor = 10 * time.Minute

	// A connection that is refused tries again so many times, this far apart, while
	// the main pipeline gives up its spares.
	connectTries = 4
	connectPause = 25 * time.Millisecond
)

// New returns a store that connects on first use.
func New(o Options) *shared.Store {
	options := shared.Options{Timeout: o.Timeout, Location: o.String() + " " + o.Table.Sanitize()}
	return shared.New(options, func(advise func(string)) shared.Backend { return open(o, advise) })
}

type backend struct {
	Options
	sql         statements
	schemaReady atomic.Bool
	maintenance *maintenance

	mostConnections int          // of the main pipeline
	open            atomic.Int64 // the main pipeline's connections now
	capped          atomic.Pointer[connectionCap]

	// Whether a pooler is in the way is known after the first connection.
	direct, pooled atomic.Bool
}

// connectionCap is how many connections the main pipeline may have, until when.
type connectionCap struct {
	connections int
	until       time.Time
}

func open(o Options, advise func(message string)) *backend {
	b := &backend{Options: o, sql: newStatements(&o), mostConnections: maxConnections}
	if strings.Contains(o.Pool.ConnString(), "pool_max_conns") {
		b.mostConnections = max(1, min(int(o.Pool.MaxConns)-otherConnections, maxConnections))
	}
	b.maintenance = startMaintenance(b, advise)
	return b
}

// Route implements shared.Backend.
func (*backend) Route(store.Key) string { return mainPipeline }

// Shards implements shared.Backend.
func (*backend) Shards() map[string]store.Key { return map[string]store.Key{mainPipeline: {}} }

// LocksKeys implements shared.Backend.
func (*backend) LocksKeys() bool { return true }

// Connections implements shared.Backend.
func (b *backend) Connections(pipeline string) int {
	if pipeline == contendedPipeline {
		return 1
	}
	if c := b.capped.Load(); c != nil && time.Now().Before(c.until) {
		return c.connections
	}
	return b.mostConnections
}

// Connect implements shared.Backend.
func (b *backend) Connect(ctx context.Context, pipeline string) (shared.Conn, error) {
	db, err := b.connect(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{backend: b, db: db, pipeline: pipeline}
	if pipeline == mainPipeline {
		b.open.Add(1)
	}
	// The name may lead to another database by now, and connecting has the time to make a table.
	if err := b.ensureSchema(ctx, db); err != nil {
		c.Close()
		return nil, err
	}
	c.prepare(ctx)
	return c, nil
}

// connect does without prepared statements behind a pooler, where they would be on another
// of the server's sessions. A pooler gives itself away by making up the process ID.
func (b *backend) connect(ctx context.Context) (*pgx.Conn, error) {
	db, err := b.dial(ctx)
	if err != nil || b.direct.Load() || db.Config().DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		return db, err
	}
	var pid uint32
	err = db.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeSimpleProtocol).Scan(&pid)
	if err == nil && pid == db.PgConn().PID() {
		b.direct.Store(true)
		return db, nil
	}
	if hangUp(db); err != nil {
		return nil, err
	}
	b.pooled.Store(true)
	return b.dial(ctx)
}

func (b *backend) dial(ctx context.Context) (*pgx.Conn, error) {
	config := b.Pool.ConnConfig.Copy()
	if b.pooled.Load() {
		config.DefaultQueryExecMode = pgx.QueryExecModeExec
	}
	severalHosts := slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool {
		return f.Host != config.Host || f.Port != config.Port
	})
	if severalHosts && config.ConnectTimeout == 0 {
		config.ConnectTimeout = max(2*b.Timeout, 2*time.Second) // or a frozen host would hide the next
	}
	for try := 1; ; try++ {
		db, err := pgx.ConnectConfig(ctx, config)
		open := int(b.open.Load())
		if !hasCode(err, tooManyConnections) || open == 0 || try == connectTries {
			return db, err
		}
		if try == 1 {
			b.capped.Store(&connectionCap{max(1, open-otherConnections), time.Now().Add(cappedFor)})
		}
		time.Sleep(connectPause)
	}
}

// Close implements shared.Backend.
func (b *backend) Close() { b.maintenance.stop() }
