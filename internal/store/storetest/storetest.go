// Package storetest is the one suite that every store must pass.
package storetest

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Harness connects the suite to a store.
type Harness struct {
	// Open returns handles on one store, as that many nodes would hold them.
	// The store tells time by clock, and must expire nothing by any other.
	Open func(t *testing.T, nodes int, clock func() int64) []store.Store

	// Dump returns the stored bytes of a zone.
	Dump func(t *testing.T, zone string) string

	// Local is set for the store that nodes do not share, which keeps no metadata. For any
	// other store, Open and Dump must be safe for concurrent use.
	Local bool
}

// parts take about the same time each.
var parts = []map[string]func(*testing.T, Harness){
	{"model/log": againstModel(algorithms.Log)},
	{"model/counter": againstModel(algorithms.Counter)},
	{"long logs": longLogsAgainstModel},
	{
		"log timelines":     logTimelines,
		"counter timelines": counterTimelines,
		"shared timelines":  sharedTimelines,
		"settling":          settlingTimelines,
		"bans":              banTimelines,
		"repeat bans":       repeatBanTimelines,
		"in-flight records": inFlightTimelines,
		"slots":             slotTimelines,
		"leases":            leaseTimelines,
		"calendar":          calendarTimelines,
		"forgiving":         forgivingTimelines,
		"late changes":      lateTimelines,
		"surveys":           surveyTimelines,
		"metadata":          metadataTimelines,
		"races":             races,
	},
}

// Run runs the whole suite. A shared store runs the parts side by side, since each mostly
// waits for round trips.
func Run(t *testing.T, h Harness) {
	run := func(part int) {
		for name, test := range parts[part] {
			t.Run(name, func(t *testing.T) { test(t, h) })
		}
	}
	if !h.Local {
		parallel(len(parts), run)
		return
	}
	for part := range parts {
		run(part)
	}
}

// epoch is where timelines start. Every window size in the fixed timelines divides it.
const epoch = 1_744_934_400_000

const second, minute = int64(1000), int64(60_000)

var bothAlgorithms = []algorithms.Algorithm{algorithms.Log, algorithms.Counter}

// timeline is one key in a zone of its own, on a clock that the test sets.
type timeline struct {
	*testing.T
	nodes  []store.Store
	clock  *atomic.Int64
	limits *store.Limits
	key    store.Key
}

func (h Harness) start(t *testing.T, nodes int, algorithm algorithms.Algorithm, rates ...string) *timeline {
	clock := new(atomic.Int64)
	clock.Store(epoch)
	tl := &timeline{T: t, nodes: h.Open(t, nodes, clock.Load), clock: clock, key: keyOf("client")}
	tl.limits = &store.Limits{Zone: freshZone(), Algorithm: algorithm, MaxEntries: rate.DefaultMaxEntries}
	return tl.with(rates...)
}

// story runs a named timeline once for each algorithm.
func (h Harness) story(t *testing.T, name string, among []algorithms.Algorithm, rates []string, tell func(tl *timeline)) {
	for _, algorithm := range among {
		t.Run(fmt.Sprintf("%s/%s", name, algorithm), func(t *testing.T) { tell(h.start(t, 1, algorithm, rates...)) })
	}
}

func freshZone() string { return fmt.Sprintf("z%x", rand.Uint64()) }

func keyOf(text string) store.Key {
	sum := sha256.Sum256([]byte(text))
	return store.Key(sum[:16])
}

// with returns the same key under other rates, as a reload or a plan would give.
func (tl *timeline) with(rates ...string) *timeline {
	var windows []algorithms.Window
	for _, text := range rates {
		w, err := rate.Parse(text)
		if err != nil {
			tl.Fatal(err)
		}
		windows = append(windows, w)
	}
	other := *tl
	other.limits = tl.limits.WithRates(windows)
	return &other
}

// of returns another key's timeline in the same zone.
func (tl *timeline) of(key string) *timeline {
	other := *tl
	other.key = keyOf(key)
	return &other
}

