package postgres

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"math"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
)

// scanStep rows are read by one statement.
const scanStep = 256

// Scan implements store.Scanner. It walks the primary key, and locks nothing.
func (c *conn) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	prefix, survey := prefixOf(limits.Zone, limits), store.Op{Kind: store.Survey, Limits: limits}
	var key store.Key
	for after := prefix; ; {
		rows, clock, err := c.readAfter(ctx, after, prefix+"g") // past every hexadecimal digit
		if err != nil {
			return err
		}
		var found []store.Found
		for _, r := range rows {
			digest, _ := hex.DecodeString(strings.TrimPrefix(r.Key, prefix))
			if l, err := ledger.Decode(limits.Algorithm, r.State); err == nil && len(digest) == len(key) {
				var result store.Result
				l.Apply(&survey, clock, &result)
				key = store.Key(digest)
				found = append(found, store.FoundIn(key, &result))
			}
			after = r.Key
		}
		if len(rows) < scanStep {
			step(found, 1)
			return nil
		}
		step(found, float64(binary.BigEndian.Uint64(key[:]))/math.MaxUint64) // digests are spread evenly
	}
}

type scannedRow struct {
	Key   string
	State []byte
}

func (c *conn) readAfter(ctx context.Context, after, before string) (rows []scannedRow, clock int64, err error) {
	var batch pgx.Batch
	batch.Queue(begin)
	batch.Queue(c.sql.settings)
	batch.Queue(c.sql.scan, after, before, scanStep).Query(func(result pgx.Rows) (err error) {
		rows, err = pgx.CollectRows(result, pgx.RowToStructByPos[scannedRow])
		return err
	})
	batch.Queue(readClock).QueryRow(func(result pgx.Row) error { return result.Scan(&clock) })
	batch.Queue("COMMIT")
	err = c.db.SendBatch(ctx, &batch).Close()
	if c.Clock != nil {
		clock = c.Clock()
	}
	return rows, clock, err
}
