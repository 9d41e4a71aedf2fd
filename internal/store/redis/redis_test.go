package redis

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

const epoch, minute, hour = 1_744_934_400_000, 60_000, 3_600_000

// fixture drives a backend directly, so that a test decides what a batch holds.
type fixture struct {
	*backend
	t      testing.TB
	conn   shared.Conn
	server *testserver.Redis
	now    int64
	step   int64 // is added to now before each reading of the clock
}

func newFixture(t testing.TB) *fixture {
	f := &fixture{t: t, server: testserver.StartRedis(t), now: epoch}
	f.open(Options{}, "")
	return f
}

// open connects with the given options, by default to the fixture's server.
func (f *fixture) open(o Options, prelude string) {
	o.Prefix, o.Timeout, o.Clock = "srl", 10*time.Second, func() int64 {
		f.now += f.step
		return f.now
	}
	if o.Addresses == nil {
		o.Addresses = []string{f.server.Address}
	}
	f.backend = withPrelude(o.Open(func(string) {}), prelude)
	f.t.Cleanup(f.Close)
	f.connect()
}

func (f *fixture) connect() {
	conn, err := f.Connect(f.t.Context(), "")
	if err != nil {
		f.t.Fatal(err)
	}
	f.conn = conn
	f.t.Cleanup(conn.Close)
}

func take(algorithm algorithms.Algorithm, key byte, limit, size int64) *shared.Call {
	return &shared.Call{Op: store.Op{Key: store.Key{key}, Cost: 1, Amount: 1, Limits: &store.Limits{
		Zone: "auto_0123abcd", Algorithm: algorithm, MaxEntries: 10_000, Windows: []algorithms.Window{{Limit: limit, Size: size}},
	}}}
}

// run returns a letter for each call: admitted, refused, or failed.
func (f *fixture) run(calls ...*shared.Call) (outcomes string) {
	shared.SetErr(calls, nil)
	if !f.conn.Run(context.Background(), calls) {
		f.connect()
	}
	for _, call := range calls {
		switch {
		case call.Err != nil:
			outcomes += "f"
		case call.Result.OK:
			outcomes += "a"
		default:
			outcomes += "r"
		}
	}
	return outcomes
}

// fill sends a take many times, each a millisecond later, in one round trip.
func (f *fixture) fill(like *shared.Call, cost int64, times int) {
	call, c := &shared.Call{Op: like.Op}, f.conn.(*conn)
	call.Op.Cost, call.Op.Amount = cost, cost
	commands := slices.Repeat(c.pack([]*shared.Call{call}), times)
	f.step = 1
	for _, reply := range c.send(f.t.Context(), commands) {
		if again := c.receive(commands[0], reply); again != nil || call.Err != nil || !call.Result.OK {
			f.t.Fatalf("got %+v, %v", call.Result, call.Err)
		}
	}
	f.step = 0
}

func (f *fixture) nameOf(call *shared.Call) string { return f.keyName(call.Op.Limits.Zone, &call.Op) }

func (f *fixture) number(args ...any) int {
	n, _ := strconv.Atoi(f.server.Do(args...))
	return n
}

func (f *fixture) commandCalls(names ...string) (total int) {
	stats := f.server.Do("info", "commandstats")
	for _, name := range names {
		_, after, _ := strings.Cut(stats, "cmdstat_"+name+":calls=")
		var n int
		_, _ = fmt.Sscanf(after, "%d", &n)
		total += n
	}
	return total
}

func TestABatchIsOneCallAndABadKeyFailsAlone(t *testing.T) {
	t.Parallel()
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		f := newFixture(t)
		call := func(key byte) *shared.Call { return take(algorithm, key, 2, hour) }
		f.run(call(0))
		f.server.Do("set", f.nameOf(call(2)), "nonsense of some length, 31 chr")
		f.server.Do("rpush", f.nameOf(call(3)), "another type")
		f.server.Do("config", "resetstat")

		got := f.run(call(1), call(2), call(1), call(3), call(2), call(4), call(1))
		if reads, writes := f.commandCalls("get", "getrange"), f.commandCalls("set"); got != "afaffar" || f.server.ScriptCalls() != 1 || reads != 4+1 || writes != 2+1 { // and the commit record
			t.Errorf("%s: got %s in %d calls, with %d reads and %d writes", algorithm, got, f.server.ScriptCalls(), reads, writes)
		}
	}
}

