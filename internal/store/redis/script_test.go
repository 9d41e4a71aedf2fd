package redis

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/ledger"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// charge takes cost, a millisecond later, and returns the call that refunds it.
func (f *fixture) charge(like *shared.Call, cost int64) *shared.Call {
	f.now++
	call := &shared.Call{Op: like.Op}
	call.Op.Cost, call.Op.Amount = cost, cost
	if got := f.run(call); got != "a" {
		f.t.Fatalf("got %s, %v", got, call.Err)
	}
	call.Op.Kind, call.Op.Amount, call.Op.Receipt = store.Settle, -cost, call.Result.Receipt()
	return call
}

func TestAKeysRefundsAreMadeInOnePass(t *testing.T) {
	t.Parallel()
	for _, cost := range []int64{1, 2} {
		f := newFixture(t)
		call := take(algorithms.Log, 1, 10_000*cost, hour)
		call.Op.Limits.MaxEntries = 20_000
		var refunds []*shared.Call
		for range 256 {
			refunds = append(refunds, f.charge(call, cost))
		}
		f.fill(call, cost, 5000)
		f.server.Do("config", "resetstat")
		f.run(refunds...)
		scripts, reads, writes := f.server.ScriptCalls(), f.commandCalls("getrange"), f.commandCalls("set", "setrange")
		if used := refunds[0].Result.Readings[0].Current; used != 5000*cost || scripts != 1 || reads > 20 || writes > 2+1 { // and the commit record
			t.Errorf("%d used after %d scripts, %d reads and %d writes", used, scripts, reads, writes)
		}
	}
}

func TestAScriptHandsBackItsKeysWhenItHasDoneEnough(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var refunds []*shared.Call
	for key := range byte(4) {
		call := take(algorithms.Log, key, 100_000, hour)
		call.Op.Limits.MaxEntries = 100_000
		refunds = append(refunds, f.charge(call, 2))
		f.fill(call, 1, 6000)
	}
	f.server.Do("config", "resetstat")
	f.run(refunds...)
	for _, refund := range refunds {
		if refund.Err != nil || refund.Result.Readings[0].Current != 6000 || f.server.ScriptCalls() != 2 {
			t.Errorf("got %+v, %v in %d scripts", refund.Result, refund.Err, f.server.ScriptCalls())
		}
	}
}

func TestAScriptsWorkIsBoundedWhateverOneKeyHasQueued(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	limits := take(algorithms.Log, 1, 1_000_000, hour).Op.Limits
	var equal, unequal []*shared.Call
	for i := range int64(1000) {
		equal = append(equal, &shared.Call{Op: store.Op{Key: store.Key{1}, Limits: limits, Cost: 1, Amount: 1}})
		unequal = append(unequal, &shared.Call{Op: store.Op{Key: store.Key{2}, Limits: limits, Cost: 1 + i%2, Amount: 1 + i%2}})
	}
	for want, calls := range map[string][]*shared.Call{"1000 in 1": equal, "1500 in 4": unequal} {
		f.server.Do("config", "resetstat")
		f.run(calls...)
		if got := fmt.Sprint(calls[999].Result.Readings[0].Current, " in ", f.server.ScriptCalls()); got != want {
			t.Errorf("got %s scripts; want %s", got, want)
		}
	}
}

