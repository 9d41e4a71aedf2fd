package override

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/postgres"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/redis"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

const epoch, hour = 1_744_934_400_000, 3_600_000

var noAddress netip.Prefix

func numbered(n int) (key store.Key) {
	binary.LittleEndian.PutUint32(key[:], uint32(n))
	return key
}

func ratesOf(text string) Rates {
	rates, _ := rate.ParseList(text)
	return rates
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fleet is nodes that share a store, whose clock the test sets.
type fleet struct {
	*testing.T
	clock  atomic.Int64
	remote func() *shared.Store

	// stored returns the metadata by its keys, with when each expires.
	stored func() string
}

func TestInEveryStore(t *testing.T) {
	redisServer, postgresServer := testserver.StartRedis(t), testserver.StartPostgres(t)
	namespace := 0
	for name, test := range map[string]func(*fleet){
		"overrides end by the store's clock on every node": overridesEndByTheStoresClock,
		"changes from many nodes at once are all kept":     concurrentChangesAreKept,
		"the stored format never changes":                  storedFormatIsPinned,
		"what cannot be read is named and left alone":      unreadableTextIsLeftAlone,
	} {
		namespace++
		db, table := namespace, fmt.Sprint("metadata", namespace)
		t.Run(name+"/redis", func(t *testing.T) { test(redisFleet(t, redisServer, db)) })
		t.Run(name+"/postgres", func(t *testing.T) { test(postgresFleet(t, postgresServer, table)) })
	}
}

func newFleet(t *testing.T) *fleet {
	t.Parallel()
	f := &fleet{T: t}
	f.clock.Store(epoch)
	return f
}

func redisFleet(t *testing.T, server *testserver.Redis, db int) *fleet {
	f := newFleet(t)
	f.remote = func() *shared.Store {
		return redis.New(redis.Options{Addresses: []string{server.Address}, DB: db, Prefix: "srl", Timeout: time.Minute, Clock: f.clock.Load})
	}
	f.stored = func() string {
		return server.Do("eval", `redis.call('SELECT', ARGV[1])
			local keys, all = redis.call('KEYS', '*'), ''
			table.sort(keys)
			for _, key in ipairs(keys) do all = all .. key .. ' ' .. math.ceil(redis.call('TTL', key) / 60) .. 'm ' .. redis.call('GET', key) .. '\n' end
			return all`, 0, db)
	}
	return f
}

func postgresFleet(t *testing.T, server *testserver.Postgres, table string) *fleet {
	f := newFleet(t)
	pool, _ := postgres.ParseURL(server.URL)
	f.remote = func() *shared.Store {
		return postgres.New(postgres.Options{Pool: pool, Table: []string{table}, Timeout: time.Minute, Clock: f.clock.Load})
	}
	f.stored = func() string {
		return server.Query(fmt.Sprintf(`SELECT coalesce(string_agg(key || ' ' || (expires - %d) / 60000 || 'm ' || encode(state, 'escape') || E'\n', '' ORDER BY length(key)), '') FROM %s`, f.clock.Load(), table))
	}
	return f
}

// join starts a node whose clock is off by skew.
func (f *fleet) join(skew int64) *Table {
	remote := f.remote()
	f.Cleanup(remote.Close)
	return NewShared(remote, shared.Keyspace{Zone: "api"}, func() int64 { return f.clock.Load() + skew }, func(store.Key) {})
}

func (f *fleet) write(b *Table, name, text string) {
	f.Helper()
	must(f.T, b.source.remote.Do(b.source.op(&store.MetadataOp{Names: []string{name}, Writes: []store.Write{{Text: text, Life: hour}}}), new(store.Result)))
}

func describe(f InForce) (text string) {
	if f.Ban != nil {
		text = fmt.Sprintf("ban %d %q ", f.Left(f.Ban), f.Ban.Reason)
	}
	if f.Grant != nil {
		text += fmt.Sprintf("grant %v %d %q ", rate.FormatAll(f.Grant.Rates), f.Left(&f.Grant.Term), f.Grant.Reason)
	}
	if f.Address.IsValid() && f.Any() {
		text += f.Address.String()
	}
	return strings.TrimSpace(text)
}

func expect(t *testing.T, b *Table, key store.Key, want string) {
	t.Helper()
	if got := describe(b.Of(key)); got != want {
		t.Errorf("the key has %q; want %q", got, want)
	}
}

func overridesEndByTheStoresClock(f *fleet) {
	a, b, key := f.join(-hour), f.join(7013), numbered(1)
	must(f.T, a.Ban(5000, "spam", Target{key, netip.MustParsePrefix("192.0.2.1/32")}))
	must(f.T, b.Grant(key, noAddress, ratesOf("9/1m"), 8000, "sorry"))
	must(f.T, a.Refresh())
	for _, step := range []struct {
		at   int64
		want string
	}{
		{4999, `ban 1 "spam" grant [9/1m] 3001 "sorry" 192.0.2.1/32`}, {5000, `grant [9/1m] 3000 "sorry" 192.0.2.1/32`}, {8000, ""},
	} {
		f.clock.Store(epoch + step.at)
		expect(f.T, a, key, step.want)
		expect(f.T, b, key, step.want)
	}
	if revoked, err := b.Revoke(key); revoked || err != nil {
		f.Errorf("a grant that had ended was revoked: %v", err)
	}
}

func concurrentChangesAreKept(f *fleet) {
	var nodes sync.WaitGroup
	for node := range 3 {
		b := f.join(0)
		nodes.Go(func() {
			for i := range 50 {
				if err := b.Ban(hour, "", Target{Key: numbered(3*i + node)}); err != nil {
					f.Error(err)
				}
			}
		})
	}
	nodes.Wait()
	late := f.join(0)
	late.Check()
	if got := len(maps.Collect(late.All())); got != 150 {
		f.Errorf("%d of 150 bans were kept", got)
	}
	for i := range 150 {
		_, err := late.Lift(Target{Key: numbered(i)})
		must(f.T, err)
	}
	if stored := f.stored(); strings.Contains(stored, "tokens") || strings.Contains(stored, "keys") {
		f.Errorf("with every ban lifted, the store has %s", stored)
	}
}

const (
	pinnedMarker = `{"version":1,"marker":{"id":"MARKER","created":1744934400000,"ends":1747699200000,"changed":1744934400002}`
	pinnedTokens = `,"tokens":{"1":"TOKEN"}}`
	pinnedPage   = `{"version":1,"keys":{"41000000000000000000000000000000":{"address":"2001:db8::/64","ban":{"ends":1744938000000,"reason":"spam"},` +
		`"grant":{"ends":1744941600000,"rates":"9/1m 5/calendar-month 2/concurrent"}}}}`
	pinnedOverride = `ban 3600000 "spam" grant [9/1m 5/calendar-month 2/concurrent] 7200000 "" 2001:db8::/64`
)

// Every later release must read these keys.
func storedFormatIsPinned(f *fleet) {
	b, key := f.join(0), numbered(0x41)
	must(f.T, b.Ban(hour, "spam", Target{key, netip.MustParsePrefix("2001:db8::/64")}))
	must(f.T, b.Grant(key, noAddress, ratesOf("2/concurrent 9/1m 5/calendar-month"), 2*hour, ""))
	want := map[bool]string{
		true: "srl:v1:api:.marker:{FMJSnrRJjF0f_WkV0Fv1ig} 46081m %[1]s}\nsrl:v1:api:.overrides.1:{FMJSnrRJjF0f_WkV0Fv1ig} 121m %[3]s\n" +
			"srl:v1:api:.overrides:{FMJSnrRJjF0f_WkV0Fv1ig} 46081m %[1]s%[2]s\n",
		false: "api:.marker:14c2529eb4498c5d1ffd6915d05bf58a 46081m %[1]s}\napi:.overrides:14c2529eb4498c5d1ffd6915d05bf58a 46081m %[1]s%[2]s\n" +
			"api:.overrides.1:14c2529eb4498c5d1ffd6915d05bf58a 121m %[3]s\n",
	}[strings.HasSuffix(f.Name(), "redis")]
	random := strings.NewReplacer(b.snapshot.Load().tokens[1], "TOKEN", b.source.origin.Load().Marker.ID, "MARKER")
	if got := random.Replace(f.stored()); got != fmt.Sprintf(want, pinnedMarker, pinnedTokens, pinnedPage) {
		f.Errorf("the store has\n%s", got)
	}
	other := f.join(0)
	other.Check()
	expect(f.T, other, key, pinnedOverride)

	// The first release of this format wrote no marker.
	f.write(b, markerName, "")
	f.write(b, indexName, `{"version":1`+pinnedTokens)
	later := f.join(0)
	later.Check()
	expect(f.T, later, key, pinnedOverride)
}

func unreadableTextIsLeftAlone(f *fleet) {
	b, key := f.join(0), numbered(1)
	must(f.T, b.Ban(hour, "", Target{Key: key}))
	for text, want := range map[string]string{`{"version":2,"tokens":7}`: "format version 2", "hello": "damaged"} {
		f.write(b, indexName, text)
		for _, err := range []error{b.Refresh(), b.Ban(hour, "", Target{Key: numbered(2)})} {
			if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "api:.overrides") {
				f.Errorf("%s gives %v", text, err)
			}
		}
		expect(f.T, b, key, `ban 3600000 ""`)
		if !strings.Contains(f.stored(), text) {
			f.Error("it was overwritten")
		}
	}
}

