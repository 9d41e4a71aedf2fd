package postgres

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// conn runs batches on one connection.
type conn struct {
	*backend
	db       *pgx.Conn
	pipeline string
	record   commitRecord
}

// Run implements shared.Conn. The contended pipeline waits for locked rows, but only
// briefly: then it serves whichever have come free, and queues the rest again.
func (c *conn) Run(ctx context.Context, calls []*shared.Call) (usable bool) {
	var err error
	if !c.schemaReady.Load() {
		err = c.ensureSchema(ctx, c.db)
	}
	if err == nil && c.pipeline == contendedPipeline {
		err = c.transact(ctx, calls, c.sql.lockAll)
	}
	if err == nil && c.pipeline == mainPipeline || hasCode(err, lockTimeout) {
		err = c.transact(ctx, calls, c.sql.lockFree)
	}

	_, inDoubt := errors.AsType[commitError](err)
	usable = !c.db.IsClosed() && !hasCode(err, readOnly, notSupported)
	switch {
	case err == nil:
	case hasCode(err, lockTimeout):
		shared.SetErr(calls, errContended)
	case errors.Is(err, errStalled) || hasCode(err, idleInTransaction):
		shared.SetErr(calls, &shared.Retry{Cause: err, Pipeline: c.pipeline, Stalled: true})
	case inDoubt:
		c.schemaReady.Store(false)
		c.record.leaveInDoubt(calls, err)
	case !usable:
		shared.SetErr(calls, &shared.Retry{Cause: err, Pipeline: c.pipeline})
	default:
		c.schemaReady.Store(false) // the table may be what went wrong
		shared.SetErr(calls, err)
	}
	return usable
}

// Close implements shared.Conn.
func (c *conn) Close() {
	hangUp(c.db)
	if c.pipeline == mainPipeline {
		c.open.Add(-1)
	}
}

func hangUp(db *pgx.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = db.Close(ctx) // nobody is left to tell
}

// The SQLSTATEs that the store acts on. A standby gives readOnly or notSupported.
const (
	readOnly           = "25006"
	notSupported       = "0A000"
	idleInTransaction  = "25P03"
	tooManyConnections = "53300"
	lockTimeout        = "55P03"
)

func hasCode(err error, codes ...string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && slices.Contains(codes, pgErr.Code)
}
