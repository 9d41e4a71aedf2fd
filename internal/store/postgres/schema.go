package postgres

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
)

// A table's comment identifies it as this store's and gives its version.
const (
	schemaComment = "sliding_ratelimit schema "
	schemaVersion = 1
)

// schema returns the statements that create the table. The spare room in each
// page lets a row be updated there, without growing the table or its index.
func schema(table string, unlogged bool) []string {
	kind := "TABLE"
	if unlogged {
		kind = "UNLOGGED TABLE"
	}
	return []string{
		`CREATE ` + kind + ` ` + table + ` (
	key     text COLLATE "C" PRIMARY KEY,
	expires bigint NOT NULL,
	state   bytea NOT NULL
) WITH (fillfactor = 50)`,
		fmt.Sprintf(`COMMENT ON TABLE %s IS '%s%d'`, table, schemaComment, schemaVersion),
	}
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// checkSchema returns pgx.ErrNoRows if there is no table.
func (b *backend) checkSchema(ctx context.Context, db querier) (logged bool, err error) {
	table := b.Table.Sanitize()
	var comment string
	err = db.QueryRow(ctx, `SELECT coalesce(obj_description(oid, 'pg_class'), ''), relpersistence = 'p'
		FROM pg_class WHERE oid = to_regclass($1::text)`, table).Scan(&comment, &logged)
	if err != nil {
		return false, err
	}
	number, ours := strings.CutPrefix(comment, schemaComment)
	switch version, _ := strconv.Atoi(number); {
	case !ours || version < 1:
		return false, fmt.Errorf("the table %s lacks the comment '%s%d', so it is left alone; name another table, or add the comment",
			table, schemaComment, schemaVersion)
	case version > schemaVersion:
		return false, fmt.Errorf("the table %s has schema version %d, newer than this build's %d, so it is left alone; upgrade this node",
			table, version, schemaVersion)
	}
	return logged, nil
}

// ensureSchema looks before it creates, because even CREATE TABLE IF NOT EXISTS
// needs a right that the role may lack.
func (b *backend) ensureSchema(ctx context.Context, db *pgx.Conn) error {
	_, err := b.checkSchema(ctx, db)
	if errors.Is(err, pgx.ErrNoRows) {
		err = pgx.BeginTxFunc(ctx, db, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			return b.createSchema(ctx, tx)
		})
		if err != nil {
			// Another node may have won the race in a way this node could not see yet.
			if _, again := b.checkSchema(ctx, db); again == nil {
				err = nil
			}
		}
	}
	b.schemaReady.Store(err == nil)
	return err
}

func (b *backend) createSchema(ctx context.Context, tx pgx.Tx) error {
	// Nodes that start together create it one at a time.
	if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock(hashtext($1::text))`, schemaComment); err != nil {
		return err
	}
	if _, err := b.checkSchema(ctx, tx); !errors.Is(err, pgx.ErrNoRows) {
		return err
	}
	for _, statement := range schema(b.Table.Sanitize(), b.Unlogged) {
		if _, err := tx.Exec(ctx, statement); err != nil {
			return fmt.Errorf("creating the table %s: %w", b.Table.Sanitize(), err)
		}
	}
	return nil
}