// The stores' suite sends one operation at a time, so it never meets these batches.
func TestBatchesOfRefundsAndTakesAgreeWithTheLedger(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.open(Options{}, testserver.KeepKeys)
	random := rand.New(rand.NewPCG(3, 4))
	for key := range byte(24) {
		template := take(algorithms.Algorithm(key%2), key, 1<<30, 3000).Op
		template.Limits.MaxEntries = 1 << 30
		if key%4 >= 2 {
			template.Limits.Windows = append(template.Limits.Windows, algorithms.Window{Limit: 900, Size: 400})
		}
		largestCost := []int64{1, 3, 70_000}[key%3]

		type charge struct {
			ours, theirs *store.Receipt
			left         int64
		}
		var reference ledger.Ledger
		var charges []*charge
		for range 150 {
			f.now += random.Int64N(40)
			var batch []*shared.Call
			var want store.Result
			for range random.IntN(min(len(charges), 12)+1) * random.IntN(2) {
				if c := charges[random.IntN(len(charges))]; c.left > 0 {
					op := template
					op.Kind, op.Amount, op.Receipt = store.Settle, -1-random.Int64N(c.left), c.theirs
					reference.Apply(&op, f.now, &want)
					op.Receipt, c.left = c.ours, c.left+op.Amount
					batch = append(batch, &shared.Call{Op: op})
				}
			}
			op := template
			op.Cost = 1 + random.Int64N(largestCost)
			op.Amount = op.Cost
			refunds := len(batch)
			for range 1 + random.IntN(3)*random.IntN(2) {
				batch = append(batch, &shared.Call{Op: op})
			}
			f.run(batch...)
			for _, call := range batch[refunds:] {
				reference.Apply(&op, f.now, &want)
				if got := call.Result; call.Err != nil || got.OK != want.OK || fmt.Sprint(got.Readings) != fmt.Sprint(want.Readings) {
					t.Fatalf("key %d: got %+v, %v; want %+v", key, got, call.Err, want)
				}
				if want.OK {
					charges = append(charges, &charge{call.Result.Receipt(), want.Receipt(), op.Cost})
				}
			}
		}
	}
}

func tracked(call *shared.Call, id uint64) *shared.Call {
	call.Op.Tracking = &store.Tracking{InFlight: store.InFlight{ID: id, Amount: call.Op.Amount}, Life: minute, Read: true}
	return call
}

func TestEachTakeOfABatchGetsItsOwnInFlightRecord(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, algorithm := range []algorithms.Algorithm{algorithms.Log, algorithms.Counter} {
		call := func(key byte) *shared.Call { return take(algorithm, key, 4, hour) }
		first := tracked(call(1), 1)
		f.run(first)

		removal, refused, other := tracked(call(1), 1), tracked(call(1), 5), tracked(call(3), 6)
		removal.Op.Kind, removal.Op.Amount, removal.Op.Receipt, removal.Op.Tracking.Amount = store.Settle, -1, first.Result.Receipt(), 0
		other.Op.Cost = 5
		got := f.run(call(2), tracked(call(1), 2), call(1), other, tracked(call(1), 3), tracked(call(1), 4), refused, removal)
		got += fmt.Sprint(" ", refused.Result.Pending, other.Result.Pending)
		if want := "aaaraarr [3] [0]"; got != want {
			t.Errorf("%s: got %s; want %s", algorithm, got, want)
		}
	}
}

func TestOfOneIDsTrackingsInABatchTheLastStands(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	first := tracked(take(algorithms.Log, 1, 1, hour), 1)
	f.run(first)
	leaving := func(amount int64) *shared.Call {
		call := tracked(take(algorithms.Log, 1, 1, hour), 1)
		call.Op.Amount, call.Op.Tracking.InFlight = 0, store.InFlight{ID: 1, Amount: amount, Generation: first.Result.Generation, Time: f.now}
		return call
	}
	for _, last := range []*shared.Call{leaving(1), leaving(0)} {
		f.run(leaving(1), leaving(1), last)
		if want := last.Op.Tracking.Amount; len(last.Result.Pending) != 1 || last.Result.Pending[0] != want {
			t.Errorf("%v is pending; want %d", last.Result.Pending, want)
		}
	}
}

func TestTrackingsCountAsAScriptsWork(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var calls []*shared.Call
	for id := range uint64(1000) {
		calls = append(calls, tracked(take(algorithms.Log, 1, 999, hour), id+1))
	}
	f.server.Do("config", "resetstat")
	f.run(calls...)
	if got := fmt.Sprint(calls[999].Result.Pending, " in ", f.server.ScriptCalls()); got != "[999] in 7" {
		t.Errorf("got %s scripts", got)
	}
}

