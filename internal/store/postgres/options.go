package postgres

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Options say how to reach PostgreSQL and how to use it.
type Options struct {
	Pool    *pgxpool.Config // from ParseURL
	Table   pgx.Identifier  // from ParseTable
	Timeout time.Duration

	// Durable has every commit wait for the disk. Unlogged creates the table unlogged,
	// and does not convert an unlogged table.
	Durable, Unlogged bool

	// Clock, if set, stands in for the database's. It tells Unix milliseconds.
	Clock func() int64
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
