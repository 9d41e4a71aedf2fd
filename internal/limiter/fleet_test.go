package limiter

import (
	"cmp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/fleettest"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/queue"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

var bothAlgorithms = []algorithms.Algorithm{algorithms.Log, algorithms.Counter}

func TestMain(m *testing.M) { testserver.Main(m) }

// member is a node whose way to the store a test controls.
type member struct {
	*node
	*fleettest.Link
}

// fleet is three nodes that share one key, on synctest's clock.
type fleet struct {
	*fleettest.Story
	a, b, c *member
}

// inFleetOf has on_error deny by default. With no store, each node counts in its own memory.
func inFleetOf(t *testing.T, s *fleettest.Store, policy Policy, algorithm algorithms.Algorithm, rates []algorithms.Window, test func(f *fleet)) {
	policy.OnError = cmp.Or(policy.OnError, backend.OnErrorDeny)
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{Story: fleettest.NewStory(t, s, store.Limits{Algorithm: algorithm, NoBans: !policy.HasBans()}, rates)}
		join := func(skew time.Duration) *member {
			m := &member{Link: &fleettest.Link{Store: s}}
			var link backend.SharedStore
			if s != nil {
				link = m.Link
			}
			m.node = nodeOver(policy, fleettest.Clock(skew), link)
			m.limits = f.Limits
			return m
		}
		f.a, f.b, f.c = join(fleettest.Skews[0]), join(fleettest.Skews[1]), join(fleettest.Skews[2])
		if s == nil {
			f.Counts = f.a.local
		}
		test(f)
		for _, m := range f.members() {
			m.Close()
		}
		time.Sleep(time.Minute)
		for _, m := range f.members() {
			if m.state.queues.Waiting()+m.state.queues.Keys() != 0 {
				t.Error("a queue outlived its requests")
			}
		}
	})
}

// keepsGuard gives the nodes the guard interval that waiters really have. Without it, times are round numbers.
func (f *fleet) keepsGuard() {
	for _, m := range f.members() {
		m.Guard = queue.DefaultGuard
	}
}

func (f *fleet) members() []*member { return []*member{f.a, f.b, f.c} }

func (f *fleet) send(m *member, cost int64) ticket {
	return m.ask(f.Context(), Request{Key: f.Key, Cost: cost, Refundable: m.refundable})
}

func (f *fleet) passes(m *member, want, sent int) ticket {
	f.Helper()
	return ticket{Decision: f.Passes(want, sent, func() decision.Decision { return f.send(m, 1).Decision })}
}

func millis(n int64) time.Duration { return time.Duration(n) * time.Millisecond }

func TestLeasesMeetResetsAndRefunds(t *testing.T) {
	for _, name := range []string{"redis", "postgres"} {
		s := fleettest.Start(t, name)
		for _, algorithm := range bothAlgorithms {
			inFleetOf(t, s, Policy{Lease: true}, algorithm, per(1000, hour), func(f *fleet) {
				comesFrom := func(d decision.Decision, source decision.Source, remaining int64) {
					f.Helper()
					if d.Outcome != decision.Allowed || d.Source != source || d.Remaining() != remaining {
						f.Errorf("%s, %s: got %+v; want source %d and %d remaining", name, algorithm, d, source, remaining)
					}
				}
				f.passes(f.a, 3, 3)
				f.HasUsed(27)
				f.a.refundable = true
				comesFrom(known(f.send(f.a, 2).Cancel()), decision.FromLease, 997)
				f.passes(f.b, 3, 3)
				f.HasUsed(54)

				// A reset holds at once on its node, and within a second on others.
				if err := f.a.Reset(f.Key, f.Limits); err != nil {
					f.Fatal(err)
				}
				comesFrom(f.send(f.a, 1).Decision, decision.FromStore, 999)
				time.Sleep(time.Second)
				comesFrom(f.send(f.b, 1).Decision, decision.FromStore, 998)
			})
		}
	}
}
