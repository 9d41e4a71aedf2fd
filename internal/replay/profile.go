package replay

import (
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
)

// periods are the sliding windows in which a profile looks for peaks.
var periods = [...]struct {
	name string
	size int64
}{{"second", 1000}, {"minute", 60_000}, {"hour", 3_600_000}}

// profile finds the smallest limits under which each key is never refused.
//
// A zone whose limit is above max_entries rounds times up, and so needs a little
// more than the true peak. There is a meter for limits on either side.
type profile struct {
	exact, rounded *usage
	peaks          [][len(periods)]int64 // by client index
}

func newProfile() *profile {
	var sizes []int64
	for _, period := range periods {
		sizes = append(sizes, period.size)
	}
	return &profile{
		exact:   newMeter(rate.DefaultMaxEntries, rate.DefaultMaxEntries, sizes),
		rounded: newMeter(algorithms.MaxLimit, rate.DefaultMaxEntries, sizes),
	}
}

func (p *profile) add(a arrival) {
	if a.client.index == len(p.peaks) {
		p.peaks = append(p.peaks, [len(periods)]int64{})
	}
	exact, rounded := p.exact.count(a), p.rounded.count(a)
	for i := range periods {
		peak := &p.peaks[a.client.index][i]
		*peak = max(*peak, exact.Readings[i].Current)
		if *peak > rate.DefaultMaxEntries {
			*peak = max(*peak, rounded.Readings[i].Current)
		}
	}
}

func (p *profile) report(clients []*client) []peakReport {
	var reports []peakReport
	for i, period := range periods {
		peaks := make([]int64, len(clients))
		for c := range clients {
			peaks[c] = p.peaks[c][i]
		}
		busiest := clients[slices.Index(peaks, slices.Max(peaks))]
		slices.Sort(peaks)
		reports = append(reports, peakReport{
			period:     period.name,
			Window:     rate.FormatDuration(period.size),
			P50:        permille(peaks, 500),
			P90:        permille(peaks, 900),
			P99:        permille(peaks, 990),
			P999:       permille(peaks, 999),
			Max:        permille(peaks, 1000),
			BusiestKey: busiest.key.String(),
			Histogram:  histogram(peaks),
		})
	}
	return reports
}

// permille returns the smallest value that n in 1,000 of sorted do not exceed.
func permille(sorted []int64, n int64) int64 {
	return sorted[(int64(len(sorted))*n+999)/1000-1]
}

// histogram has bins that end at 1, 2, 5, 10, 20 and so on, from the first that
// holds a key to the last.
func histogram(sorted []int64) (bins []bin) {
	from := int64(1)
	for decade := int64(1); len(sorted) > 0; decade *= 10 {
		for _, to := range []int64{decade, 2 * decade, 5 * decade} {
			keys, _ := slices.BinarySearch(sorted, to+1)
			if keys > 0 || len(bins) > 0 && len(sorted) > 0 {
				bins = append(bins, bin{From: from, To: to, Keys: int64(keys)})
			}
			sorted, from = sorted[keys:], to+1
		}
	}
	return bins
}