func TestEqualTakesInABatchEachGetTheirOwnNumbers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		var calls []*shared.Call
		for range 5 {
			call := take(algorithm, 1, 7, hour)
			call.Op.Cost, call.Op.Amount, calls = 2, 2, append(calls, call)
			call.Op.Limits = calls[0].Op.Limits
		}
		got := f.run(calls...)
		for _, call := range calls {
			s := call.Result.Status(&call.Op, 0)
			got += fmt.Sprintf(" %d,%t", s.Remaining, s.Wait >= hour)
		}
		if want := "aaarr 5,false 3,false 1,false 1,true 1,true"; got != want {
			t.Errorf("%s: got %s; want %s", algorithm, got, want)
		}
	}
}

func TestTheLargestBatchFitsLuasStack(t *testing.T) {
	t.Parallel()
	var calls []*shared.Call
	for key := range 256 {
		call := take(algorithms.Log, byte(key), 1, hour)
		for size := range int64(store.MaxWindows - 1) {
			call.Op.Limits.Windows = append(call.Op.Limits.Windows, algorithms.Window{Limit: 1, Size: minute + size})
		}
		calls = append(calls, call)
	}
	if got := newFixture(t).run(calls...); got != strings.Repeat("a", 256) || calls[255].Result.Readings[7].Current != 1 {
		t.Errorf("got %s", got)
	}
}

func TestKeysAreSmallAndLiveAsLongAsNeeded(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.now += 15_000
	counter := take(algorithms.Counter, 1, 1000, minute)
	f.run(counter)
	name := f.nameOf(counter)
	if ttl := f.number("pttl", name); ttl > 2*minute-15_000 || ttl < minute+15_000 {
		t.Errorf("a counter 15 s into its bucket lives %d ms", ttl)
	}

	for range 2 {
		f.now += minute
		for range 300 {
			f.run(counter)
		}
	}
	if bytes, ttl := f.number("memory", "usage", name), f.number("pttl", name); bytes > 140 || ttl < minute+15_000 {
		t.Errorf("a counter takes %d bytes and lives %d ms", bytes, ttl)
	}

	log := take(algorithms.Log, 1, 1000, hour)
	for range 1000 {
		f.now += 3000
		f.run(log)
	}
	name = f.nameOf(log)
	if bytes := f.number("memory", "usage", name); bytes > 5000 || log.Result.Readings[0].Current != 1000 {
		t.Errorf("a log of %d takes %d bytes", log.Result.Readings[0].Current, bytes)
	}
	f.run(take(algorithms.Log, 1, 5, 1000))
	if ttl := f.number("pttl", name); ttl > hour*5/4 || ttl < hour-30_000 {
		t.Errorf("after a take of a shorter window, the log lives %d ms", ttl)
	}
}

func TestALongLogIsSearchedAndNotRead(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.open(Options{}, testserver.KeepKeys)
	call := take(algorithms.Log, 1, 10_000, hour)
	f.fill(call, 1, 10_000)
	for _, pause := range []int64{0, hour - 5000, 4900, hour} { // none expire, then half, nearly all, all
		f.now += pause
		f.server.Do("config", "resetstat")
		if f.run(call); f.commandCalls("getrange") > 2*14 {
			t.Errorf("after %d ms, a decision made %d reads", pause, f.commandCalls("getrange"))
		}
	}
}

