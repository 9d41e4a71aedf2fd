// Package telemetry tells operators what zones do: metrics, logs, events, and
// the keys that are refused most. Nothing in it grows with what clients send.
package telemetry

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/backend"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/visitor"
)

const prefix = "caddy_sliding_ratelimit_"

// Verdict is a decision as logs and metrics name it.
type Verdict uint8

// WouldRefuse is a refusal in observe mode.
const (
	Allowed Verdict = iota
	Refused
	WouldRefuse
)

var verdictNames = [...]string{"allowed", "refused", "would_refuse"}

func (v Verdict) String() string { return verdictNames[v] }

// History is what is known of a zone from one config to the next.
type History struct {
	zone string
	top  top

	decisions                           [len(verdictNames)]prometheus.Counter
	nearMisses, bans, errors, fallbacks prometheus.Counter
	leased, leasedAfterWait, losses     prometheus.Counter
	missingKeys                         prometheus.Counter
	reported, estimated                 prometheus.Counter
	visitors                            [len(visitor.ClassNames)][len(verdictNames)]atomic.Int64
	latency, waits                      prometheus.Histogram

	mu       sync.Mutex
	refusals map[string]prometheus.Counter // by window
}

// NewHistory returns the history of a zone that has seen nothing yet.
func NewHistory(zone string) *History {
	h := &History{zone: zone, refusals: map[string]prometheus.Counter{}}
	for d, name := range verdictNames {
		h.decisions[d] = h.counter("decisions_total", "Requests decided.", "decision", name)
	}
	h.nearMisses = h.counter("near_misses_total", "Requests allowed with at most 5% of a limit left.")
	h.bans = h.counter("bans_total", "Bans begun on this node.")
	h.missingKeys = h.counter("missing_keys_total", "Requests that lacked the zone's key.")
	h.errors = h.counter("store_errors_total", "Calls to the shared store that failed or gave way to a backlog.")
	h.fallbacks = h.counter("fallback_decisions_total", "Requests decided without the shared store.")
	h.losses = h.counter("store_losses_total", "Times that the shared store was found to have lost the zone's data.")
	const leasedHelp = "Requests admitted from a lease, by whether they had to wait for it."
	h.leased = h.counter("leased_decisions_total", leasedHelp, "waited", "false")
	h.leasedAfterWait = h.counter("leased_decisions_total", leasedHelp, "waited", "true")
	const meteredHelp = "Replies that cost_body has charged, by where their cost came from."
	h.reported = h.counter("metered_replies_total", meteredHelp, "usage", "reported")
	h.estimated = h.counter("metered_replies_total", meteredHelp, "usage", "estimated")
	h.latency = h.histogram("store_duration_seconds", "Time spent waiting for the shared store.",
		.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1)
	h.waits = h.histogram("wait_duration_seconds", "Time spent in a queue, by the requests that waited.",
		.01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 120, 300)
	return h
}

func (h *History) histogram(name, help string, buckets ...float64) prometheus.Histogram {
	return prometheus.NewHistogram(prometheus.HistogramOpts{Name: prefix + name, Help: help, ConstLabels: prometheus.Labels{"zone": h.zone}, Buckets: buckets})
}

func (h *History) counter(name, help string, labelAndValue ...string) prometheus.Counter {
	labels := prometheus.Labels{"zone": h.zone}
	if len(labelAndValue) > 0 {
		labels[labelAndValue[0]] = labelAndValue[1]
	}
	return prometheus.NewCounter(prometheus.CounterOpts{Name: prefix + name, Help: help, ConstLabels: labels})
}

func (h *History) refusalsBy(window string) prometheus.Counter {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.refusals[window] == nil {
		h.refusals[window] = h.counter("refusals_total", "Refusals, observed ones too, by the window or ban that caused them.", "window", window)
	}
	return h.refusals[window]
}

// Decisions returns how many requests the zone has decided on this node, and how many of them it refused or would have.
func (r *Reporter) Decisions() (decided, refused int64) {
	for verdict, counter := range r.history.decisions {
		n := valueOf(counter)
		decided += n
		if Verdict(verdict) != Allowed {
			refused += n
		}
	}
	return decided, refused
}

// MissingKeys returns how many requests have lacked the zone's key on this node.
func (r *Reporter) MissingKeys() int64 { return valueOf(r.history.missingKeys) }

func valueOf(counter prometheus.Counter) int64 {
	var m dto.Metric
	_ = counter.Write(&m) // reading a counter never fails
	return int64(m.GetCounter().GetValue())
}

// Metered reports a reply that cost_body has charged, and whether any of its cost is an estimate.
func (r *Reporter) Metered(estimated bool) {
	if estimated {
		r.history.estimated.Inc()
	} else {
		r.history.reported.Inc()
	}
}

// VisitorDecided reports a decision under fair visitors, which Decided hears of too.
func (r *Reporter) VisitorDecided(class visitor.Class, v Verdict) {
	r.history.visitors[class][v].Add(1)
}

// KeyMissing reports a request that lacks the zone's key.
func (h *History) KeyMissing() { h.missingKeys.Inc() }

