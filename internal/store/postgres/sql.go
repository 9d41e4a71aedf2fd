package postgres

import (
	"fmt"
	"strings"
)

// locking is a pair of statements that take the keys in order as $1. The first
// makes the rows exist, since a missing row cannot be locked. The second
// returns the rows that are now locked.
//
// Every transaction that waits for rows does so in the order of their keys, so
// none can deadlock.
type locking struct{ insert, read string }

type statements struct {
	settings, read, write, remove, sweep, scan string
	lockFree, lockAll                          locking
}

const (
	begin     = `BEGIN ISOLATION LEVEL READ COMMITTED`
	readClock = `SELECT floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint`

	// awaitDisk keeps any stricter setting of the server's, which resetCommit brings back.
	awaitDisk   = `set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)`
	skipDisk    = `set_config('synchronous_commit', 'off', true)`
	resetCommit = `SET LOCAL synchronous_commit TO DEFAULT`
)

func newStatements(o *Options) statements {
	on := strings.NewReplacer("{table}", o.Table.Sanitize()).Replace
	timeout := o.Timeout.Milliseconds()

	// Settings are local to the transaction, which is all that a pooler allows.
	// The idle timeout frees the locks of a node that freezes while it holds
	// them. Without enable_seqscan off, a plan made while the table was small would stay.
	settings := fmt.Sprintf(`SELECT
		set_config('lock_timeout', '%d', true),
		set_config('idle_in_transaction_session_timeout', '%d', true),
		set_config('enable_seqscan', 'off', true)`, timeout/8+1, timeout)
	if o.Durable {
		settings += ", " + awaitDisk
	} else {
		settings += ", " + skipDisk
	}

	read := on(`SELECT key, state FROM {table} WHERE key = ANY ($1::text[])`)
	return statements{
		settings: settings,
		read:     read,
		lockFree: locking{
			insert: on(`INSERT INTO {table} (key, expires, state)
				SELECT wanted, 0, '' FROM unnest($1::text[]) AS wanted
				WHERE (SELECT 1 FROM {table} WHERE key = wanted) IS NULL
				ON CONFLICT (key) DO NOTHING`),
			read: on(`SELECT key, state FROM {table} WHERE key = ANY ($1::text[]) FOR UPDATE SKIP LOCKED`),
		},
		lockAll: locking{
			// An update that changes nothing still locks the row.
			insert: on(`INSERT INTO {table} (key, expires, state)
				SELECT wanted, 0, '' FROM unnest($1::text[]) AS wanted
				ON CONFLICT (key) DO UPDATE SET expires = 0 WHERE false`),
			read: read,
		},
		write: on(`UPDATE {table} SET
			expires = ($2::bigint[])[array_position($1::text[], key)],
			state = ($3::bytea[])[array_position($1::text[], key)]
			WHERE key = ANY ($1::text[])`),
		remove: on(`DELETE FROM {table} WHERE key = ANY ($1::text[])`),
		scan:   on(`SELECT key, state FROM {table} WHERE key > $1::text AND key < $2::text ORDER BY key LIMIT $3::integer`),

		// Walking the primary key spares an index on expires, which would turn
		// every update into a new index entry.
		sweep: on(`WITH step AS (
				SELECT key, expires FROM {table} WHERE key > $1::text ORDER BY key LIMIT $3::integer
			), swept AS (
				DELETE FROM {table} WHERE key = ANY (ARRAY(
					SELECT key FROM {table}
					WHERE key = ANY (ARRAY(SELECT key FROM step WHERE expires <= $2::bigint)) AND expires <= $2::bigint
					FOR UPDATE SKIP LOCKED))
			)
			SELECT coalesce(max(key), ''), count(*), min(expires) FILTER (WHERE expires > $2::bigint) FROM step`),
	}
}
