package redis

import (
	"context"
	"encoding/base64"
	"errors"
	"math"
	"math/bits"
	"strings"

	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// scanStep is about how many of the server's keys one SCAN looks at.
const scanStep = 256

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// Scan implements store.Scanner.
func (c *conn) Scan(ctx context.Context, limits *store.Limits, step store.Step) error {
	if c.Sharded {
		return errors.New("keys cannot be listed through a sharding proxy, which would ask one of its servers at best")
	}
	anyName := c.keyName(limits.Zone, &store.Op{Limits: limits})
	prefix := anyName[:strings.LastIndexByte(anyName, '{')+1]
	for cursor := uint64(0); ; {
		names, next, err := c.client.Scan(ctx, cursor, globEscaper.Replace(prefix)+"*", scanStep).Result()
		if err != nil {
			return explain(err)
		}
		found, err := c.survey(ctx, limits, keysOf(names, prefix))
		if err != nil {
			return err
		}
		if next == 0 {
			step(found, 1)
			return nil
		}
		// Redis counts its cursor up from the highest bit.
		step(found, float64(bits.Reverse64(next))/math.MaxUint64)
		cursor = next
	}
}

func keysOf(names []string, prefix string) (keys []store.Key) {
	for _, name := range names {
		digest, err := base64.RawURLEncoding.DecodeString(strings.TrimSuffix(strings.TrimPrefix(name, prefix), "}"))
		if err == nil && len(digest) == len(store.Key{}) {
			keys = append(keys, store.Key(digest))
		}
	}
	return keys
}

// survey leaves out a key that is corrupt, or has just moved to another server.
func (c *conn) survey(ctx context.Context, limits *store.Limits, keys []store.Key) (found []store.Found, err error) {
	calls := make([]*shared.Call, len(keys))
	for i, key := range keys {
		calls[i] = &shared.Call{Op: store.Op{Kind: store.Survey, Key: key, Limits: limits}}
	}
	usable := len(calls) == 0 || c.Run(ctx, calls)
	for _, call := range calls {
		_, refused := errors.AsType[goredis.Error](call.Err)
		_, moved := errors.AsType[*shared.Retry](call.Err)
		switch {
		case call.Err == nil:
			found = append(found, store.FoundIn(call.Op.Key, &call.Result))
		case !usable || refused && !moved:
			return nil, call.Err
		}
	}
	return found, nil
}
