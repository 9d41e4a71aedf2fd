package limiter

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// faults are the ways in which a call fails.
var faults = map[string]fleettest.Network{
	"down":     fleettest.Down,
	"lost":     {Lost: fleettest.ErrLost},
	"vanished": {Vanished: fleettest.ErrLost},
}

// fleetStory is told on a fleet.
type fleetStory struct {
	Policy
	rates []algorithms.Window
	tell  func(f *fleet, fault fleettest.Network)
}

// underEachFault tells each story in both shared stores, with both algorithms where its rates allow.
func underEachFault(t *testing.T, faults map[string]fleettest.Network, stories map[string]fleetStory) {
	for _, name := range []string{"redis", "postgres"} {
		s := fleettest.Start(t, name)
		for title, story := range stories {
			for faultName, fault := range faults {
				for _, algorithm := range bothAlgorithms {
					if algorithm == algorithms.Counter && calendar.IsSize(story.rates[len(story.rates)-1].Size) {
						continue
					}
					t.Run(fmt.Sprintf("%s/%s/%s/%s", title, faultName, name, algorithm), func(t *testing.T) {
						inFleetOf(t, s, story.Policy, algorithm, story.rates, func(f *fleet) { story.tell(f, fault) })
					})
				}
			}
		}
	}
}

var justDown = map[string]fleettest.Network{"down": fleettest.Down}

// recovers ends the members' faults, and gives their journals a second.
func (f *fleet) recovers(members ...*member) {
	f.Helper()
	for _, m := range members {
		m.Over(fleettest.Network{})
	}
	time.Sleep(time.Second)
	for _, m := range members {
		if stats := m.state.Journal().Stats(); stats.Size != 0 {
			f.Errorf("a second after the outage, the journal has %+v", stats)
		}
	}
}

func (f *fleet) isBannedFor(want time.Duration) {
	f.Helper()
	if got := millis(f.Read().BanLeft); got != want {
		f.Errorf("at %s, the store has a ban of %s; want %s", time.Since(f.Began), got, want)
	}
}

func TestACorrectionThatFailsIsMadeOnce(t *testing.T) {
	logins, lateCosts := Policy{Count: CountStatus, Bans: []int64{hour}}, Policy{LateCosts: true}
	underEachFault(t, faults, map[string]fleetStory{
		"refunds": {logins, per(5, 600_000), func(f *fleet, fault fleettest.Network) {
			f.send(f.b, 1).SettleMatch(1)
			good := []ticket{f.send(f.a, 1), f.send(f.a, 1), f.send(f.a, 1)}
			f.a.Over(fault)
			settleAll(good, 0)
			time.Sleep(time.Second)
			f.recovers(f.a)
			f.HasUsed(1)
		}},
		"late costs": {lateCosts, per(1e6, hour), func(f *fleet, fault fleettest.Network) {
			streams := []ticket{f.send(f.a, 100), f.send(f.a, 100)}
			f.a.Over(fault)
			settleAll(streams, 5000)
			time.Sleep(20 * time.Second)
			f.recovers(f.a)
			f.HasUsed(10_000)
		}},
		"a slot is freed long before its record would end": {Policy{}, append(per(9, 60_000), per(2, store.Concurrent)...), func(f *fleet, fault fleettest.Network) {
			running := f.send(f.a, 1)
			f.a.Over(fault)
			running.End()
			f.recovers(f.a)
			f.HasSlots(0)
			f.HasUsed(1)
		}},
		"forgiving": {Policy{Count: CountStatus}, per(5, 600_000), func(f *fleet, fault fleettest.Network) {
			f.send(f.b, 1).SettleMatch(1)
			success := f.send(f.a, 1)
			f.a.Over(fault)
			success.Forgive()
			f.recovers(f.a)
			f.HasUsed(0)
		}},
		"a refund does nothing after a reset": {lateCosts, per(1000, hour), func(f *fleet, fault fleettest.Network) {
			early := f.send(f.a, 100)
			f.a.Over(fault)
			early.Settle(1)
			if err := f.b.Reset(f.Key, f.Limits); err != nil {
				f.Fatal(err)
			}
			f.send(f.b, 200).Close()
			f.recovers(f.a)
			f.HasUsed(200)
		}},
		"a ban ends when it would have": {Policy{Bans: []int64{hour}}, per(1, 60_000), func(f *fleet, fault fleettest.Network) {
			f.passes(f.a, 1, 1)
			f.a.OverEach(func(op *store.Op) (n fleettest.Network) {
				if op.Kind == store.Ban {
					return fault
				}
				return n
			})
			f.passes(f.a, 0, 1)
			f.recovers(f.a)
			f.isBannedFor(time.Hour - time.Second)
			if told := f.a.lateBans.Load(); told != 1 {
				f.Errorf("the ban was told of %d times", told)
			}
		}},
		"the failure that fills the limit bans": {logins, per(2, 600_000), func(f *fleet, fault fleettest.Network) {
			f.send(f.a, 1).SettleMatch(1)
			last := f.send(f.a, 1)
			f.a.Over(fault)
			last.SettleMatch(1)
			f.recovers(f.a)
			if f.HasUsed(2); !f.Read().Banned() || f.a.lateBans.Load() != 1 {
				f.Errorf("got %+v, and %d reports", f.Read(), f.a.lateBans.Load())
			}
		}},
		"one among successes does not": {logins, per(3, 600_000), func(f *fleet, fault fleettest.Network) {
			failure, good := f.send(f.a, 1), []ticket{f.send(f.a, 1), f.send(f.a, 1)}
			f.a.Over(fault)
			failure.SettleMatch(1)
			settleAll(good, 0)
			time.Sleep(20 * time.Second) // the store no longer shows any of them as pending
			f.recovers(f.a)
			f.HasUsed(1)
			f.isBannedFor(0)
		}},
		"the charge of a request that got a 503 is withdrawn": {Policy{}, append(per(9, 60_000), per(2, store.Concurrent)...), func(f *fleet, fault fleettest.Network) {
			f.send(f.a, 2).End()
			f.a.Over(fault)
			expect(f.T, f.send(f.a, 3), decision.Unavailable, 0)
			f.recovers(f.a)
			f.HasUsed(2)
			f.HasSlots(0)
		}},
	})
}

