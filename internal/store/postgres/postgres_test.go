package postgres

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/storetest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func options(t *testing.T, url, table string) Options {
	pool, err := ParseURL(url)
	name, err2 := ParseTable(table)
	if err != nil || err2 != nil {
		t.Fatal(err, err2)
	}
	return Options{Pool: pool, Table: name, Timeout: 10 * time.Second}
}

func connect(t *testing.T, o Options) store.Store {
	s := New(o)
	t.Cleanup(func() { s.Close(); s.Wait() })
	return s
}

var twoAnHour = &store.Limits{Zone: "api", MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: 2, Size: 3_600_000}}}

func take(s store.Store, limits *store.Limits, key int) (store.Result, error) {
	var result store.Result
	err := s.Do(&store.Op{Key: store.Key{byte(key), byte(key >> 8)}, Limits: limits, Cost: 1, Amount: 1}, &result)
	return result, err
}

func expectUsed(t *testing.T, s store.Store, key int, want int64) {
	t.Helper()
	if result, err := take(s, twoAnHour, key); err != nil || result.Readings[0].Current != want {
		t.Errorf("got %+v, %v; want %d used", result, err, want)
	}
}

func conform(t *testing.T, server *testserver.Postgres, url, table string) {
	t.Parallel()
	storetest.Run(t, storetest.Harness{
		Open: func(t *testing.T, nodes int, clock func() int64) (stores []store.Store) {
			o := options(t, url, table)
			o.Clock = clock
			for range nodes {
				stores = append(stores, connect(t, o))
			}
			return stores
		},
		Dump: func(_ *testing.T, zone string) string {
			return server.Query("SELECT string_agg(expires || ':' || state, '') FROM " + table + " WHERE key LIKE '" + zone + ":%'")
		},
	})
}

func TestConformance(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	server.Query("ALTER DATABASE postgres SET default_transaction_isolation = 'serializable'")
	server.Query(testserver.KeepRows)
	t.Run("direct", func(t *testing.T) { conform(t, server, server.URL, "direct") })
	t.Run("through PgBouncer", func(t *testing.T) {
		conform(t, server, testserver.PostgresURL("postgres", testserver.StartPgBouncer(t, server)), "pooled")
	})
}

func TestKeepRowsOutlastsASweep(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	expectUsed(t, connect(t, options(t, server.URL, "swept")), 1, 1)
	server.Query(testserver.KeepRows)
	expectUsed(t, connect(t, options(t, server.URL, "kept")), 1, 1)
	for table, want := range map[string]string{"swept": "0", "kept": "1"} {
		o := options(t, server.URL, table)
		o.Clock = func() int64 { return time.Now().AddDate(100, 0, 0).UnixMilli() }
		b := open(o, nil)
		m := &maintenance{backend: b}
		if err := m.sweep(t.Context()); err != nil || server.Query("SELECT count(*) FROM "+table+" WHERE key LIKE 'api:%'") != want {
			t.Errorf("%s does not have %s rows: %v", table, want, err)
		}
		m.disconnect()
		b.Close()
	}
}

