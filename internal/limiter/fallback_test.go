package limiter

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/testserver"
)

// outage is a node whose key 1 has had its 2 a minute, 5 s ago.
type outage struct {
	*node
	*testing.T
	server *testserver.Redis
	clock  *atomic.Int64
	first  ticket
}

func (o *outage) ask(cost int64, limits *store.Limits) ticket {
	return o.node.ask(context.Background(), Request{Key: store.Key{1}, Limits: limits, Cost: cost, Refundable: true})
}

// begin stops the store, once what it has said is no longer fresh.
func (o *outage) begin() {
	o.server.Kill()
	o.clock.Add(5000)
}

// withLimit is the zone's limits as another config or plan has them.
func (o *outage) withLimit(limit int64) *store.Limits {
	other := *o.limits
	other.Windows = []algorithms.Window{{Limit: limit, Size: 60_000}}
	return &other
}

func TestTheFallbackKnowsTheStoresLastRefusal(t *testing.T) {
	for name, c := range map[string]struct {
		Policy
		story func(o *outage)
	}{
		"until its wait ends": {Policy{}, func(o *outage) {
			expect(o.T, o.take(1), decision.Refused, 55_000)
			o.begin()
			expect(o.T, o.take(1), decision.Refused, 50_000)
			o.clock.Add(49_999)
			expect(o.T, o.take(1), decision.Refused, 1)
			o.clock.Add(1)
			expect(o.T, o.take(1), decision.Allowed, 0)
		}},
		"for equal rates and at least that cost": {Policy{}, func(o *outage) {
			expect(o.T, o.ask(2, o.withLimit(3)), decision.Refused, 55_000)
			o.begin()
			expect(o.T, o.ask(3, o.withLimit(3)), decision.Refused, 50_000)
			expect(o.T, o.ask(4, o.withLimit(3)), decision.Refused, algorithms.Never)
			expect(o.T, o.ask(1, o.withLimit(3)), decision.Allowed, 0)
			expect(o.T, o.ask(2, o.withLimit(9)), decision.Allowed, 0)
		}},
		"asking for more does not have it forgotten": {Policy{}, func(o *outage) {
			o.take(1)
			expect(o.T, o.ask(2, o.limits), decision.Refused, 55_000)
			expect(o.T, o.ask(3, o.limits), decision.Refused, algorithms.Never)
			o.begin()
			expect(o.T, o.take(1), decision.Refused, 50_000)
		}},
		"a ban that the store has yet to take holds": {Policy{Bans: []int64{hour}}, func(o *outage) {
			o.server.Do("acl", "setuser", "default", "-set", "-setrange")
			expect(o.T, o.take(1), decision.Refused, 55_000)
			o.begin()
			expect(o.T, o.take(1), decision.Refused, hour-5000)
		}},
		"a ban holds for any rates, unless the zone has no bans any more": {Policy{Bans: []int64{hour}}, func(o *outage) {
			expect(o.T, o.take(1), decision.Refused, hour)
			o.begin()
			o.first.Settle(0)
			expect(o.T, o.take(1), decision.Refused, hour-5000)
			expect(o.T, o.ask(1, o.withLimit(9)), decision.Refused, hour-5000)
			lenient := o.withLimit(2)
			lenient.NoBans = true
			expect(o.T, o.ask(1, lenient), decision.Allowed, 0)
			o.clock.Add(hour - 5000)
			expect(o.T, o.take(1), decision.Allowed, 0)
		}},
		"a refund ends a refusal": {Policy{}, func(o *outage) {
			o.take(1)
			o.first.Settle(0)
			o.begin()
			expect(o.T, o.take(1), decision.Allowed, 0)
		}},
		"but not a ban": {Policy{Bans: []int64{hour}}, func(o *outage) {
			o.take(1)
			o.first.Settle(0)
			o.begin()
			expect(o.T, o.take(1), decision.Refused, hour-5000)
		}},
		"nor does a refund that failed, or a late cost": {Policy{}, func(o *outage) {
			late := o.ask(1, o.withLimit(3))
			o.take(1)
			late.Settle(2)
			o.begin()
			o.first.Settle(0)
			expect(o.T, o.take(1), decision.Refused, 50_000)
		}},
		"a reset ends a ban, though it reaches only this node": {Policy{Bans: []int64{hour}}, func(o *outage) {
			o.take(1)
			o.begin()
			if o.Reset(store.Key{1}, o.limits) == nil {
				o.Error("the reset reached a dead store")
			}
			expect(o.T, o.take(1), decision.Allowed, 0)
		}},
		"so does a later admission": {Policy{Bans: []int64{hour}}, func(o *outage) {
			o.take(1)
			o.server.Do("flushall")
			expect(o.T, o.take(1), decision.Allowed, 0)
			o.begin()
			expect(o.T, o.take(1), decision.Allowed, 0)
		}},
		"attempts go on counting": {Policy{Count: CountAttempts}, func(o *outage) {
			expect(o.T, o.take(1), decision.Refused, 55_000)
			o.begin()
			expect(o.T, o.take(1), decision.Refused, 50_000)
			expect(o.T, o.take(1), decision.Refused, 50_000)
			expect(o.T, o.take(1), decision.Refused, 60_000)
		}},
		"allow still passes all": {Policy{Bans: []int64{hour}, OnError: backend.OnErrorAllow}, func(o *outage) {
			o.take(1)
			o.begin()
			expect(o.T, o.take(1), decision.Unchecked, 0)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			o := &outage{T: t, server: testserver.StartRedis(t), clock: newClock()}
			o.node = newNode(t, c.Policy, o.clock, o.server, time.Minute)
			o.first = o.ask(1, o.limits)
			o.take(1)
			o.clock.Add(5000)
			c.story(o)
		})
	}
}

func TestRefusalsLiveWithinMaxSizeAndBansOutlastAFlood(t *testing.T) {
	const ceiling = 64 << 10
	server, clock := testserver.StartRedis(t), newClock()
	n := newNode(t, Policy{MaxBytes: ceiling}, clock, server, time.Minute)
	flood := func(first byte) {
		for key := range 2000 {
			for range 3 {
				n.Take(t.Context(), &Request{Key: store.Key{first, byte(key), byte(key >> 8)}, Limits: n.limits, Cost: 1})
			}
		}
	}
	n.Bans = []int64{61_000}
	for range 3 {
		n.take(1)
	}
	n.Bans = nil
	flood(2)
	if bytes := n.state.Table.Stats().Bytes; bytes > ceiling/4 || bytes < ceiling/5 {
		t.Errorf("refusals hold %d bytes under a ceiling of %d", bytes, ceiling)
	}

	server.Kill()
	clock.Add(2000)
	flood(3)
	expect(t, n.take(1), decision.Refused, 59_000)
	if bytes := n.state.Table.Stats().Bytes; bytes > ceiling {
		t.Errorf("with the fallback's keys they hold %d bytes", bytes)
	}

	clock.Add(60_000)
	if n.state.Sweep(); n.state.Table.Stats().Bytes != 0 {
		t.Errorf("in the end: %+v", n.state.Table.Stats())
	}
}
