package lease

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/keymap"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

type leaseStory struct {
	rates []algorithms.Window
	tell  func(f *fleet)
}

// tellWithLeases tells each story with both algorithms, in the named stores.
func tellWithLeases(t *testing.T, stores []string, stories map[string]leaseStory) {
	for _, name := range stores {
		t.Run(name, func(t *testing.T) {
			s := fleettest.Start(t, name)
			for title, story := range stories {
				for _, algorithm := range bothAlgorithms {
					t.Run(title+"/"+algorithm.String(), func(t *testing.T) { inFleet(t, s, algorithm, story.rates, story.tell) })
				}
			}
		})
	}
}

// getsLease makes the key busy on a node. Its three requests bring a lease of 24.
func (f *fleet) getsLease(m *member) {
	f.Helper()
	f.passes(m, 3, 3)
	synctest.Wait()
	if held := m.holds(f.Key); held != 24 {
		f.Fatalf("the node holds %d", held)
	}
}

func (f *fleet) comesFrom(t ticket, source decision.Source, remaining int64) {
	f.Helper()
	if t.Outcome != decision.Allowed || t.Source != source || t.Remaining() != remaining {
		f.Errorf("at %s, got %+v; want source %d and %d remaining", time.Since(f.Began), t.Decision, source, remaining)
	}
}

var far = fleettest.Far

func TestLeasesInEveryStore(t *testing.T) {
	t.Parallel()
	tellWithLeases(t, []string{"redis", "postgres"}, map[string]leaseStory{
		"what a burst leaves goes back, and another node gets exactly that": {per(1000, hour), func(f *fleet) {
			f.a.Over(far)
			f.passes(f.a, 900, 900)
			time.Sleep(2 * time.Second)
			f.HasUsed(900)
			f.passes(f.b, 100, 120)
			if calls := f.a.Calls.Load(); calls > 30 {
				f.Errorf("the burst made %d calls", calls)
			}
		}},
		"one node counts down exactly": {append(per(300, 60_000), per(400, hour)...), func(f *fleet) {
			for i := range int64(300) {
				if t := f.send(f.a, 1); t.Outcome != decision.Allowed || t.Status(0).Remaining != 299-i || t.Status(1).Remaining != 399-i {
					f.Fatalf("request %d got %+v", i+1, t.Decision)
				}
			}
			f.passes(f.a, 0, 1)
		}},
		"requests that come all at once get the whole limit": {per(1000, hour), func(f *fleet) {
			f.a.Over(far)
			var passed atomic.Int64
			var requests sync.WaitGroup
			for i := range 1000 {
				requests.Go(func() {
					time.Sleep(time.Duration(i) * 50 * time.Microsecond)
					if f.send(f.a, 1).Outcome == decision.Allowed {
						passed.Add(1)
					}
				})
			}
			requests.Wait()
			if passed.Load() != 1000 || f.a.Leases.Load() == 0 {
				f.Errorf("%d passed, with %d leases", passed.Load(), f.a.Leases.Load())
			}
			f.passes(f.a, 0, 1)
		}},
		"a refund is spent again": {per(100, hour), func(f *fleet) {
			f.getsLease(f.a)
			for range 50 {
				f.comesFrom(ticket{Decision: f.send(f.a, 2).refund()}, decision.FromLease, 97)
			}
			f.HasCalled(f.a.Link, 4)
			f.passes(f.a, 97, 100)
		}},
		"a refund goes to the store once its lease is over": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			renewed, ended := f.send(f.a, 1), f.send(f.a, 2)
			f.passes(f.a, 30, 30)
			before := f.Used()
			renewed.refund()
			f.HasUsed(before - 1)
			time.Sleep(2 * time.Second)
			ended.refund()
			f.HasUsed(33)
		}},
		"a cost that fits only with the lease passes": {per(100, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.comesFrom(f.send(f.a, 1), decision.FromLease, 96)
			f.comesFrom(f.send(f.a, 96), decision.FromStore, 0)
		}},
		"the store's answers leave out the node's own lease": {per(100, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.comesFrom(f.send(f.a, 70), decision.FromStore, 27)
			if t := f.send(f.a, 50); t.Outcome != decision.Refused || t.Remaining() != 27 {
				f.Errorf("got %+v", t.Decision)
			}
		}},
		"a burst that the first lease overlaps counts once": {per(1000, hour), func(f *fleet) {
			f.a.Over(far)
			var requests sync.WaitGroup
			for i := range 500 {
				requests.Go(func() {
					time.Sleep(time.Duration(i) * time.Microsecond)
					f.send(f.a, 1)
				})
			}
			requests.Wait()
			time.Sleep(50 * time.Millisecond)
			f.comesFrom(f.send(f.a, 1), decision.FromLease, 499)
		}},
		"a lease serves only its own rates": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			smaller := *f.Limits
			smaller.Windows, f.a.limits = per(5, hour), &smaller
			f.passes(f.a, 2, 4)
			f.HasUsed(5)
		}},
		"closing gives back what is held": {per(1000, hour), func(f *fleet) {
			f.a.Over(far)
			f.passes(f.a, 3, 3) // the lease is still on its way
			f.a.Close()
			f.HasUsed(3)
			f.comesFrom(f.passes(f.a, 10, 10), decision.FromStore, 987)
		}},
	})
}

