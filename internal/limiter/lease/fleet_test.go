package lease

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

const hour = fleettest.Hour

var (
	bothAlgorithms = []algorithms.Algorithm{algorithms.Log, algorithms.Counter}
	per            = fleettest.Per
)

func TestMain(m *testing.M) { testserver.Main(m) }

// member is a node that takes leases, with on_error deny.
type member struct {
	*Pool
	*fleettest.Link
	limits *store.Limits
}

func (m *member) bytes() int64 { return m.remote.Fallback.Table.Stats().Bytes }

func (m *member) holds(key store.Key) int64 {
	shard := m.leases.Lock(key)
	defer shard.Unlock()
	if l := shard.Get(key); l != nil {
		return l.held
	}
	return 0
}

// fleet is three nodes that share one key, on synctest's clock.
type fleet struct {
	*fleettest.Story
	a, b, c *member
}

func inFleet(t *testing.T, s *fleettest.Store, algorithm algorithms.Algorithm, rates []algorithms.Window, test func(f *fleet)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{Story: fleettest.NewStory(t, s, store.Limits{Algorithm: algorithm, NoBans: true}, rates)}
		join := func(skew time.Duration) *member {
			clock, link := fleettest.Clock(skew), &fleettest.Link{Store: s}
			table := memory.NewTable(clock)
			remote := backend.NewRemote(link, backend.NewState(&table.Budget, clock), memory.Store{Table: table, MaxBytes: 1 << 20}, backend.Options{OnError: backend.OnErrorDeny})
			return &member{NewPool(remote, NewBudgets(&table.Budget), clock), link, f.Limits}
		}
		f.a, f.b, f.c = join(fleettest.Skews[0]), join(fleettest.Skews[1]), join(fleettest.Skews[2])
		test(f)
		for _, m := range f.members() {
			m.Close()
			m.remote.Close()
		}
		time.Sleep(time.Minute)
		for _, m := range f.members() {
			if bytes := m.leases.Budget.Used() + m.estimates.Budget.Used(); bytes != 0 {
				t.Errorf("a closed node keeps %d bytes for leases", bytes)
			}
		}
	})
}

func (f *fleet) members() []*member { return []*member{f.a, f.b, f.c} }

// ticket is a take's answer, and what its refund needs.
type ticket struct {
	decision.Decision
	block   *Block
	charged backend.Backend
	op      store.Op
	receipt store.Receipt
}

func (f *fleet) send(m *member, cost int64) ticket {
	c := backend.NewCall(store.Op{Key: f.Key, Limits: m.limits, Cost: max(1, cost), Amount: cost})
	defer c.Free()
	d, block := m.Take(c)
	return ticket{d, block, m.remote, c.Op, *c.Result.Receipt()}
}

func (t ticket) refund() (d decision.Decision) {
	receipt := &t.receipt
	if t.block != nil && t.op.Amount > 0 {
		d, _, receipt = t.block.Refund(t.op.Amount)
	}
	if receipt != nil && t.op.Amount > 0 {
		_ = t.charged.Correct(&store.Op{Kind: store.Settle, Key: t.op.Key, Limits: t.op.Limits, Cost: 1, Amount: -t.op.Amount, Receipt: receipt}, new(store.Result))
	}
	return d
}

func (f *fleet) passes(m *member, want, sent int) ticket {
	f.Helper()
	return ticket{Decision: f.Passes(want, sent, func() decision.Decision { return f.send(m, 1).Decision })}
}

// arrivals yields until the given time has passed, after random pauses of the given mean.
func arrivals(random *rand.Rand, pause, lasting time.Duration) func(yield func() bool) {
	return func(yield func() bool) {
		for end := time.Now().Add(lasting); time.Now().Before(end) && yield(); {
			time.Sleep(time.Duration(random.ExpFloat64() * float64(pause)))
		}
	}
}
