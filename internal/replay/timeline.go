package replay

import (
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// maxSteps is the width of the chart.
const maxSteps = 60

// stepFactors lead from 1s through 5s, 10s, 30s, 1m, 5m, 10m, 30m, 1h, 3h, 6h and
// 12h to 1d. From there on steps double.
var stepFactors = []int64{5, 2, 3, 2, 5, 2, 3, 2, 3, 2, 2, 2}

// timeline counts in equal steps of time. The log's span is not known in
// advance, so steps are joined whenever there would be too many.
type timeline struct {
	start, step int64 // milliseconds
	joins       int
	counts      []int64
}

// at returns the count for a time that is not before any earlier one.
func (t *timeline) at(time int64) *int64 {
	if t.step == 0 {
		t.start, t.step = algorithms.BucketStart(1000, time), 1000
	}
	for time >= t.start+maxSteps*t.step {
		t.join()
	}
	for time >= t.start+int64(len(t.counts))*t.step {
		t.counts = append(t.counts, 0)
	}
	return &t.counts[len(t.counts)-1]
}

func (t *timeline) join() {
	factor := stepFactors[min(t.joins, len(stepFactors)-1)]
	step := t.step * factor
	joined := timeline{start: algorithms.BucketStart(step, t.start), step: step, joins: t.joins + 1}
	for i, count := range t.counts {
		*joined.at(t.start + int64(i)*t.step) += count
	}
	*t = joined
}

func (t *timeline) report() timelineReport {
	return timelineReport{Start: timeOf(t.start), Step: rate.FormatDuration(t.step), Refused: t.counts, end: timeOf(t.start + int64(len(t.counts))*t.step)}
}