func TestWhenLeasesAreTaken(t *testing.T) {
	neverLeases := func(rates []algorithms.Window, network fleettest.Network, pause time.Duration, passes int) leaseStory {
		return leaseStory{rates, func(f *fleet) {
			f.a.Over(network)
			for range passes {
				f.passes(f.a, 1, 1)
				time.Sleep(pause)
			}
			f.HasCalled(f.a.Link, int64(passes))
		}}
	}
	tellWithLeases(t, []string{"memory"}, map[string]leaseStory{
		"not for a quiet key":                 neverLeases(per(1000, hour), fleettest.Network{}, 501*time.Millisecond, 20),
		"not under a small limit":             neverLeases(per(10, hour), fleettest.Network{}, 0, 10),
		"not for a life under two trips":      neverLeases(per(1000, 2900), far, 0, 20),
		"not for a window that is very short": neverLeases(per(1000, 10), fleettest.Network{}, 0, 20),
		"not near the limit": {per(1000, 60_000), func(f *fleet) {
			f.send(f.b, 935)
			f.passes(f.a, 65, 65)
			f.HasCalled(f.a.Link, 65)
		}},
		"ahead of time, so that a steady key never waits": {per(1e6, hour), func(f *fleet) {
			f.a.Over(far)
			f.passes(f.a, 4, 4)
			for i := range int64(1000) {
				time.Sleep(10 * time.Millisecond)
				f.comesFrom(f.send(f.a, 1), decision.FromLease, 1e6-5-i)
			}
			if calls := f.a.Calls.Load(); calls > 17 {
				f.Errorf("ten seconds took %d calls", calls)
			}
		}},
		"no larger for a flood that is all given back": {per(1000, hour), func(f *fleet) {
			for range 3000 {
				f.send(f.a, 1).refund()
				f.send(f.a, 0)
				time.Sleep(time.Millisecond)
				if used := f.Used(); used > 24 {
					f.Fatalf("the store counts %d", used)
				}
			}
		}},
		"and a request does not wait for one that is too small for it": {per(1e6, hour), func(f *fleet) {
			f.a.Over(far)
			f.passes(f.a, 3, 3)
			time.Sleep(time.Millisecond)
			f.comesFrom(f.send(f.a, 500), decision.FromStore, 1e6-503)
			if took := time.Since(f.Began); took != time.Millisecond+4*(far.There+far.Back) {
				f.Errorf("it took %s", took)
			}
		}},
		"timed from the question, however late the answer": {per(1000, hour), func(f *fleet) {
			f.a.OverEach(func(op *store.Op) (p fleettest.Network) {
				if op.Kind == store.Lease {
					p.Back = time.Second
				}
				return p
			})
			f.passes(f.a, 3, 3)
			if t := f.send(f.a, 1); t.Source != decision.FromStore {
				f.Errorf("got %+v", t.Decision)
			}
			f.HasUsed(4)
		}},
	})
}