func sectionOf(text string) *io.SectionReader {
	return io.NewSectionReader(strings.NewReader(text), 0, int64(len(text)))
}

func TestAZoneHoldsTenThousand(t *testing.T) {
	now, all := int64(epoch), page{}
	for i := range Max / 2 {
		all[numbered(i)] = Override{Ban: &Term{Ends: epoch + 1 + int64(i)}, Grant: &Grant{Term: Term{Ends: epoch + hour}}}
	}
	b := New(func() int64 { return now })
	must(t, b.Load(sectionOf(document{Version: formatVersion, Keys: all}.text())))
	if err := b.Ban(hour, "", Target{Key: numbered(Max)}); !errors.Is(err, ErrFull) {
		t.Errorf("one more gives %v", err)
	}
	must(t, b.Ban(hour, "it replaces one", Target{Key: numbered(7)}))
	now++
	must(t, b.Ban(hour, "one has ended", Target{Key: numbered(Max)}))
}

func TestZonesWithoutOverridesShareOneSnapshot(t *testing.T) {
	clock := func() int64 { return epoch }
	a, b := New(clock), New(clock)
	if a.snapshot.Load() != b.snapshot.Load() {
		t.Error("each has its own")
	}
	must(t, a.Ban(hour, "", Target{Key: numbered(1)}))
	expect(t, b, numbered(1), "")
}

