package shared_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var limits = &store.Limits{Zone: "z", MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: 100, Size: 3_600_000}}}

func closing(t *testing.T, s *shared.Store) *shared.Store {
	t.Cleanup(func() { s.Close(); s.Wait() })
	return s
}

func openRedis(t *testing.T, address string, timeout time.Duration) *shared.Store {
	return closing(t, redis.New(redis.Options{Addresses: []string{address}, Prefix: "srl", Timeout: timeout}))
}

func openPostgres(t *testing.T, url, table string, timeout time.Duration) *shared.Store {
	config, err := postgres.ParseURL(url)
	if err != nil {
		t.Fatal(err)
	}
	return closing(t, postgres.New(postgres.Options{Pool: config, Table: []string{table}, Timeout: timeout}))
}

func takeOf(key int) *store.Op {
	return &store.Op{Key: store.Key{byte(key), byte(key >> 8)}, Limits: limits, Cost: 1, Amount: 1}
}

func inParallel(n int, do func(i int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { do(i) })
	}
	wg.Wait()
}

// expectExact has half of 16 callers share a key that runs out.
func expectExact(t *testing.T, s *shared.Store) {
	t.Helper()
	var admitted atomic.Int64
	inParallel(16, func(caller int) {
		for range 40 {
			var result store.Result
			if err := s.Do(takeOf(caller%2*caller), &result); err != nil {
				t.Error(err)
			} else if result.OK {
				admitted.Add(1)
			}
		}
	})
	if want := int64(100 + 8*40); admitted.Load() != want {
		t.Errorf("%d were admitted; want %d", admitted.Load(), want)
	}
}

// awaitConnections keeps calling, since a node that is short of CPU discards the round trips that it measures.
func awaitConnections(t *testing.T, s *shared.Store, want string, count func() string) {
	t.Helper()
	testserver.Eventually(t, want+" connections", func() error {
		peek := takeOf(1)
		peek.Amount = 0
		if err := s.Do(peek, new(store.Result)); err != nil {
			return err
		}
		if got := count(); got != want {
			return fmt.Errorf("there are %s", got)
		}
		return nil
	})
}

func far(t *testing.T, address string) *testserver.Relay {
	relay := testserver.StartRelay(t, address)
	relay.SetRoundTrip(16 * time.Millisecond)
	return relay
}

func TestAFarRedisGetsSeveralBatchesInFlight(t *testing.T) {
	t.Parallel()
	server := testserver.StartRedis(t)
	relay := far(t, server.Address)
	s := openRedis(t, relay.Address, time.Minute)
	expectExact(t, s)
	awaitConnections(t, s, "9", func() string {
		return server.Client.InfoMap(t.Context(), "clients").Item("Clients", "connected_clients")
	})

	// Each call finds the earlier calls held up, and leaves without them.
	server.Do("client", "pause", 60_000, "write")
	var calls sync.WaitGroup
	for key := 1; key <= 8; key++ {
		calls.Go(func() { _ = s.Do(takeOf(key), new(store.Result)) })
		server.Await(fmt.Sprintf("blocked_clients:%d\r", key), "info", "clients")
	}
	server.Do("client", "unpause")
	calls.Wait()
}