func TestNoBanStartsFromUsageThatAnotherNodeHasYetToRefund(t *testing.T) {
	underEachFault(t, justDown, map[string]fleetStory{"": {Policy{Count: CountStatus, Bans: []int64{hour}}, per(3, 600_000), func(f *fleet, down fleettest.Network) {
		failure, good := f.send(f.a, 1), []ticket{f.send(f.b, 1), f.send(f.b, 1)}
		f.a.Over(down)
		f.b.Over(down)
		failure.SettleMatch(1)
		settleAll(good, 0)
		time.Sleep(20 * time.Second)
		f.a.OutageEnded.Store(new(time.Now()))
		f.a.Over(fleettest.Network{})
		time.Sleep(500 * time.Millisecond)
		f.recovers(f.a, f.b)
		f.HasUsed(1)
		f.isBannedFor(0)
	}}})
}

func TestWhereNobodyKnowsWhetherACallRanTheClientPaysTheLess(t *testing.T) {
	untraceable := map[string]fleettest.Network{"untraceable": {Lost: fleettest.ErrLost, Untraceable: true}}
	underEachFault(t, untraceable, map[string]fleetStory{
		"a late cost": {Policy{LateCosts: true}, per(1e6, hour), func(f *fleet, fault fleettest.Network) {
			stream := f.send(f.a, 100)
			f.a.Over(fault)
			stream.Settle(5000)
			f.recovers(f.a)
			f.HasUsed(5000)
			if stats := f.a.state.Journal().Stats(); stats.Dropped != 1 {
				f.Errorf("the journal says %+v", stats)
			}
		}},
		"a take": {Policy{OnError: backend.OnErrorLocal}, per(100, hour), func(f *fleet, fault fleettest.Network) {
			f.a.Over(fault)
			f.passes(f.a, 3, 3)
			f.recovers(f.a)
			f.HasUsed(3)
		}},
	})
}

