// Package textbook has the usual ways to limit over a shared store, as baselines.
package textbook

import (
	"context"
	"math/rand/v2"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"
)

var sortedSet = redis.NewScript(`
local now, window = tonumber(ARGV[1]), tonumber(ARGV[2])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - window)
local count = redis.call('ZCARD', KEYS[1])
if count >= tonumber(ARGV[3]) then
  return -1
end
redis.call('ZADD', KEYS[1], now, ARGV[4])
redis.call('PEXPIRE', KEYS[1], window)
return ARGV[3] - count - 1
`)

// Redis makes one script call on a sorted set: trim, count, add, expire. It
// returns what remains of the limit, or -1 for a refusal.
func Redis(ctx context.Context, client *redis.Client, key string, limit, window, now int64) (int64, error) {
	return sortedSet.Run(ctx, client, []string{key}, now, window, limit, strconv.FormatUint(rand.Uint64(), 36)).Int64()
}

// PostgresTable creates the table that Postgres uses.
const PostgresTable = `CREATE UNLOGGED TABLE textbook (key text PRIMARY KEY, bucket bigint, used bigint) WITH (fillfactor = 50)`

// Postgres makes one transaction: insert if missing, lock, update, commit.
func Postgres(ctx context.Context, pool *pgxpool.Pool, key string, limit, bucket int64) (admitted bool, err error) {
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO textbook VALUES ($1, 0, 0) ON CONFLICT DO NOTHING`, key); err != nil {
			return err
		}
		var used int64
		err := tx.QueryRow(ctx, `SELECT CASE WHEN bucket = $2 THEN used ELSE 0 END FROM textbook WHERE key = $1 FOR UPDATE`, key, bucket).Scan(&used)
		if admitted = err == nil && used < limit; admitted {
			_, err = tx.Exec(ctx, `UPDATE textbook SET bucket = $2, used = $3 WHERE key = $1`, key, bucket, used+1)
		}
		return err
	})
	return admitted, err
}