func TestAFarPostgresGetsAsManyConnectionsAsItAllows(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	for role, c := range map[string]struct{ limit, parameters, want string }{
		"free":    {"-1", "", "8"},
		"bounded": {"-1", "&pool_max_conns=5", "3"},
		"refused": {"3", "", ""},
		"filled":  {"8", "", ""},
	} {
		server.Query("CREATE ROLE " + role + " LOGIN CONNECTION LIMIT " + c.limit + "; GRANT ALL ON SCHEMA public TO " + role)
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			s := openPostgres(t, testserver.PostgresURL(role, far(t, server.Address).Address)+c.parameters, role, time.Minute)
			expectExact(t, s)
			connections := "SELECT count(*) FROM pg_stat_activity WHERE usename = '" + role + "'"
			if c.want != "" {
				awaitConnections(t, s, c.want, func() string { return server.Query(connections) })
			}

			// The pipeline that waits for a held row must still get its connection.
			holder, err := pgx.Connect(t.Context(), server.URL)
			if err != nil {
				t.Fatal(err)
			}
			if _, err := holder.Exec(t.Context(), "BEGIN; UPDATE "+role+" SET expires = expires"); err != nil {
				t.Fatal(err)
			}
			held := make(chan error, 1)
			go func() { held <- s.Do(takeOf(1), new(store.Result)) }()
			server.Await("1", connections+" AND wait_event_type = 'Lock'")
			if err := errors.Join(holder.Close(t.Context()), <-held); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestAFarPostgresTakesTwoRoundTripsFromItsFirstBatch(t *testing.T) {
	t.Parallel()
	relay := testserver.StartRelay(t, testserver.StartPostgres(t).Address)
	relay.SetRoundTrip(200 * time.Millisecond)
	s := openPostgres(t, testserver.PostgresURL("postgres", relay.Address)+"&pool_max_conns=3", "limits", 750*time.Millisecond)
	testserver.Eventually(t, "a decision within four round trips", func() error { return s.Do(takeOf(1), new(store.Result)) })
}

func TestEachRefundThatABacklogFailsCanBeMadeOnceLater(t *testing.T) {
	t.Parallel()
	const keys = 4000
	server := testserver.StartRedis(t)
	patient := openRedis(t, server.Address, time.Minute)
	refunds := make([]*store.Op, keys)
	inParallel(keys, func(key int) {
		var result store.Result
		if err := errors.Join(patient.Do(takeOf(key), &result), patient.Do(takeOf(key), &result)); err != nil {
			t.Error(err)
		}
		refunds[key] = takeOf(key)
		refunds[key].Kind, refunds[key].Amount, refunds[key].Receipt = store.Settle, -1, result.Receipt()
	})

	relay := testserver.StartRelay(t, server.Address)
	s := openRedis(t, relay.Address, time.Second)
	testserver.Eventually(t, "a connection", func() error {
		return s.Do(&store.Op{Kind: store.Survey, Limits: limits}, new(store.Result))
	})
	relay.Throttle(20_000) // under 200 refunds a second on each of at most 8 connections
	errs := make([]error, keys)
	inParallel(keys, func(key int) { errs[key] = s.Do(refunds[key], new(store.Result)) })
	if !slices.ContainsFunc(errs, func(err error) bool { return errors.Is(err, shared.ErrBusy) }) {
		t.Error("there was no backlog")
	}
	relay.Throttle(1e9)
	inParallel(keys, func(key int) {
		var result store.Result
		if errs[key] != nil && !hasRun(t, patient, refunds[key], errs[key]) {
			_ = patient.Do(refunds[key], &result)
		}
		if err := patient.Do(takeOf(key), &result); err != nil || result.Readings[0].Current != 2 {
			t.Errorf("key %d, after %v: %+v, %v", key, errs[key], result, err)
		}
	})
}

func hasRun(t *testing.T, s *shared.Store, op *store.Op, err error) bool {
	doubt, inDoubt := errors.AsType[*store.InDoubt](err)
	if !inDoubt {
		return false
	}
	ticket := doubt.Ticket()
	result := store.Result{Outcome: &ticket.Outcome}
	if ticket.Record != "" {
		if err := s.Do(&store.Op{Kind: store.Resolve, Key: op.Key, Limits: op.Limits, Ticket: ticket}, &result); err != nil {
			t.Error(err)
		}
	}
	return result.Outcome.Ran
}

func TestOnlyACallThatTheServerCannotHaveIsSaidNeverToHaveRun(t *testing.T) {
	t.Parallel()
	nobody := openRedis(t, testserver.Address(testserver.Port(t)), time.Minute)
	if err := nobody.Do(takeOf(1), new(store.Result)); !shared.NeverRan(err) {
		t.Errorf("with no connection: %v", err)
	}

	server := testserver.StartRedis(t)
	s := openRedis(t, server.Address, time.Second)
	testserver.Eventually(t, "a decision", func() error { return s.Do(takeOf(1), new(store.Result)) })
	server.Do("client", "pause", 60_000, "write")
	if err := s.Do(takeOf(1), new(store.Result)); err == nil || shared.NeverRan(err) {
		t.Errorf("with no answer: %v", err)
	}
}
