package replay

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// maxTopKeys is how many keys a report names for each candidate.
const maxTopKeys = 10

// trial runs one rate under one algorithm, or under both side by side.
type trial struct {
	candidates []*candidate // the log first
	comparison *comparison  // if there are two
}

func newTrial(windows []algorithms.Window, periods *calendar.Calendar, chosen []algorithms.Algorithm) *trial {
	t := &trial{}
	for _, algorithm := range chosen {
		t.candidates = append(t.candidates, newCandidate(windows, periods, algorithm))
	}
	if len(chosen) == 2 {
		t.comparison = newComparison(windows)
	}
	return t
}

func (t *trial) add(a arrival) {
	passed := t.candidates[0].admit(a)
	if t.comparison != nil {
		t.comparison.add(a, passed, t.candidates[1].admit(a))
	}
}

func (t *trial) report() (reports []candidateReport) {
	for _, c := range t.candidates {
		reports = append(reports, c.report())
	}
	if t.comparison != nil {
		reports[1].VersusLog = t.comparison.report()
	}
	return reports
}

// candidate is a zone that might be configured.
type candidate struct {
	limits   store.Limits
	usage    *usage
	refused  map[*client]int64
	timeline timeline
}

func newCandidate(windows []algorithms.Window, periods *calendar.Calendar, algorithm algorithms.Algorithm) *candidate {
	limits := store.Limits{Algorithm: algorithm, Windows: windows, Calendar: periods, MaxEntries: rate.DefaultMaxEntries}
	return &candidate{limits: limits, usage: newUsage(store.Take, limits), refused: map[*client]int64{}}
}

func (c *candidate) admit(a arrival) (passed bool) {
	refusals := c.timeline.at(a.at)
	passed = c.usage.count(a).OK
	if !passed {
		c.refused[a.client]++
		*refusals++
	}
	return passed
}

func (c *candidate) report() candidateReport {
	report := candidateReport{
		Rate:        strings.Join(rate.FormatAll(c.limits.Windows), ","),
		Algorithm:   c.limits.Algorithm.String(),
		KeysRefused: int64(len(c.refused)),
		TopKeys:     []keyReport{},
		Timeline:    c.timeline.report(),
	}
	clients := slices.SortedFunc(maps.Keys(c.refused), func(a, b *client) int {
		return cmp.Or(cmp.Compare(c.refused[b], c.refused[a]), slices.Compare(a.key.Digest[:], b.key.Digest[:]))
	})
	for i, client := range clients {
		report.Refused += c.refused[client]
		if i < maxTopKeys {
			report.TopKeys = append(report.TopKeys, keyReport{Key: client.key.String(), Requests: client.requests, Refused: c.refused[client]})
		}
	}
	return report
}

// comparison measures the counter's estimate against the log's exact count.
type comparison struct {
	windows  []algorithms.Window
	admitted *usage // an exact log of what the counter let through
	result   comparisonReport
}

func newComparison(windows []algorithms.Window) *comparison {
	var sizes []int64
	for _, window := range windows {
		sizes = append(sizes, window.Size)
	}
	return &comparison{windows: windows, admitted: newMeter(algorithms.MaxLimit, algorithms.MaxLimit, sizes)}
}

func (c *comparison) add(a arrival, logPassed, counterPassed bool) {
	switch {
	case counterPassed && !logPassed:
		c.result.OnlyLogRefused++
	case logPassed && !counterPassed:
		c.result.OnlyCounterRefused++
	}
	if !counterPassed {
		return
	}
	for i, reading := range c.admitted.count(a).Readings {
		window := c.windows[i]
		share := float64(reading.Current-window.Limit) / float64(window.Limit)
		if worst := c.result.WorstOvershoot; share > 0 && (worst == nil || share > worst.Share) {
			c.result.WorstOvershoot = &overshoot{
				Window: rate.FormatDuration(window.Size), Limit: window.Limit, Passed: reading.Current,
				Share: share, Key: a.client.key.String(), At: timeOf(a.at),
			}
		}
	}
}

func (c *comparison) report() *comparisonReport {
	c.result.Differing = c.result.OnlyLogRefused + c.result.OnlyCounterRefused
	return &c.result
}
