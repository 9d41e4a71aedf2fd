// Package postgres is the store that nodes share through PostgreSQL.
//
// A key is a row that holds an encoded ledger. A batch is one transaction of
// two round trips: lock and read, then write and commit. The database brings
// the locks and the clock, and the arithmetic is the memory store's own.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/batch"
)

// Options say how to reach PostgreSQL and how to use it.
type Options struct {
	Pool    *pgxpool.Config // from ParseURL
	Table   pgx.Identifier  // from ParseTable
	Durable bool
	Timeout time.Duration

	// Clock, if set, stands in for the database's. It tells Unix milliseconds.
	Clock func() int64

	// Grace keeps rows for that much longer than they are needed.
	Grace time.Duration

	// Warn, if set, hears of what endangers the counts.
	Warn func(message string)
}

// errBadURL stands in for pgx's errors, which hide a password only as best they can.
var errBadURL = errors.New("the URL is not usable; write postgres://user:password@host:5432/database, " +
	"percent-encode the password, and check any parameters and the files they name")

// CheckURL finds the mistakes of ParseURL that do not depend on this host's files.
func CheckURL(url string) error {
	_, err := pgxpool.ParseConfig(url)
	if _, missing := errors.AsType[*fs.PathError](err); err != nil && !missing {
		return errBadURL
	}
	return nil
}

// ParseURL reads a connection URL or a keyword string, and touches no network.
func ParseURL(url string) (*pgxpool.Config, error) {
	config, err := pgxpool.ParseConfig(url)
	// An @ out of place means that part of a password was taken for a name, which gets logged.
	if err != nil || strings.Contains(strings.TrimPrefix(config.ConnConfig.Host, "@")+config.ConnConfig.Database, "@") {
		return nil, errBadURL
	}
	return config, nil
}

// ParseTable reads a table's name, which may follow a schema's and a dot.
func ParseTable(name string) (pgx.Identifier, error) {
	parts := strings.Split(name, ".")
	for _, part := range parts {
		// PostgreSQL would cut a longer name short without saying so.
		if len(parts) > 2 || part == "" || len(part) > 63 || strings.ContainsRune(part, 0) {
			return nil, fmt.Errorf("%q is not a table's name; write name or schema.name, each of 1 to 63 bytes", name)
		}
	}
	return parts, nil
}

// String describes the database without its secrets.
func (o *Options) String() string {
	c := o.Pool.ConnConfig
	return "postgres " + net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port))) + "/" + c.Database
}

// New returns a store that connects on first use.
func New(o Options) *batch.Store {
	return batch.New(func() store.Backend { return open(o) }, o.Timeout)
}

// backend serves the keys that it can lock at once. It leaves the others to a
// second queue, so that a row which someone else holds delays only its own key.
type backend struct {
	Options
	sql       statements
	pool      *pgxpool.Pool
	poolErr   error
	contended *batch.Queue

	schemaReady atomic.Bool
	churn       atomic.Int64 // bytes that only a vacuum can reclaim
	stopUpkeep  context.CancelFunc
	upkeep      sync.WaitGroup
}

func open(o Options) *backend {
	b := &backend{Options: o, sql: newStatements(&o)}
	config := o.Pool.Copy()
	if config.ConnConfig.ConnectTimeout == 0 {
		config.ConnConfig.ConnectTimeout = 2 * o.Timeout // or a frozen server would tie up the pool for minutes
	}
	b.pool, b.poolErr = pgxpool.NewWithConfig(context.Background(), config)
	b.contended = batch.NewQueue(func() store.Backend { return patientBackend{b} }, o.Timeout)

	var ctx context.Context
	ctx, b.stopUpkeep = context.WithCancel(context.Background())
	b.upkeep.Go(func() { b.keepUp(ctx) })
	return b
}

// Run implements store.Backend.
func (b *backend) Run(ctx context.Context, calls []*store.Call) {
	if err := b.ensureSchema(ctx); err != nil {
		store.FinishAll(calls, err)
		return
	}
	for _, call := range b.transact(ctx, calls, b.sql.lockFree) {
		b.contended.Add(call)
	}
}

// Close implements store.Backend.
func (b *backend) Close() {
	b.stopUpkeep()
	b.upkeep.Wait()
	b.contended.Close()
	b.contended.Wait()
	if b.pool != nil {
		b.pool.Close()
	}
}

// patientBackend waits its turn for rows that others hold, but only briefly:
// then it serves whichever have come free, and queues the rest again.
type patientBackend struct{ *backend }

func (b patientBackend) Run(ctx context.Context, calls []*store.Call) {
	if calls = b.transact(ctx, calls, b.sql.lockAll); len(calls) > 0 {
		b.backend.Run(ctx, calls)
	}
}

func (patientBackend) Close() {}

func isLockTimeout(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == "55P03"
}