// Nodes of several releases read these bytes.
func TestTheFormatOfInFlightRecordsNeverChanges(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const name = "srl:v1:auto_0123abcd:.open:log:{AQAAAAAAAAAAAAAAAAAAAA}"
	call := tracked(take(algorithms.Log, 1, 5, hour), 0x0807060504030201)
	call.Op.Amount, call.Op.Tracking.InFlight = 0, store.InFlight{ID: call.Op.Tracking.ID, Amount: 1000, Slot: true, Generation: 9, Time: f.now}
	f.run(call)
	const want = "01" + "01" + "0102030405060708" + "09000000" + "e80300000000" + "00f031469601" + "60da32469601"
	stored, inGo := f.server.Do("get", name), ledger.AppendInFlight(nil, call.Op.Tracking.InFlight, f.now+minute)
	if fmt.Sprintf("%x %x", stored, inGo) != want+" "+want || f.number("pttl", name) <= 0 {
		t.Errorf("Redis has %x, and Go makes %x", stored, inGo)
	}

	f.server.Do("append", name, "x")
	if got := f.run(tracked(take(algorithms.Log, 1, 1, hour), 2)) + f.run(take(algorithms.Log, 1, 1, hour)); got != "fa" {
		t.Errorf("corrupt in-flight records must fail a take before it is charged, and no other: %s", got)
	}
}

func TestASlotThatABatchFreesIsThereForItsTakes(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	slot := func(id uint64, claim bool) *shared.Call {
		call := take(algorithms.Log, 1, 10, hour)
		call.Op.Limits = call.Op.Limits.WithRates([]algorithms.Window{{Limit: 2, Size: store.Concurrent}})
		call.Op.Amount, call.Op.Tracking = 0, &store.Tracking{InFlight: store.InFlight{ID: id, Slot: claim}, Claim: claim, Life: minute}
		return call
	}
	if got := f.run(slot(1, true), slot(2, true), slot(3, true)) + f.run(slot(4, true), slot(1, false), slot(5, true)); got != "aaraar" {
		t.Errorf("got %s", got)
	}
}

func TestAMissingKeyMayReadAsNilAsOnKvrocks(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.open(Options{}, `local redis = { pcall = redis.pcall, call = function(...)
		local reply = redis.call(...)
		return reply ~= '' and reply
	end }
	`)
	call, peek := take(algorithms.Log, 1, 1, hour), take(algorithms.Log, 2, 1, hour)
	peek.Op.Amount = 0
	if got := f.run(call) + f.run(call, peek); got != "ara" {
		t.Errorf("got %s, with %v and %v", got, call.Err, peek.Err)
	}
}

func TestSlotsAreTheServers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	node := testserver.StartRedis(t, "cluster-enabled yes")
	for key := range byte(100) {
		op := take(algorithms.Log, key, 1, hour).Op
		op.Key[15], op.Key[7] = 3*key, ^key
		if got, want := strconv.Itoa(int(slotOf(op.Key))), node.Do("cluster", "keyslot", f.keyName(op.Limits.Zone, &op)); got != want {
			t.Errorf("%s is in slot %s; want %s", f.keyName(op.Limits.Zone, &op), got, want)
		}
	}
}

func TestAddressesFromClusterNodesAreCompleted(t *testing.T) {
	for _, words := range []string{
		"10.0.0.2:7000 10.0.0.1:6379 10.0.0.2:7000",
		":7000 node.internal:6379 node.internal:7000",
		"127.0.0.1:7000 10.0.0.1:6379 10.0.0.1:7000",
		"127.0.0.2:7000 localhost:6379 127.0.0.2:7000",
		"10.0.0.2:0 10.0.0.1:6380 10.0.0.2:6380",
		"2001:db8::2:7000 [2001:db8::1]:6379 [2001:db8::2]:7000",
		"[2001:db8::2]:7000 [2001:db8::1]:6379 [2001:db8::2]:7000",
	} {
		if w := strings.Fields(words); reachable(w[0], w[1]) != w[2] {
			t.Errorf("%s from %s is %s; want %s", w[0], w[1], reachable(w[0], w[1]), w[2])
		}
	}
}