func TestALeaseFromItsFirstRequestToItsExpiry(t *testing.T) {
	inFleet(t, fleettest.Start(t, "memory"), algorithms.Log, per(1000, 60_000), func(f *fleet) {
		var sent int64
		for _, moment := range []struct{ millis, requests, held, used int64 }{
			{200, 3, 24, 27}, {1100, 12, 15, 27}, {1150, 12, 20, 32}, {1500, 16, 16, 32}, {2099, 16, 16, 32}, {2100, 16, 0, 16},
			{61_199, 16, 0, 13}, {61_200, 16, 0, 4},
		} {
			for ; sent < moment.requests; sent++ {
				f.SleepUntil(100 * sent)
				if t := f.send(f.a, 1); t.Remaining() != 999-sent {
					f.Errorf("request %d got %+v", sent+1, t.Decision)
				}
			}
			f.SleepUntil(moment.millis)
			f.HasUsed(moment.used)
			if held := f.a.holds(f.Key); held != moment.held {
				f.Errorf("at %d ms the node holds %d; want %d", moment.millis, held, moment.held)
			}
		}
	})
}

func TestACountersLeaseEndsWithItsBucket(t *testing.T) {
	inFleet(t, fleettest.Start(t, "memory"), algorithms.Counter, per(1000, 60_000), func(f *fleet) {
		time.Sleep(59_700 * time.Millisecond)
		f.getsLease(f.b)
		time.Sleep(299 * time.Millisecond)
		f.comesFrom(f.send(f.b, 1), decision.FromLease, 996)
		f.b.Over(far)
		time.Sleep(time.Millisecond)
		f.comesFrom(f.send(f.b, 1), decision.FromAwaitedLease, 995)
	})
}

func TestLeasesWhenTheStoreFails(t *testing.T) {
	tellWithLeases(t, []string{"memory"}, map[string]leaseStory{
		"what is held is still spent, and the rest goes back afterwards": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.a.Over(fleettest.Down)
			f.passes(f.a, 10, 10)
			time.Sleep(time.Second)
			if t := f.send(f.a, 1); t.Outcome != decision.Unavailable {
				f.Errorf("got %+v", t.Decision)
			}
			time.Sleep(time.Minute)
			f.a.Over(fleettest.Network{})
			time.Sleep(time.Second)
			f.HasUsed(13)
		}},
		"a renewal that was never sent loses nothing": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.a.Over(fleettest.Network{Unsent: shared.Unsent{Cause: shared.ErrBusy}})
			f.passes(f.a, 20, 20)
			time.Sleep(5 * time.Second)
			f.a.Over(fleettest.Network{})
			time.Sleep(2 * time.Second)
			f.HasUsed(23)
		}},
		"leases whose answers are lost go back": {per(1000, hour), func(f *fleet) {
			f.a.OverEach(func(op *store.Op) (p fleettest.Network) {
				if op.Kind == store.Lease {
					p.Lost = fleettest.ErrLost
				}
				return p
			})
			for range 150 {
				f.passes(f.a, 1, 1)
				time.Sleep(100 * time.Millisecond)
			}
			time.Sleep(time.Second)
			f.HasUsed(150)
		}},
		"a renewal whose answer is lost goes back, and takes nothing from others": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.passes(f.b, 2, 2)
			f.a.Over(fleettest.Network{Back: time.Millisecond, Lost: fleettest.ErrLost})
			f.passes(f.a, 18, 18)
			during := f.send(f.a, 1)
			time.Sleep(time.Millisecond)
			f.a.Over(fleettest.Network{})
			time.Sleep(2 * time.Second)
			during.refund()
			f.HasUsed(3 + 2 + 18)
		}},
		"a request that has waited for a failed lease does not wait again": {per(1000, hour), func(f *fleet) {
			f.a.remote.OnError = backend.OnErrorLocal
			f.getsLease(f.a)
			f.a.Over(fleettest.Network{Back: 250 * time.Millisecond, Lost: fleettest.ErrLost})
			f.comesFrom(f.passes(f.a, 25, 25), decision.FromFallback, 1000-3-25)
			if took := time.Since(f.Began); took != 250*time.Millisecond {
				f.Errorf("it took %s", took)
			}
		}},
		"a store that hangs holds up no reload for long": {per(1000, hour), func(f *fleet) {
			f.getsLease(f.a)
			f.a.Over(fleettest.Network{There: 30 * time.Second})
			f.a.Close()
			if took := time.Since(f.Began); took != closeWithin {
				f.Errorf("it took %s", took)
			}
		}},
	})
}