func TestClusterNeverRepeatsACallThatRan(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	node := testserver.StartRedis(t, "cluster-enabled yes")
	relay := testserver.StartRelay(t, node.Address)
	_, port, _ := strings.Cut(relay.Address, ":")
	node.Do("config", "set", "cluster-announce-ip", "127.0.0.1")
	node.Do("config", "set", "cluster-announce-port", port)
	node.Do("config", "rewrite")
	node.Kill() // Redis 6.2 reads these only at start
	node.Start()
	node.TakeAllSlots()
	node.Await(port, "cluster", "slots")
	f.open(Options{Addresses: []string{relay.Address}, Cluster: true}, "")

	a, b := take(algorithms.Log, 1, 100, hour), take(algorithms.Log, 2, 100, hour)
	got := f.run(a)
	relay.CutReplyTo("evalsha", 1)
	got += f.run(a)
	relay.CutReplyTo("evalsha", 1)
	got += f.run(a, b) // a pipeline
	if got += f.run(a, b); got != "afffaa" || a.Result.Readings[0].Current != 4 || b.Result.Readings[0].Current != 2 {
		t.Errorf("got %s, with %+v and %+v", got, a.Result, b.Result)
	}
}

// version1 is stored state that every later release must read: generation 7,
// changed at 70 s, banned until 80 s, with one window of a minute.
var version1 = map[algorithms.Algorithm]string{
	// 2 at 20 s, 3 at 70 s.
	algorithms.Log: "4c" + "07000000" + "701101000000" + "803801000000" + "d0fb01000000" + "0100" +
		"60ea000000" + "701101000000" + "030000000000" + "204e00000000" + "050000000000" + "010000000000" + "00000000" + "01000000" + "01000000" + "01" +
		"204e00" + "00",
	// 2 before the bucket at 60 s, and 3 in it.
	algorithms.Counter: "07" + "ce00011170" + "ce00013880" + "cdea60" + "00" + "02" + "03",
}

func TestVersion1IsReadWhole(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.now = 65_000
	for algorithm, want := range map[algorithms.Algorithm]algorithms.Reading{
		algorithms.Log:     {Current: 5, RiseEntry: 20_000, FitEntry: 70_000},
		algorithms.Counter: {Current: 3, Previous: 2},
	} {
		stored, _ := hex.DecodeString(version1[algorithm])
		f.server.Do("set", "srl:v1:auto_0123abcd:"+algorithm.String()+":{AQAAAAAAAAAAAAAAAAAAAA}", stored)
		call := take(algorithm, 1, 5, minute)
		call.Op.Cost = 3
		got := f.run(call)
		if r := call.Result; got != "r" || r.Generation != 7 || r.Now != 70_000 || r.BannedUntil != 80_000 || r.Readings[0].Reading != want {
			t.Errorf("%s: got %s, %+v", algorithm, got, r)
		}
	}
}

// Whatever a key holds, the script must end, the key beside it must be decided,
// and any reading must be safe to interpret.
func FuzzStoredState(f *testing.F) {
	fix := newFixture(f)
	for algorithm, text := range version1 {
		stored, _ := hex.DecodeString(text)
		f.Add(algorithm == algorithms.Counter, stored, uint8(20))
	}
	f.Fuzz(func(t *testing.T, counter bool, stored []byte, later uint8) {
		algorithm := algorithms.Log
		if counter {
			algorithm = algorithms.Counter
		}
		fix.now = 65_000 + 1000*int64(later)
		bad, good := take(algorithm, 1, 5, minute), take(algorithm, 2, algorithms.MaxLimit, minute)
		bad.Op.Kind = store.Attempt
		if err := fix.server.Client.Set(t.Context(), fix.keyName(bad.Op.Limits.Zone, &bad.Op), stored, 0).Err(); err != nil {
			t.Fatal(err)
		}
		got := fix.run(bad, good)
		if got[1] != 'a' {
			t.Fatalf("got %s", got)
		}
		if got[0] != 'f' {
			bad.Result.Status(&bad.Op, 0)
		}
	})
}