func TestAnOutageGivesNoFreshQuota(t *testing.T) {
	local := Policy{OnError: backend.OnErrorLocal}
	goesOn := func(f *fleet, fault fleettest.Network) {
		time.Sleep(time.Minute) // into the same month on every node's clock
		f.send(f.a, 287)
		for _, m := range f.members() {
			f.passes(m, 1, 1)
		}
		for i, m := range f.members() {
			m.Over(fault)
			f.passes(m, 12-i, 20)
		}
		f.recovers(f.members()...)
		f.HasUsed(290 + 12 + 11 + 10)

		// What was written back is forgotten, so a reset on another node holds in the next outage.
		if err := f.b.Reset(f.Key, f.Limits); err != nil {
			f.Fatal(err)
		}
		f.passes(f.b, 2, 2)
		f.a.Over(fault)
		f.passes(f.a, 5, 5)
		f.recovers(f.a)
		f.HasUsed(7)
	}
	underEachFault(t, faults, map[string]fleetStory{
		"a month": {local, per(300, calendar.Month), goesOn},
		"a day":   {local, per(300, 24*hour), goesOn},
		"allow": {Policy{OnError: backend.OnErrorAllow, LateCosts: true}, per(10, hour), func(f *fleet, fault fleettest.Network) {
			f.send(f.a, 8).Close()
			f.a.Over(fault)
			f.send(f.a, 1).Settle(30)
			f.send(f.a, 1).Cancel()
			f.recovers(f.a)
			f.HasUsed(38)
		}},
		"good logins are not written back": {Policy{OnError: backend.OnErrorLocal, Count: CountStatus}, per(5, hour), func(f *fleet, fault fleettest.Network) {
			f.a.Over(fault)
			for range 9 {
				f.send(f.a, 1).Settle(0)
			}
			f.send(f.a, 1).SettleMatch(1)
			f.recovers(f.a)
			f.HasUsed(1)
		}},
	})
	underEachFault(t, justDown, map[string]fleetStory{
		"a reading of over ten minutes ago is not trusted": {local, per(3, 24*hour), func(f *fleet, down fleettest.Network) {
			f.passes(f.a, 2, 2)
			time.Sleep(10*time.Minute + time.Millisecond)
			f.a.Over(down)
			f.passes(f.a, 3, 9)
			f.recovers(f.a)
		}},
		"only long windows are written back": {local, append(per(50, 60_000), per(100, hour)...), func(f *fleet, down fleettest.Network) {
			f.a.Over(down)
			f.passes(f.a, 7, 7)
			f.recovers(f.a)
			if f.HasUsed(7); f.Read().Status(0).Used != 0 {
				f.Errorf("got %+v", f.Read())
			}
		}},
		"last month's usage is not charged to this one": {local, per(100, calendar.Month), func(f *fleet, down fleettest.Network) {
			f.SleepUntil(31*24*hour - 1000)
			f.a.Over(down)
			f.passes(f.a, 7, 7)
			time.Sleep(2 * time.Second)
			f.passes(f.a, 2, 2)
			f.recovers(f.a)
			f.HasUsed(2)
		}},
		"a ban that the node began alone holds on the others": {Policy{OnError: backend.OnErrorLocal, Bans: []int64{hour}}, per(2, 60_000), func(f *fleet, down fleettest.Network) {
			f.a.Over(down)
			f.passes(f.a, 2, 3)
			time.Sleep(9 * time.Second)
			f.recovers(f.a)
			f.isBannedFor(time.Hour - 10*time.Second)
			f.passes(f.b, 0, 1)
		}},
		"a reset drops what was yet to be written": {local, per(100, hour), func(f *fleet, down fleettest.Network) {
			f.a.Over(down)
			f.passes(f.a, 7, 7)
			_ = f.a.Reset(f.Key, f.Limits)
			f.recovers(f.a)
			f.HasUsed(0)
		}},
	})
}