func TestAGrantReplacesOrAddsWindows(t *testing.T) {
	for _, c := range [][3]string{
		{"10/1m", "3/1m 99/1h", "10/1m 99/1h"},
		{"2/concurrent 5/1s", "3/1m", "5/1s 3/1m 2/concurrent"},
		{"1/1d 2/2d", "1/1s 2/2s 3/3s 4/4s 5/5s 6/6s 7/7s 8/concurrent", "3/3s 4/4s 5/5s 6/6s 7/7s 1/1d 2/2d 8/concurrent"},
	} {
		if got := strings.Join(rate.FormatAll(ratesOf(c[0]).Over(ratesOf(c[1]))), " "); got != c[2] {
			t.Errorf("%s over %s is %s; want %s", c[0], c[1], got, c[2])
		}
	}
}

func TestAFileHasOnePage(t *testing.T) {
	b := New(func() int64 { return epoch })
	must(t, b.Load(sectionOf(pinnedPage)))
	expect(t, b, numbered(0x41), pinnedOverride)
	var saved bytes.Buffer
	if must(t, b.Save(&saved)); saved.String() != pinnedPage+"\n" {
		t.Errorf("it is saved as %s", &saved)
	}
	for i := range pinnedPage {
		if b.Load(sectionOf(pinnedPage[:i])) == nil {
			t.Errorf("%q was loaded", pinnedPage[:i])
		}
	}
}

func FuzzLoad(f *testing.F) {
	f.Add(pinnedPage)
	f.Fuzz(func(t *testing.T, text string) {
		b, again := New(func() int64 { return epoch }), New(func() int64 { return epoch })
		if b.Load(sectionOf(text)) != nil {
			return
		}
		var saved strings.Builder
		must(t, errors.Join(b.Save(&saved), again.Load(sectionOf(saved.String()))))
		for key, o := range b.All() {
			expect(t, again, key, describe(o))
		}
	})
}
