package telemetry

import (
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

const (
	// These stand in for a window's size: where a ban is what refuses, and for the sizes
	// that have no counter of their own.
	banSize, otherSize = 0, -1

	// maxLateCounters bounds the refusal counters for window sizes that are not in the config.
	maxLateCounters = 40
)

// Reporter reports on one zone for one config.
type Reporter struct {
	history *History
	out     Output
	gauges  Gauges
	clock   func() int64

	// refusals are by window size. The map is replaced when it grows, up to maxCounters.
	refusals    atomic.Pointer[map[int64]prometheus.Counter]
	growing     sync.Mutex
	maxCounters int

	refusalLines, banLines *throttle
}

// NewReporter returns a reporter that adds to history. sizes are all the window
// sizes that the zone's plans have. Close it when the config is unloaded.
func NewReporter(history *History, out Output, gauges Gauges, sizes []int64, clock func() int64) *Reporter {
	r := &Reporter{history: history, out: out, gauges: gauges, clock: clock, maxCounters: len(sizes) + maxLateCounters}
	refusals := map[int64]prometheus.Counter{}
	for _, size := range append([]int64{banSize}, sizes...) {
		refusals[size] = history.refusalsBy(windowName(size))
	}
	r.refusals.Store(&refusals)
	name := zap.String("zone", history.zone)
	r.refusalLines = newThrottle(out.Logger, clock, usualLineRate, "refusals not logged", name)
	r.banLines = newThrottle(out.Logger, clock, banLineRate, "bans not logged", name)
	return r
}

func windowName(size int64) string {
	switch size {
	case banSize:
		return "ban"
	case otherSize:
		return "other"
	}
	return rate.FormatSize(size)
}

func (r *Reporter) refusalsBy(size int64) prometheus.Counter {
	if counter := (*r.refusals.Load())[size]; counter != nil {
		return counter
	}
	r.growing.Lock()
	defer r.growing.Unlock()
	refusals := *r.refusals.Load()
	if refusals[size] == nil && len(refusals) >= r.maxCounters {
		size = otherSize
	}
	if refusals[size] == nil {
		refusals = maps.Clone(refusals)
		refusals[size] = r.history.refusalsBy(windowName(size))
		r.refusals.Store(&refusals)
	}
	return refusals[size]
}

// Close logs the totals of what was left out.
func (r *Reporter) Close() {
	r.refusalLines.flush()
	r.banLines.flush()
}

// Decided reports a decision. Only if it logs does it allocate, or ask for the client's address.
func (r *Reporter) Decided(v Verdict, d *decision.Decision, k *key.Key, client func() netip.Addr) {
	r.history.decisions[v].Inc()
	if d.Waited > 0 {
		r.history.waits.Observe(float64(d.Waited) / 1000)
	}
	switch d.Source {
	case decision.FromFallback:
		r.history.fallbacks.Inc()
	case decision.FromLease:
		r.history.leased.Inc()
	case decision.FromAwaitedLease:
		r.history.leasedAfterWait.Inc()
	}
	if d.Rates() == 0 && !d.Banned() {
		return
	}
	if v == Allowed {
		for i, w := range d.Limits.Windows {
			if d.Status(i).Remaining*20 <= w.Limit {
				r.history.nearMisses.Inc()
				break
			}
		}
		return
	}

	size := int64(banSize)
	if !d.Banned() || d.BanBegan {
		size = d.Cause().Size
	}
	r.refusalsBy(size).Inc()
	// A busy key is over no window's limit, and a line could get it firewalled.
	switch {
	case d.LacksSlot():
		r.history.top.record(k, size, d.Wait(), r.clock(), nil)
	case d.Outcome != decision.Busy && r.history.top.record(k, size, d.Wait(), r.clock(), r.refusalLines):
		message, event := "key refused", "refused"
		if v == WouldRefuse {
			message, event = "key would be refused", "would_refuse"
		}
		r.out.announce(zap.InfoLevel, message, event, r.describe(d, k, client(), size)...)
	}
}

// Banned reports that a decision began a ban.
func (r *Reporter) Banned(observing bool, d *decision.Decision, k *key.Key, client netip.Addr) {
	r.history.bans.Inc()
	if r.banLines.allow() {
		message, event := "key banned", "banned"
		if observing {
			message, event = "key would be banned", "would_ban"
		}
		r.out.announce(zap.InfoLevel, message, event, r.describe(d, k, client, d.Cause().Size)...)
	}
}

// describe puts the client's address before the key, the only field that a
// client can shape, so that a reader of the line can trust what precedes it.
func (r *Reporter) describe(d *decision.Decision, k *key.Key, client netip.Addr, size int64) []zap.Field {
	address := ""
	if client.IsValid() {
		address = client.String()
	}
	fields := []zap.Field{
		zap.String("zone", r.history.zone), zap.String("client_ip", address),
		zap.String("key", k.String()), zap.String("window", windowName(size)),
	}
	if d.Wait() != algorithms.Never {
		fields = append(fields, zap.Int64("wait", headers.Seconds(d.Wait())))
	}
	return fields
}

// Top returns at most n of the keys that this node has refused most lately.
func (r *Reporter) Top(n int) []TopKey { return r.history.top.list(n, r.clock()) }
