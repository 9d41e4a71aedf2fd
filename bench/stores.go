package main

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	goredis "github.com/redis/go-redis/v9"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/bench/textbook"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// storeCase has 64 callers decide over a shared store, with no proxy.
type storeCase struct {
	name   string
	base   *storeCase
	count  atomic.Int64
	decide func(n int64)

	perSecond, cpu series
}

// measure takes CPU time from the process with the given ID.
func measure(cases []*storeCase, pid int) {
	interleave(len(cases), func(i int) {
		c, began, cpu := cases[i], time.Now(), cpuTime(pid)
		n := callers(&c.count, afterRound(), c.decide)
		c.perSecond = append(c.perSecond, float64(n)/time.Since(began).Seconds())
		c.cpu = append(c.cpu, microsEach(cpuTime(pid)-cpu, n))
	})
}

func (s *session) admitting(shared store.Store, limits *store.Limits, keys int) func(n int64) {
	digested := digests(keys)
	return func(n int64) {
		var result store.Result
		s.check(shared.Do(&store.Op{Key: digested[n%int64(keys)], Limits: limits, Cost: 1, Amount: 1}, &result))
		if !result.OK {
			s.Fatalf("%s refused", limits.Zone)
		}
	}
}

// redisSuite runs on a clock that moves with the decisions, so that every log
// stays at a steady length and each decision expires an entry.
func redisSuite(s *session) {
	const limit = 100_000
	server := testserver.StartRedis(s)
	client := goredis.NewClient(&goredis.Options{Addr: server.Address, PoolSize: 64})
	var cases []*storeCase
	var patterns []string
	add := func(name, pattern string, keys, entries int64, base *storeCase, decider func(clock func() int64) func(int64)) *storeCase {
		c := &storeCase{name: name}
		c.decide = decider(func() int64 { return epoch + c.count.Load()*hour/(keys*entries) })
		callers(&c.count, func(n int64) bool { return n >= keys*entries }, c.decide)
		c.base, cases, patterns = cmp.Or(base, c), append(cases, c), append(patterns, pattern)
		return c
	}
	theirs := func(name string, keys int64) *storeCase {
		prefix := fmt.Sprintf("textbook%d:", keys)
		return add(name, prefix+"*", keys, 1000, nil, func(clock func() int64) func(int64) {
			return func(n int64) {
				_, err := textbook.Redis(context.Background(), client, fmt.Sprint(prefix, n%keys), limit, hour, clock())
				s.check(err)
			}
		})
	}
	ours := func(name string, algorithm algorithms.Algorithm, keys, entries int64, base *storeCase) *storeCase {
		limits := limitsOf(fmt.Sprintf("auto_%08x", len(cases)), algorithm, limit, hour) // as long as a derived name
		limits.MaxEntries = limit
		return add(name, "srl:v1:"+limits.Zone+":"+algorithm.String()+":*", keys, entries, base, func(clock func() int64) func(int64) {
			shared := redis.New(redis.Options{Addresses: []string{server.Address}, Prefix: "srl", Timeout: time.Minute, Clock: clock})
			s.Cleanup(shared.Close)
			return s.admitting(shared, limits, int(keys))
		})
	}
	many := theirs("Textbook, 500 keys of 1,000", 500)
	ours("Log, 500 keys of 1,000", algorithms.Log, 500, 1000, many)
	ours("Log, 500 keys of 20", algorithms.Log, 500, 20, many)
	ours("Counter, 500 keys of 1,000", algorithms.Counter, 500, 1000, many)
	hot := theirs("Textbook, one hot key", 1)
	ours("Log, one hot key", algorithms.Log, 1, 1000, hot)
	ours("Counter, one hot key", algorithms.Counter, 1, 1000, hot)
	ours("Log, 100 keys of 10,000", algorithms.Log, 100, 10_000, ours("Log, 100 keys of 100", algorithms.Log, 100, 100, nil))

	measure(cases, server.PID())
	heading("Redis alone: 64 callers", "Case", "Decisions/s", "Redis CPU µs", "÷ the first of its group", "Bytes a key")
	for i, c := range cases {
		var bytes series
		for _, name := range client.Keys(context.Background(), patterns[i]).Val() {
			bytes = append(bytes, float64(client.MemoryUsage(context.Background(), name, 0).Val()))
		}
		row(c.name, c.perSecond.spread(0), c.cpu.spread(1), c.cpu.over(c.base.cpu).spread(2), fmt.Sprint(bytes.quantile(1)))
	}
	longestScripts(s, server)
}

func postgresSuite(s *session) {
	server := testserver.StartPostgres(s)
	server.Query(textbook.PostgresTable)
	pool, err := pgxpool.New(context.Background(), server.URL+"&pool_max_conns=16")
	s.check(err)
	s.Cleanup(pool.Close)
	config, err := postgres.ParseURL(server.URL)
	s.check(err)
	shared := postgres.New(postgres.Options{Pool: config, Table: []string{"limits"}, Timeout: time.Minute})
	s.Cleanup(shared.Close)

	var cases []*storeCase
	for _, keys := range []int{2000, 1} {
		traffic := map[int]string{2000: ", 2,000 keys", 1: ", one hot key"}[keys]
		base := &storeCase{name: "Textbook" + traffic, decide: func(n int64) {
			_, err := textbook.Postgres(context.Background(), pool, fmt.Sprint(keys, ":", n%int64(keys)), algorithms.MaxLimit, time.Now().Unix()/60)
			s.check(err)
		}}
		base.base, cases = base, append(cases, base)
		for _, algorithm := range bothAlgorithms {
			limits := limitsOf(fmt.Sprint("keys", keys), algorithm, algorithms.MaxLimit, 60_000)
			cases = append(cases, &storeCase{name: algorithm.String() + traffic, base: base, decide: s.admitting(shared, limits, keys)})
		}
	}
	measure(cases, server.PID())
	heading("PostgreSQL alone: 64 callers, window of 1m", "Case", "Decisions/s", "÷ textbook")
	for _, c := range cases {
		row(c.name, c.perSecond.spread(0), c.perSecond.over(c.base.perSecond).spread(1))
	}
}