func TestTheFallbackHoldsNothingAgainstAKeyThatTheStoreWouldNot(t *testing.T) {
	bans := Policy{OnError: backend.OnErrorLocal, Bans: []int64{hour}}
	logins, lateCosts := bans, bans
	logins.Count, lateCosts.LateCosts = CountStatus, true
	failsOnce := func(f *fleet) {
		f.send(f.a, 1).SettleMatch(1)
		f.runs(f.a).Settle(0)
		f.recovers(f.a)
		f.HasUsed(1)
		f.isBannedFor(0)
	}
	fails := func(f *fleet, times int) {
		for range times {
			f.send(f.a, 1).SettleMatch(1)
		}
	}
	underEachFault(t, justDown, map[string]fleetStory{
		"failures that were cleared": {logins, per(5, hour), func(f *fleet, down fleettest.Network) {
			fails(f, 4)
			f.send(f.a, 1).Forgive()
			f.a.Over(down)
			failsOnce(f)
		}},
		"or are yet to be": {logins, per(5, hour), func(f *fleet, down fleettest.Network) {
			fails(f, 4)
			success := f.send(f.a, 1)
			f.a.Over(down)
			f.runs(f.a).Settle(0)
			success.Forgive()
			failsOnce(f)
		}},
		"reservations that await their refund": {lateCosts, per(5000, hour), func(f *fleet, down fleettest.Network) {
			time.Sleep(time.Minute)
			streams := []ticket{f.send(f.a, 2000), f.send(f.a, 2000), f.send(f.a, 1000)}
			f.a.Over(down)
			f.passes(f.a, 0, 1)
			settleAll(streams, 10)
			f.send(f.a, 4900).Close()
			f.recovers(f.a)
			f.HasUsed(4930)
			f.isBannedFor(0)
		}},
		"usage that was reset on another node": {bans, per(300, 24*hour), func(f *fleet, down fleettest.Network) {
			f.send(f.a, 300)
			if err := f.b.Reset(f.Key, f.Limits); err != nil {
				f.Fatal(err)
			}
			f.a.Over(down)
			f.passes(f.a, 0, 50)
			if size := f.a.state.Journal().Stats().Size; size != 2 {
				f.Errorf("the journal has %d changes", size)
			}
			f.recovers(f.a)
			f.isBannedFor(0)
		}},
		"but true failures bring their ban": {logins, per(5, hour), func(f *fleet, down fleettest.Network) {
			fails(f, 4)
			f.a.Over(down)
			fails(f, 1)
			f.passes(f.a, 0, 1)
			f.recovers(f.a)
			if !f.Read().Banned() || f.a.lateBans.Load() != 1 {
				f.Errorf("got %+v, and %d reports", f.Read(), f.a.lateBans.Load())
			}
		}},
		"usage that a full journal had no room for": {Policy{OnError: backend.OnErrorLocal, MaxBytes: 1 << 20}, per(300, 24*hour), func(f *fleet, down fleettest.Network) {
			f.send(f.a, 290)
			f.a.Over(down)
			for key := range 1500 {
				f.a.ask(f.Context(), Request{Key: store.Key{2, byte(key), byte(key >> 8)}, Cost: 1})
			}
			f.passes(f.a, 10, 20)
			f.recovers(f.a)
			if err := f.b.Reset(f.Key, f.Limits); err != nil {
				f.Fatal(err)
			}
			f.a.Over(down)
			f.passes(f.a, 5, 5)
			f.recovers(f.a)
		}},
	})
}

func TestBacklogsThatComeAndGoGiveNoFreshQuota(t *testing.T) {
	backlog := map[string]fleettest.Network{"backlog": {Unsent: shared.Unsent{Cause: shared.ErrBusy}}}
	underEachFault(t, backlog, map[string]fleetStory{"": {Policy{OnError: backend.OnErrorAllow}, per(10, hour), func(f *fleet, fault fleettest.Network) {
		f.passes(f.a, 4, 4)
		for _, want := range []int{4, 2, 0} {
			f.a.Over(fault)
			f.passes(f.a, want, 4)
			f.recovers(f.a)
		}
		f.HasUsed(10)
	}}})
}

func TestWrittenBackUsageExpiresWhenItWouldHave(t *testing.T) {
	for _, name := range []string{"redis", "postgres"} {
		inFleetOf(t, fleettest.Start(t, name), Policy{OnError: backend.OnErrorLocal}, algorithms.Log, per(100, hour), func(f *fleet) {
			f.a.Over(fleettest.Down)
			f.passes(f.a, 7, 7)
			time.Sleep(5 * time.Minute)
			f.passes(f.a, 2, 2)
			f.recovers(f.a)
			f.SleepUntil(hour - 1)
			f.HasUsed(9)
			f.SleepUntil(hour)
			f.HasUsed(2)
		})
	}
}

func TestAFloodOfKeysFillsTheJournalButCrowdsOutNoRefund(t *testing.T) {
	const ceiling, keys = 256 << 10, 3000
	policy := Policy{OnError: backend.OnErrorLocal, LateCosts: true, MaxBytes: ceiling}
	inFleetOf(t, fleettest.Start(t, "redis"), policy, algorithms.Log, per(1000, hour), func(f *fleet) {
		var told atomic.Int64
		f.a.remote.Dropped = func(cause error) {
			if errors.Is(cause, backend.ErrJournalFull) {
				told.Add(1)
			}
		}
		stream := f.send(f.a, 500)
		f.a.Over(fleettest.Down)
		for key := range keys {
			f.a.ask(f.Context(), Request{Key: store.Key{2, byte(key), byte(key >> 8)}, Cost: 1}).Close()
		}
		stream.Settle(20)
		if used := f.a.state.Table.Stats().Bytes; used > ceiling {
			f.Errorf("the node holds %d bytes under a ceiling of %d", used, ceiling)
		}
		f.recovers(f.a)
		f.HasUsed(20)
		if stats := f.a.state.Journal().Stats(); stats.Dropped == 0 || stats.Dropped != told.Load() || stats.Written+stats.Dropped != keys+1 {
			f.Errorf("the journal says %+v, and %d drops were told of", stats, told.Load())
		}
	})
}

