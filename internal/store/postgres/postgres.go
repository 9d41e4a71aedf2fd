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
	// The main lane serves the keys that it can lock at once. It leaves the others
	// to a lane that waits, so that a row which someone else holds delays only its own key.
	mainLane      = ""
	contendedLane = "contended"

	// maxConnections is for the main lane to a far server. The contended lane and
	// upkeep have one more each.
	maxConnections   = 8
	otherConnections = 2

	// crampedFor is how long a node keeps to fewer connections after it was refused one.
	crampedFor = 10 * time.Minute

	// A connection that is refused tries again so many times, this far apart, while
	// the main lane gives up its spares.
	crampedTries = 4
	crampedPause = 25 * time.Millisecond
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

	mostConnections int          // of the main lane
	open            atomic.Int64 // its connections now
	cramped         atomic.Pointer[cramp]
}

// cramp is how many connections the main lane may have, until when.
type cramp struct {
	connections int
	until       time.Time
}

func open(o Options, advise func(message string)) *backend {
	b := &backend{Options: o, sql: newStatements(&o), mostConnections: maxConnections}
	if strings.Contains(o.Pool.ConnString(), "pool_max_conns") {
		b.mostConnections = max(1, min(int(o.Pool.MaxConns)-otherConnections, maxConnections))
	}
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
	if lane == contendedLane {
		return 1
	}
	if c := b.cramped.Load(); c != nil && time.Now().Before(c.until) {
		return c.connections
	}
	return b.mostConnections
}

// Connect implements shared.Backend.
func (b *backend) Connect(ctx context.Context, lane string) (shared.Conn, error) {
	db, err := b.connect(ctx)
	if err != nil {
		return nil, err
	}
	c := &conn{backend: b, db: db, lane: lane}
	if lane == mainLane {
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

func (b *backend) connect(ctx context.Context) (*pgx.Conn, error) {
	config := b.Pool.ConnConfig.Copy()
	severalHosts := slices.ContainsFunc(config.Fallbacks, func(f *pgconn.FallbackConfig) bool {
		return f.Host != config.Host || f.Port != config.Port
	})
	if severalHosts && config.ConnectTimeout == 0 {
		config.ConnectTimeout = max(2*b.Timeout, 2*time.Second) // or a frozen host would hide the next
	}
	for try := 1; ; try++ {
		db, err := pgx.ConnectConfig(ctx, config)
		open := int(b.open.Load())
		if !hasCode(err, tooManyConnections) || open == 0 || try == crampedTries {
			return db, err
		}
		if try == 1 {
			b.cramped.Store(&cramp{max(1, open-otherConnections), time.Now().Add(crampedFor)})
		}
		time.Sleep(crampedPause)
	}
}

// Close implements shared.Backend.
func (b *backend) Close() { b.upkeep.stop() }