// StoreAnswered reports a call to the shared store, or one that gave way to a backlog.
func (h *History) StoreAnswered(took time.Duration, err error) {
	h.latency.Observe(took.Seconds())
	if err != nil {
		h.errors.Inc()
	}
}

// StoreLostData reports that the shared store has lost the zone's data.
func (h *History) StoreLostData() { h.losses.Inc() }

var (
	upDesc        = describe("store_up", "Whether the shared store decides the zone: 0 while on_error applies, on any shard.")
	keysDesc      = describe("keys", "Keys in this node's memory.")
	bytesDesc     = describe("bytes", "Bytes that those keys hold.")
	evictionsDesc = describe("evictions_total", "Keys forgotten early to stay under max_size.")
	waitingDesc   = describe("waiting_requests", "Requests that wait in a queue on this node.")
	runningDesc   = describe("running_requests", "Requests that hold a slot on this node.")

	visitorsDesc        = describe("visitor_decisions_total", "Requests decided under fair visitors, by the age of their cookie.", "class", "decision")
	waitingVisitorsDesc = describe("waiting_visitor_requests", "Requests that wait on this node under fair visitors, by the age of their cookie.", "class")

	journalDesc = describe("journal_changes", "Changes that wait on this node for the shared store.")
	writtenDesc = describe("journal_written_total", "Changes that have reached the shared store late.")
	droppedDesc = describe("journal_dropped_total", "Changes that the shared store will never get.")
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(prefix+name, help, append([]string{"zone"}, labels...), nil)
}

// Gauges are read from a zone when it is scraped.
type Gauges struct {
	Memory func() memory.Stats
	Meters bool // whether the zone has cost_body

	Up      func() bool // nil without a shared store, like Journal
	Journal func() backend.JournalStats
	Leases  bool // whether the zone has lease

	Waiting   func() int          // nil if no request can wait
	WaitingIn func(class int) int // nil without fair visitors
	Running   func() int64
	Slots     bool // whether the zone expects a concurrent rate; a grant can add one to any zone
}

// Describe implements prometheus.Collector. It describes nothing, which lets
// every zone register the same metrics under its own label.
func (*Reporter) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector. Caddy makes a registry for each
// config, so the series of a removed zone or window go away with the old one.
func (r *Reporter) Collect(metrics chan<- prometheus.Metric) {
	h := r.history
	for _, counter := range append(h.decisions[:], h.nearMisses, h.bans, h.missingKeys) {
		metrics <- counter
	}
	for _, counter := range *r.refusals.Load() {
		metrics <- counter
	}
	stats := r.gauges.Memory()
	metrics <- prometheus.MustNewConstMetric(keysDesc, prometheus.GaugeValue, float64(stats.Keys), h.zone)
	metrics <- prometheus.MustNewConstMetric(bytesDesc, prometheus.GaugeValue, float64(stats.Bytes), h.zone)
	metrics <- prometheus.MustNewConstMetric(evictionsDesc, prometheus.CounterValue, float64(stats.Evictions), h.zone)
	if r.gauges.Waiting != nil {
		metrics <- prometheus.MustNewConstMetric(waitingDesc, prometheus.GaugeValue, float64(r.gauges.Waiting()), h.zone)
		metrics <- h.waits
	}
	if running := r.gauges.Running(); r.gauges.Slots || running > 0 {
		metrics <- prometheus.MustNewConstMetric(runningDesc, prometheus.GaugeValue, float64(running), h.zone)
	}
	for class := 0; r.gauges.WaitingIn != nil && class < len(h.visitors); class++ {
		name := visitor.ClassNames[class]
		metrics <- prometheus.MustNewConstMetric(waitingVisitorsDesc, prometheus.GaugeValue, float64(r.gauges.WaitingIn(class)), h.zone, name)
		for v, verdict := range verdictNames {
			metrics <- prometheus.MustNewConstMetric(visitorsDesc, prometheus.CounterValue, float64(h.visitors[class][v].Load()), h.zone, name, verdict)
		}
	}
	if r.gauges.Meters {
		metrics <- h.reported
		metrics <- h.estimated
	}
	if r.gauges.Up == nil {
		return
	}
	up := 0.0
	if r.gauges.Up() {
		up = 1
	}
	metrics <- prometheus.MustNewConstMetric(upDesc, prometheus.GaugeValue, up, h.zone)
	metrics <- h.latency
	metrics <- h.errors
	metrics <- h.fallbacks
	metrics <- h.losses
	journal := r.gauges.Journal()
	metrics <- prometheus.MustNewConstMetric(journalDesc, prometheus.GaugeValue, float64(journal.Size), h.zone)
	metrics <- prometheus.MustNewConstMetric(writtenDesc, prometheus.CounterValue, float64(journal.Written), h.zone)
	metrics <- prometheus.MustNewConstMetric(droppedDesc, prometheus.CounterValue, float64(journal.Dropped), h.zone)
	if r.gauges.Leases {
		metrics <- h.leased
		metrics <- h.leasedAfterWait
	}
}
