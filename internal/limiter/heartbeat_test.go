package limiter

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/inflight"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

func TestAPendingChargeLastsAsLongAsItsHeartbeat(t *testing.T) {
	t.Parallel()
	lateCosts, byStatus := Policy{LateCosts: true}, Policy{Count: CountStatus, Bans: []int64{hour}}
	outcome := func(f *fleet, want decision.Outcome) {
		f.Helper()
		synctest.Wait()
		if got := f.send(f.b, 2).Outcome; got != want {
			f.Errorf("at %s, got outcome %d; want %d", time.Since(f.Began), got, want)
		}
	}
	standing := func(f *fleet, used, banLeft int64) {
		f.Helper()
		if d := f.Read(); d.Status(0).Used != used || d.BanLeft != banLeft {
			f.Errorf("got %+v; want %d used and a ban of %d", d, used, banLeft)
		}
	}
	stories := map[string]struct {
		policy Policy
		rates  []algorithms.Window
		tell   func(f *fleet, inMemory bool)
	}{
		"it outlasts many lives": {lateCosts, append(per(9, 1000), per(2, hour)...), func(f *fleet, _ bool) {
			slow := f.runs(f.a)
			for range 20 {
				time.Sleep(inflight.Heartbeat)
				outcome(f, decision.Busy)
			}
			slow.Close()
			outcome(f, decision.Refused)
		}},
		"a dead node's charges count as settled after 15 s": {lateCosts, per(2, hour), func(f *fleet, inMemory bool) {
			f.runs(f.a)
			f.a.Over(fleettest.Down)
			f.SleepUntil(14_999)
			outcome(f, decision.Busy)
			f.SleepUntil(15_000)
			outcome(f, map[bool]decision.Outcome{false: decision.Refused, true: decision.Busy}[inMemory]) // memory dies with its node
		}},
		"one that has left its window hides no other": {byStatus, append(per(2, 60_000), per(100, 24*hour)...), func(f *fleet, _ bool) {
			f.runs(f.a)
			f.SleepUntil(180_000)
			f.send(f.b, 1).SettleMatch(1)
			f.send(f.b, 1).SettleMatch(1)
			standing(f, 2, hour)
		}},
		"a reset forgets it": {byStatus, per(1, 60_000), func(f *fleet, _ bool) {
			f.runs(f.a)
			if err := f.b.Reset(f.Key, f.Limits); err != nil {
				f.Fatal(err)
			}
			time.Sleep(inflight.Heartbeat)
			synctest.Wait()
			f.send(f.b, 1).SettleMatch(1)
			standing(f, 1, hour)
		}},
	}
	for _, name := range allStores {
		s := startUnlessAlone(t, name)
		for title, story := range stories {
			for _, algorithm := range bothAlgorithms {
				t.Run(name+"/"+title+"/"+algorithm.String(), func(t *testing.T) {
					inFleetOf(t, s, story.policy, algorithm, story.rates, func(f *fleet) {
						if s == nil {
							f.b = f.a
						}
						story.tell(f, s == nil)
					})
				})
			}
		}
	}
}

func TestHeartbeatsAroundAnOutage(t *testing.T) {
	tellOfQueues(t, []string{"redis"}, map[string]queueStory{
		"a long one leaves pending charges pending": {Policy{LateCosts: true, Bans: []int64{hour}}, per(2, 60_000), func(w *waitingRoom) {
			first, second := w.runs(w.a), w.runs(w.a)
			w.a.Over(fleettest.Down)
			time.Sleep(2 * inflight.Life)
			w.b.OutageEnded.Store(new(time.Now()))
			if d := w.send(w.b, 1); d.Outcome != decision.Busy || d.Banned() {
				w.Errorf("before the records are written again: %+v", d.Decision)
			}
			// Only one request's heartbeat gets through.
			var id atomic.Uint64
			w.a.OverEach(func(op *store.Op) fleettest.Network {
				return map[bool]fleettest.Network{false: fleettest.Down}[id.CompareAndSwap(0, op.Tracking.ID) || id.Load() == op.Tracking.ID]
			})
			time.Sleep(time.Second)
			expect(w.T, w.send(w.b, 1), decision.Busy, 1000)
			first.Close()
			second.Close()
			if d := w.send(w.b, 1); !d.BanBegan {
				w.Errorf("once they count as settled: %+v", d.Decision)
			}
		}},
	})
}

func TestAFailedHeartbeatIsSoonTriedAgain(t *testing.T) {
	tellOfQueues(t, []string{"redis"}, map[string]queueStory{"": {Policy{LateCosts: true}, per(1, 60_000), func(w *waitingRoom) {
		w.runs(w.a)
		w.a.Over(fleettest.Down)
		time.Sleep(inflight.Life + time.Millisecond)
		w.a.Over(fleettest.Network{})
		expect(w.T, w.send(w.c, 1), decision.Refused, 44_999)
		time.Sleep(inflight.RetryAfter)
		expect(w.T, w.send(w.b, 1), decision.Busy, 1000)
	}}})
}