func TestLeasesStayWithinMaxSize(t *testing.T) {
	inFleet(t, fleettest.Start(t, "memory"), algorithms.Log, per(1000, hour), func(f *fleet) {
		const keys = 3000
		f.a.remote.Fallback.MaxBytes = 64 << 10
		for round := range 3 {
			for i := range keys {
				copy(f.Key[:], fmt.Sprintf("%4d", keys*round+i))
				f.passes(f.a, 3, 3)
			}
			synctest.Wait()
			if bytes := f.a.bytes(); bytes < f.a.remote.Fallback.MaxBytes/8 || bytes > f.a.remote.Fallback.MaxBytes/3 {
				f.Errorf("%d bytes are counted", bytes)
			}
			time.Sleep(2 * time.Second)
			synctest.Wait()
			if bytes := f.a.bytes(); bytes != 0 {
				f.Errorf("%d bytes are left after a pause", bytes)
			}
		}
	})
}

func TestLeasesThatFallDueTogetherDoNotFloodTheStore(t *testing.T) {
	t.Parallel()
	inFleet(t, fleettest.Start(t, "memory"), algorithms.Counter, per(1000, hour), func(f *fleet) {
		f.a.remote.Fallback.MaxBytes = 1 << 30
		for i := range 4 * maxCalls {
			copy(f.Key[:], fmt.Sprintf("%4d", i))
			f.getsLease(f.a)
		}
		f.a.Over(far)
		var most int64
		for range 2000 {
			time.Sleep(time.Millisecond)
			most = max(most, f.a.calls.Load())
		}
		// Timers that fire at the same moment can each see room for one more, a shard at a time.
		if most < maxCalls || most >= maxCalls+keymap.Shards || f.a.leases.Budget.Used() > 0 {
			f.Errorf("%d calls were under way at once, and %d bytes are left", most, f.a.leases.Budget.Used())
		}
	})
}

func TestSpendingALeaseAllocatesNothing(t *testing.T) {
	inFleet(t, fleettest.Start(t, "memory"), algorithms.Log, per(1e6, hour), func(f *fleet) {
		f.getsLease(f.a)
		if allocations := testing.AllocsPerRun(10, func() { f.send(f.a, 1) }); allocations != 0 {
			f.Errorf("%v allocations", allocations)
		}
	})
}

func TestALeaseEndsWithItsCalendarPeriod(t *testing.T) {
	for _, name := range []string{"redis", "postgres"} {
		t.Run(name, func(t *testing.T) {
			const midnight = 60_000
			s := fleettest.Start(t, name)
			s.Ahead = 24*time.Hour - midnight*time.Millisecond
			inFleet(t, s, algorithms.Log, per(1000, calendar.Day), func(f *fleet) {
				f.SleepUntil(midnight - 100)
				f.getsLease(f.b)
				f.SleepUntil(midnight - 1)
				if source := f.send(f.b, 1).Source; source != decision.FromLease {
					f.Errorf("the day's last request was served from %d", source)
				}
				f.SleepUntil(midnight)
				f.passes(f.b, 1000, 1001)
				f.HasUsed(1000)
			})
		})
	}
}