func (tl *timeline) at(sinceEpoch int64) *timeline {
	tl.clock.Store(epoch + sinceEpoch)
	return tl
}

// outcome is an operation together with its result.
type outcome struct {
	tl *timeline
	op store.Op
	store.Result
}

func (tl *timeline) do(kind store.Kind, cost, amount int64, receipt *store.Receipt) *outcome {
	tl.Helper()
	return tl.run(store.Op{Kind: kind, Key: tl.key, Limits: tl.limits, Cost: cost, Amount: amount, Receipt: receipt})
}

func (tl *timeline) run(op store.Op) *outcome {
	tl.Helper()
	o := &outcome{tl: tl, op: op}
	if err := tl.nodes[rand.IntN(len(tl.nodes))].Do(&o.op, &o.Result); err != nil {
		tl.Errorf("%+v: %v", o.op, err)
		o.Readings = make([]store.Reading, len(tl.limits.Windows))
	}
	return o
}

func (tl *timeline) take(cost int64) *outcome { tl.Helper(); return tl.do(store.Take, cost, cost, nil) }

func (tl *timeline) peek() *outcome { tl.Helper(); return tl.do(store.Take, 1, 0, nil) }

func (tl *timeline) reset() { tl.Helper(); tl.do(store.Reset, 1, 0, nil) }

// passes sends requests of cost 1 and checks how many are admitted.
func (tl *timeline) passes(want, sent int) {
	tl.Helper()
	got := 0
	for range sent {
		if tl.take(1).OK {
			got++
		}
	}
	if got != want {
		tl.Errorf("at %d ms, %d of %d passed; want %d", tl.clock.Load()-epoch, got, sent, want)
	}
}

func (o *outcome) settle(amount int64) *outcome {
	o.tl.Helper()
	return o.tl.do(store.Settle, 1, amount, o.Receipt())
}

func (o *outcome) ban(untilSinceEpoch int64) *outcome {
	o.tl.Helper()
	return o.tl.do(store.Ban, 1, epoch+untilSinceEpoch, o.Receipt())
}

// summary is what a client would be told: the least remaining with its reset,
// and the longest wait.
func (o *outcome) summary() algorithms.Status {
	summary := o.Status(&o.op, 0)
	for i := range o.Readings {
		s := o.Status(&o.op, i)
		if s.Remaining < summary.Remaining {
			summary.Used, summary.Remaining, summary.Reset = s.Used, s.Remaining, s.Reset
		}
		summary.Wait = max(summary.Wait, s.Wait)
	}
	return summary
}

func (o *outcome) expect(what string, got, want int64) *outcome {
	o.tl.Helper()
	if got != want {
		o.tl.Errorf("at %d ms, %s is %d; want %d\n%+v", o.Clock-epoch, what, got, want, o.Result)
	}
	return o
}

func (o *outcome) verdict(want bool) *outcome {
	o.tl.Helper()
	if o.OK != want {
		o.tl.Errorf("at %d ms, OK is %t; want %t\n%+v", o.Clock-epoch, o.OK, want, o.Result)
	}
	return o
}

func (o *outcome) admitted() *outcome { o.tl.Helper(); return o.verdict(true) }

func (o *outcome) refused() *outcome { o.tl.Helper(); return o.verdict(false) }

func (o *outcome) used(want int64) *outcome {
	o.tl.Helper()
	return o.expect("used", o.summary().Used, want)
}

func (o *outcome) remaining(want int64) *outcome {
	o.tl.Helper()
	return o.expect("remaining", o.summary().Remaining, want)
}

func (o *outcome) resets(want int64) *outcome {
	o.tl.Helper()
	return o.expect("reset", o.summary().Reset, want)
}

func (o *outcome) waits(want int64) *outcome {
	o.tl.Helper()
	return o.expect("wait", o.summary().Wait, want)
}
