package telemetry

import (
	"fmt"
	"net/netip"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

type fixture struct {
	*Reporter
	now              int64
	logs             *observer.ObservedLogs
	allowed, refused decision.Decision // of 1 a minute
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{now: 1_744_934_400_000}
	core, logs := observer.New(zap.InfoLevel)
	f.logs = logs
	f.Reporter = NewReporter(NewHistory("z"), Output{zap.New(core), func(string, map[string]any) {}}, Gauges{}, []int64{60_000}, func() int64 { return f.now })
	t.Cleanup(f.Close)

	state := limiter.NewState(func() int64 { return 1 })
	request := &limiter.Request{Cost: 1, Limits: &store.Limits{MaxEntries: 1, Windows: []algorithms.Window{{Limit: 1, Size: 60_000}}}}
	l := limiter.New(limiter.Policy{MaxBytes: 1 << 20}, state, nil, nil, limiter.Hooks{})
	f.allowed, _ = l.Take(t.Context(), request)
	f.refused, _ = l.Take(t.Context(), request)
	return f
}

func noAddress() netip.Addr { return netip.Addr{} }

func keyNumber(n int) *key.Key {
	return &key.Key{Digest: store.Key{1, byte(n), byte(n >> 8), byte(n >> 16)}}
}

func (f *fixture) refuse(n int) { f.Decided(Refused, &f.refused, keyNumber(n), noAddress) }

func TestReportingAllocatesNothing(t *testing.T) {
	f, k := newFixture(t), keyNumber(1)
	if allocations := testing.AllocsPerRun(100, func() {
		f.Decided(Allowed, &f.allowed, k, noAddress)
		f.Decided(Refused, &f.refused, k, noAddress)
		f.history.StoreAnswered(1, nil)
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestTopHoldsUpUnderAFloodOfDistinctKeys(t *testing.T) {
	f := newFixture(t)
	for n := 10; n < 300_000; n++ {
		f.now += int64(n % 2)
		f.refuse(n)
		for leader := 1; leader <= 3; leader++ {
			if n > 100_000 && n%(100*leader) == 0 { // they arrive when the table is full
				f.refuse(leader)
			}
		}
	}
	for i, got := range f.Top(3) {
		if exact := int64(2000 / (i + 1)); got.Key != *keyNumber(i + 1) || got.Refusals > exact || got.Refusals < exact*9/10 {
			t.Errorf("place %d is %+v; want key %d with about %d", i+1, got, i+1, exact)
		}
	}
	if f.now += 2 * topPeriod; len(f.Top(3)) != 0 {
		t.Errorf("ten minutes later: %+v", f.Top(3))
	}
}

func TestLinesMarkEpisodesAndAreBounded(t *testing.T) {
	f := newFixture(t)
	expect := func(want int) {
		t.Helper()
		if got := len(f.logs.TakeAll()); got != want {
			t.Errorf("%d lines; want %d", got, want)
		}
	}
	for range 100 {
		f.now += 60_000 + quietPeriod - 1
		f.refuse(0)
	}
	expect(1)
	f.now += 60_000 + quietPeriod
	f.refuse(0)
	expect(1)

	for n := 1; n <= 100; n++ {
		f.refuse(n)
	}
	expect(usualLineRate.burst - 1)
	f.now += 1000
	f.refuse(1)
	f.refuse(100) // left out before, so it is its turn
	f.refuse(99)
	expect(1)
	f.Close()
	if totals := fmt.Sprint(f.logs.All()[0].ContextMap()); totals != "map[count:92 zone:z]" {
		t.Errorf("the totals are %s", totals)
	}
}