func TestSchema(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)

	t.Run("many nodes create it at once", func(t *testing.T) {
		var wg sync.WaitGroup
		for key := range 12 {
			s := connect(t, options(t, server.URL, "raced"))
			wg.Go(func() { expectUsed(t, s, key, 1) })
		}
		wg.Wait()
	})
	t.Run("a name stays a name", func(t *testing.T) {
		expectUsed(t, connect(t, options(t, server.URL, `x"; DROP TABLE raced; --$1'`)), 1, 1)
		if n := server.Query(`SELECT count(*) FROM pg_tables WHERE tablename = 'raced' OR tablename LIKE 'x"; DROP%'`); n != "2" {
			t.Errorf("%s tables; want 2", n)
		}
	})
	t.Run("the documented SQL serves a role that cannot create", func(t *testing.T) {
		page, err := os.ReadFile("../../../docs/fleet.md")
		if err != nil {
			t.Fatal(err)
		}
		_, sql, _ := strings.Cut(string(page), "```sql\n")
		sql, _, _ = strings.Cut(sql, "```")
		if want := strings.Join(schema("sliding_ratelimit", false), ";\n"); !strings.HasPrefix(sql, want) {
			t.Errorf("the docs give\n%s\nbut the store runs\n%s", sql, want)
		}
		server.Query("CREATE ROLE caddy LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
		s := connect(t, options(t, testserver.PostgresURL("caddy", server.Address), "sliding_ratelimit"))
		if _, err := take(s, twoAnHour, 1); err == nil || !strings.Contains(err.Error(), "permission denied") {
			t.Errorf("without the table: %v", err)
		}
		server.Query(sql)
		// A probe's connection from before the grant can still fail a call.
		testserver.Eventually(t, "the store to work", func() error {
			_, err := take(s, twoAnHour, 2)
			return err
		})
		expectUsed(t, s, 1, 1)
	})
	for comment, want := range map[string]string{"sliding_ratelimit schema 2": "newer than this build", "orders": "lacks the comment"} {
		t.Run("a table with the comment "+comment+" is left alone", func(t *testing.T) {
			server.Query("DROP TABLE IF EXISTS foreign_table; CREATE TABLE foreign_table (key text PRIMARY KEY, expires bigint, state bytea);" +
				"COMMENT ON TABLE foreign_table IS '" + comment + "'; INSERT INTO foreign_table VALUES ('old', 1, '')")
			b := open(options(t, server.URL, "foreign_table"), nil)
			defer b.Close()
			_, connectErr := b.Connect(t.Context(), mainPipeline)
			for _, err := range []error{connectErr, (&maintenance{backend: b}).sweep(t.Context())} {
				if err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("got %v; want %q", err, want)
				}
			}
			server.Await("old", "SELECT string_agg(key, '') FROM foreign_table")
		})
	}
	t.Run("a dropped table comes back", func(t *testing.T) {
		s := connect(t, options(t, server.URL, "dropped"))
		expectUsed(t, s, 1, 1)
		server.Query("DROP TABLE dropped")
		_, _ = take(s, twoAnHour, 2) // finds out
		expectUsed(t, s, 1, 1)
	})
}

func TestCountsSurviveACrashUnlessTheTableIsUnlogged(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	server.Query("ALTER DATABASE postgres SET synchronous_commit = off")
	on := func(table string, unlogged bool) store.Store {
		o := options(t, server.URL, table)
		o.Unlogged = unlogged
		return connect(t, o)
	}
	expectUsed(t, on("converted", true), 1, 1)
	expectUsed(t, on("converted", false), 2, 1)
	server.Await("p", "SELECT relpersistence FROM pg_class WHERE relname = 'converted'")
	expectUsed(t, on("unlogged", true), 1, 1)
	expectUsed(t, on("plain", false), 1, 1)
	server.Await("t", "SELECT pg_current_wal_flush_lsn() >= '"+server.Query("SELECT pg_current_wal_insert_lsn()")+"'")

	server.Kill()
	server.Start()
	expectUsed(t, on("plain", false), 1, 2)
	expectUsed(t, on("converted", false), 1, 2)
	expectUsed(t, on("converted", false), 2, 2)
	expectUsed(t, on("unlogged", true), 1, 1)
}

func TestOnlyOperatorsChangesWaitForTheDiskUnlessItIsDurable(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	server.Query("ALTER DATABASE postgres SET synchronous_commit = off")
	expectUsed(t, connect(t, options(t, server.URL, "limits")), 0, 1)
	// A deferred trigger sees the setting that the commit goes by.
	server.Query(`CREATE TABLE commits (n serial, setting text);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			INSERT INTO commits (setting) VALUES (current_setting('synchronous_commit')); RETURN NULL;
		END $$;
		CREATE CONSTRAINT TRIGGER note AFTER UPDATE OR DELETE ON limits INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()`)
	charge := store.Op{Kind: store.Settle, Limits: twoAnHour, Cost: 1, Amount: 1}
	for _, c := range []struct {
		server  string
		durable bool
		op      store.Op
		want    string
	}{
		{"off", true, charge, "on"},
		{"off", false, store.Op{Kind: store.Reset, Limits: twoAnHour}, "on"},
		{"remote_apply", false, charge, "off"},
		{"remote_apply", false, store.Op{Kind: store.Metadata, Limits: twoAnHour, Metadata: &store.MetadataOp{Names: []string{"n"}, Writes: []store.Write{{Text: "t", Life: 1e9}}}}, "remote_apply"},
	} {
		server.Query("ALTER DATABASE postgres SET synchronous_commit = " + c.server)
		o := options(t, server.URL, "limits")
		o.Durable = c.durable
		err := connect(t, o).Do(&c.op, new(store.Result))
		if got := server.Query("SELECT setting FROM commits ORDER BY n DESC"); err != nil || got != c.want {
			t.Errorf("kind %d, durable %t, on a server with %s: committed with %s, %v; want %s", c.op.Kind, c.durable, c.server, got, err, c.want)
		}
	}
}