func TestTheJournalOutlivesAReloadAndARestart(t *testing.T) {
	policy := Policy{OnError: backend.OnErrorLocal, LateCosts: true}
	missCorrections := func(f *fleet, fault fleettest.Network) {
		short, long := f.send(f.a, 100), f.send(f.a, 100)
		f.a.Over(fault)
		short.Settle(1)
		long.Settle(2000)
		f.send(f.a, 100).Settle(30)
	}
	underEachFault(t, faults, map[string]fleetStory{
		"a reload": {policy, per(1e6, hour), func(f *fleet, fault fleettest.Network) {
			missCorrections(f, fault)
			old := f.a.Limiter
			f.a.Limiter = New(old.Policy, old.state, nil, f.a.Link, Hooks{})
			old.Close()
			f.recovers(f.a)
			f.HasUsed(2031)
		}},
		"a restart": {policy, per(1e6, hour), func(f *fleet, fault fleettest.Network) {
			missCorrections(f, fault)
			f.a.Over(fleettest.Down)
			f.a.Close()
			var file bytes.Buffer
			if err := f.a.state.Journal().Save(&file); err != nil || f.a.state.Journal().IsStranded() {
				f.Fatal(err, f.a.state.Journal().Stats())
			}
			f.a.node = nodeOver(policy, fleettest.Clock(0), f.a.Link)
			add, err := f.a.remote.Load(&file, f.Limits.Zone, f.Limits.Algorithm)
			if err != nil {
				f.Fatal(err)
			}
			add()
			f.recovers(f.a)
			f.HasUsed(2031)
		}},
	})
}

// savedJournal has usage, a refund in doubt, and a ban. Every later release must read it.
const savedJournal = `{"version":1,"limits":[{"rates":"100/1h","timezone":"UTC","max_entries":10000}],"changes":[` +
	`{"key":"KEY","limits":0,"kind":2,"local":true,"long_only":true,"time":946684800000,"amount":7},` +
	`{"key":"KEY","limits":0,"kind":2,"time":946684800000,"amount":-3,"receipt":{"generation":GENERATION,"stamps":[946684800000,0,0,0,0,0,0,0]},` +
	`"doubt":{"kind":2,"time":946684800000,"ticket":{"record":"RECORD","number":4,"key":1}}},` +
	`{"key":"KEY","limits":0,"kind":3,"local":true,"time":946684800000,"amount":60000,"ban":{"address":"192.0.2.1/32"}}]}`

func TestASavedJournalIsReadOrRefusedWhole(t *testing.T) {
	inFleetOf(t, fleettest.Start(t, "redis"), Policy{LateCosts: true, Bans: []int64{hour}}, algorithms.Log, per(100, hour), func(f *fleet) {
		charge := f.send(f.b, 5)
		charge.Close()
		text := strings.NewReplacer("KEY", f.Key.String(), "GENERATION", fmt.Sprint(charge.receipt.Generation), "RECORD", "a record that was never written").Replace(savedJournal)
		for damaged, want := range map[string]string{
			text[:len(text)-9]: "damaged",
			strings.Replace(text, `"version":1`, `"version":2`, 1):      "format version 2",
			strings.Replace(text, `"limits":0`, `"limits":1`, 1):        "damaged",
			strings.Replace(text, `"receipt"`, `"something_else"`, 1):   "damaged",
			strings.Replace(text, `"ban":{`, `"something_else":{`, 1):   "damaged",
			strings.Replace(text, `"rates":"100/1h"`, `"rates":"1"`, 1): "damaged",
		} {
			if _, err := f.a.remote.Load(strings.NewReader(damaged), f.Limits.Zone, algorithms.Log); err == nil || !strings.Contains(err.Error(), want) {
				f.Errorf("got %v; want %q for\n%s", err, want, damaged)
			}
		}
		add, err := f.a.remote.Load(strings.NewReader(text), f.Limits.Zone, algorithms.Log)
		if err != nil {
			f.Fatal(err)
		}
		add()
		f.recovers(f.a)
		f.HasUsed(5 + 7 - 3)
		f.isBannedFor(59 * time.Second)
	})
}
