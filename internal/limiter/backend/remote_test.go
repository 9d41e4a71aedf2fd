package backend

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

func TestMain(m *testing.M) { testserver.Main(m) }

// node is a Remote whose key has 2 a minute, on a store 30 ms away.
type node struct {
	*fleettest.Story
	*Remote
	link *fleettest.Link
}

func inEveryStore(t *testing.T, stories map[string]func(n node)) {
	for _, name := range []string{"redis", "postgres"} {
		counts := fleettest.Start(t, name)
		for title, story := range stories {
			t.Run(name+"/"+title, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					n := node{Story: fleettest.NewStory(t, counts, store.Limits{}, fleettest.Per(2, 60_000)), link: &fleettest.Link{Store: counts}}
					table := memory.NewTable(fleettest.Clock(0))
					n.Remote = NewRemote(n.link, NewState(&table.Budget, fleettest.Clock(0)), memory.Store{Table: table, MaxBytes: 1 << 20}, Options{OnError: OnErrorLocal})
					n.link.Over(fleettest.Far)
					story(n)
					n.Close()

					time.Sleep(time.Hour)
					n.Sweep()
					if bytes := n.Cache.entries.Budget.Used(); bytes != 0 {
						t.Errorf("the cache keeps %d bytes for good", bytes)
					}
				})
			})
		}
	}
}

func (n node) take() decision.Decision {
	return n.Take(NewCall(store.Op{Key: n.Key, Limits: n.Limits, Cost: 1, Amount: 1}))
}

func (n node) peek(banned bool) (used int64) {
	d, err := n.Peek(n.Key, n.Limits, 1, banned)
	if err != nil {
		n.Error(err)
		return 0
	}
	return d.Status(0).Used
}

// flood has 200 clients each peek every 10 ms, for three seconds.
func (n node) flood(banned bool) (calls int64) {
	before, end := n.link.Calls.Load(), time.Now().Add(3*time.Second)
	var clients sync.WaitGroup
	for range 200 {
		clients.Go(func() {
			for time.Now().Before(end) {
				n.peek(banned)
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	clients.Wait()
	return n.link.Calls.Load() - before
}

func TestPeeks(t *testing.T) {
	t.Parallel()
	inEveryStore(t, map[string]func(n node){
		"a refused key's flood asks once a second": func(n node) {
			n.Passes(2, 2, n.take)
			if calls := n.flood(false); calls > 4 {
				n.Errorf("%d calls", calls)
			}
		},
		"so does that of a key which an operator has banned, until the ban is lifted": func(n node) {
			if calls := n.flood(true); calls > 4 {
				n.Errorf("%d calls", calls)
			}
			calls := n.link.Calls.Load()
			n.peek(false)
			n.HasCalled(n.link, calls+1)
		},
		"any other key's has one call under way at a time": func(n node) {
			if calls := n.flood(false); calls > 3000/30+2 {
				n.Errorf("%d calls", calls)
			}
		},
		"none shares a call that left before it came": func(n node) {
			n.link.Over(fleettest.Network{Back: time.Second})
			go n.peek(false)
			synctest.Wait()
			n.link.Over(fleettest.Network{})
			n.take()
			if used := n.peek(false); used != 1 {
				n.Errorf("%d used", used)
			}
		},
		"a reset on this node shows at once": func(n node) {
			n.Passes(2, 2, n.take)
			before := n.peek(false)
			if err := n.Reset(n.Key, n.Limits); err != nil || before != 2 || n.peek(false) != 0 {
				n.Errorf("%d used before the reset, and %d after; %v", before, n.peek(false), err)
			}
		},
	})
}

func TestOneKindOfRefusalNeverAnswersAnother(t *testing.T) {
	t.Parallel()
	inEveryStore(t, map[string]func(n node){
		"a peek's starts no take's, and neither displaces the other": func(n node) {
			n.Passes(2, 2, n.take)
			n.peek(false)
			n.Passes(0, 1, n.take)
			n.HasCalled(n.link, 4)
			for range 5 {
				n.peek(false)
				n.Passes(0, 1, n.take)
			}
			n.HasCalled(n.link, 5)
		},
		"a full queue's keeps the shortest wait, and binds no take": func(n node) {
			waiting := func(wait int64) decision.Decision {
				return decision.New(decision.Refused, n.Limits, func(int) algorithms.Status { return algorithms.Status{Wait: wait} })
			}
			for _, wait := range []int64{5000, 4000, 6000} {
				n.RememberOverflow(n.Key, 1, waiting(wait), 100)
			}
			n.Passes(1, 1, n.take)
			d, repeated := n.Overflow(n.Key, n.Limits, 1)
			_, forAnotherCost := n.Overflow(n.Key, n.Limits, 2)
			time.Sleep(70 * time.Millisecond)
			if _, later := n.Overflow(n.Key, n.Limits, 1); !repeated || d.Wait() != 3970 || forAnotherCost || later {
				n.Errorf("got %+v; for another cost %t, and later %t", d, forAnotherCost, later)
			}
		},
	})
}

func TestWhatBindsTheFallback(t *testing.T) {
	t.Parallel()
	inEveryStore(t, map[string]func(n node){
		"a refusal that a late cost has overtaken": func(n node) {
			n.Passes(2, 2, n.take)
			go func() {
				_ = n.Do(&store.Op{Kind: store.Settle, Key: n.Key, Limits: n.Limits, Cost: 1, Amount: 1}, new(store.Result))
			}()
			time.Sleep(time.Millisecond)
			n.Passes(0, 1, n.take)
			n.link.Over(fleettest.Down)
			n.Passes(0, 1, n.take)
		},
		"another node's ban, which any call has met": func(n node) {
			var result store.Result
			op := store.Op{Key: n.Key, Limits: n.Limits, Cost: 1, Amount: 1}
			err := n.Counts.Do(&op, &result)
			op.Kind, op.Amount, op.Receipt = store.Ban, result.Now+60_000, result.Receipt()
			if err := errors.Join(err, n.Counts.Do(&op, &result), n.Do(&store.Op{Key: n.Key, Limits: n.Limits, Cost: 1}, &result)); err != nil {
				n.Fatal(err)
			}
			n.link.Over(fleettest.Down)
			n.Passes(0, 1, n.take)
		},
	})
}

func TestAFullCacheStillAnswersANewFlood(t *testing.T) {
	t.Parallel()
	inEveryStore(t, map[string]func(n node){"": func(n node) {
		n.Fallback.MaxBytes, n.Limits.Windows[0].Limit = 4<<10, 0
		for key := range int64(50) {
			n.Key[3] = byte(key)
			n.Passes(0, 3, n.take)
			n.HasCalled(n.link, key+1)
		}
		if bytes := n.Cache.entries.Budget.Used(); bytes > 1<<10 {
			n.Errorf("the cache has %d bytes", bytes)
		}
	}})
}