func TestATableThatCannotBeConvertedGetsItsStatementInTheLog(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	server.Query(strings.Join(schema("limits", true), ";") + "; CREATE ROLE caddy LOGIN; GRANT ALL ON limits TO caddy")
	var advice string
	b := open(options(t, testserver.PostgresURL("caddy", server.Address), "limits"), nil)
	defer b.Close()
	m := &maintenance{backend: b, advise: func(message string) { advice = message }}
	defer m.disconnect()
	if !m.makeLogged(t.Context()) || !strings.Contains(advice, `run ALTER TABLE "limits" SET LOGGED`) {
		t.Errorf("the advice is %q", advice)
	}
}

func TestOneRowsTroubleStaysWithItsKey(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	t.Run("a held row delays only its own key", func(t *testing.T) { testHeldRow(t, server) })
	t.Run("a corrupt row fails only its own key, until a reset", func(t *testing.T) { testCorruptRow(t, server) })
}

func testHeldRow(t *testing.T, server *testserver.Postgres) {
	o := options(t, server.URL, "limits")
	o.Timeout = time.Minute
	s := connect(t, o)
	expectUsed(t, s, 0, 1)

	holder, err := pgx.Connect(t.Context(), server.URL)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := holder.Exec(t.Context(), "BEGIN; UPDATE limits SET expires = expires"); err != nil {
		t.Fatal(err)
	}
	held := make(chan store.Result)
	go func() {
		result, _ := take(s, twoAnHour, 0)
		held <- result
	}()
	server.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")
	for key := 1; key < 20; key++ {
		expectUsed(t, s, key, 1)
	}
	server.Await("1", "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")

	released, _ := strconv.ParseInt(server.Query(readClock), 10, 64)
	_ = holder.Close(t.Context())
	if result := <-held; !result.OK || result.Clock < released {
		t.Errorf("got %+v; want an admission timed after the release at %d", result, released)
	}
}

func testCorruptRow(t *testing.T, server *testserver.Postgres) {
	s := connect(t, options(t, server.URL, "corrupt"))
	expectUsed(t, s, 0, 1)
	server.Query("UPDATE corrupt SET state = 'nonsense'")
	if _, err := take(s, twoAnHour, 0); !errors.Is(err, ledger.ErrCorrupt) {
		t.Errorf("got %v", err)
	}
	expectUsed(t, s, 1, 1)
	if err := s.Do(&store.Op{Kind: store.Reset, Limits: twoAnHour}, nil); err != nil {
		t.Error(err)
	}
	expectUsed(t, s, 0, 1)
}

func TestSteadyLoadLeavesNoBloatAndIdleRowsAreSwept(t *testing.T) {
	t.Parallel()
	server := testserver.StartPostgres(t)
	var clock atomic.Int64
	clock.Store(1_744_934_400_000)
	o := options(t, server.URL, "limits")
	o.Clock = clock.Load
	s := connect(t, o)
	limits := &store.Limits{Zone: "api", MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: 100, Size: 3000}}}

	const keys, workers = 2500, 50 // more keys than one step of a sweep
	sizeAfter := func(rounds int) int {
		for range rounds {
			clock.Add(1000)
			var wg sync.WaitGroup
			for worker := range workers {
				wg.Go(func() {
					for key := worker; key < keys; key += workers {
						if _, err := take(s, limits, key); err != nil {
							t.Error(err)
						}
					}
				})
			}
			wg.Wait()
		}
		size, _ := strconv.Atoi(server.Query("SELECT pg_total_relation_size('limits')"))
		return size
	}
	if settled, later := sizeAfter(8), sizeAfter(24); later > settled*5/4 {
		t.Errorf("the table grew from %d to %d bytes", settled, later)
	}

	clock.Add(2999)
	expectUsed(t, s, keys, 1)
	clock.Add(1)
	server.Await("1", "SELECT count(*) FROM limits WHERE key LIKE 'api:%'")
}
