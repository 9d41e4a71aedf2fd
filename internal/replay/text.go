package replay

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// text returns the report for a terminal, as paragraphs.
func (r *report) text() string {
	paragraphs := [][]string{r.summary()}
	for _, peak := range r.Peaks {
		paragraphs = append(paragraphs, peak.lines())
	}
	if len(r.Peaks) > 0 {
		paragraphs = append(paragraphs, r.smallestLimits())
	}
	if len(r.Candidates) > 1 {
		paragraphs = append(paragraphs, r.overview())
	}
	for _, c := range r.Candidates {
		paragraphs = append(paragraphs, c.paragraphs(r)...)
	}

	texts := make([]string, len(paragraphs))
	for i, lines := range paragraphs {
		texts[i] = strings.Join(lines, "\n")
	}
	return strings.Join(texts, "\n\n") + "\n"
}

func (r *report) summary() []string {
	lines := []string{fmt.Sprintf("%s from %s, %s to %s UTC",
		count(r.Requests, "request"), count(r.Keys, "key"), r.From.Format(time.DateTime), r.To.Format(time.DateTime))}
	for _, skip := range r.Skips {
		lines = append(lines, fmt.Sprintf("Skipped %s, first at %s: %s.", count(skip.Lines, "line"), skip.First, skip.Reason))
	}
	return append(lines, r.Notes...)
}

func (p *peakReport) lines() []string {
	lines := []string{
		"Requests in each key's busiest " + p.period,
		fmt.Sprintf("  median %s   p90 %s   p99 %s   p99.9 %s   most %s, by %s",
			humanize.Comma(p.P50), humanize.Comma(p.P90), humanize.Comma(p.P99), humanize.Comma(p.P999), humanize.Comma(p.Max), p.BusiestKey),
		"",
	}
	var most int64
	for _, b := range p.Histogram {
		most = max(most, b.Keys)
	}
	rows := [][]string{{"requests", "keys", ""}}
	for _, b := range p.Histogram {
		span := humanize.Comma(b.From)
		if b.To > b.From {
			span += "-" + humanize.Comma(b.To)
		}
		rows = append(rows, []string{span, humanize.Comma(b.Keys), bar(b.Keys, most)})
	}
	return append(lines, table(rows)...)
}

// smallestLimits writes rates without separators, ready for --rate or a Caddyfile.
func (r *report) smallestLimits() []string {
	rows := [][]string{{"99%", "99.9%", "all", "of the keys"}}
	for _, p := range r.Peaks {
		asRate := func(limit int64) string { return strconv.FormatInt(limit, 10) + "/" + p.Window }
		rows = append(rows, []string{asRate(p.P99), asRate(p.P999), asRate(p.Max), ""})
	}
	return append([]string{"The smallest limits that, each on its own, leave untouched"}, table(rows)...)
}

func (r *report) overview() []string {
	rows := [][]string{{"refuses", "from", "candidate"}}
	for _, c := range r.Candidates {
		rows = append(rows, []string{share(c.Refused, r.Requests, "request"), share(c.KeysRefused, r.Keys, "key"), c.name()})
	}
	return table(rows)
}

func (c *candidateReport) name() string { return c.Rate + " (" + c.Algorithm + ")" }

func (c *candidateReport) paragraphs(r *report) [][]string {
	verdict := []string{fmt.Sprintf("%s refuses %s from %s",
		c.name(), share(c.Refused, r.Requests, "request"), share(c.KeysRefused, r.Keys, "key"))}
	if c.VersusLog != nil {
		verdict = append(verdict, c.VersusLog.lines(r.Requests)...)
	}
	if c.Refused == 0 {
		return [][]string{verdict}
	}
	rows := [][]string{{"refused", "requests", "key"}}
	for _, k := range c.TopKeys {
		rows = append(rows, []string{humanize.Comma(k.Refused), humanize.Comma(k.Requests), k.Key})
	}
	return [][]string{verdict, table(rows), c.Timeline.chart()}
}

func (c *comparisonReport) lines(requests int64) []string {
	differs := fmt.Sprintf("  Its verdict differs from the log's on %s: it alone passes %s and refuses %s.",
		share(c.Differing, requests, "request"), humanize.Comma(c.OnlyLogRefused), humanize.Comma(c.OnlyCounterRefused))
	worst := c.WorstOvershoot
	if worst == nil {
		return []string{differs, "  It never passes more than the limit."}
	}
	return []string{differs, fmt.Sprintf("  Its worst overshoot is %s: it passes %s in the %s up to %s, from %s.",
		percent(worst.Share), humanize.Comma(worst.Passed), worst.Window, worst.At.Format(time.DateTime), worst.Key)}
}

func count(n int64, noun string) string {
	return humanize.Comma(n) + " " + english.PluralWord(int(min(n, 2)), noun, "")
}

func share(part, whole int64, noun string) string {
	return count(part, noun) + " (" + percent(float64(part)/float64(whole)) + ")"
}

// percent never rounds some down to none.
func percent(fraction float64) string {
	if 0 < fraction && fraction < 0.0001 {
		return "<0.01%"
	}
	return strconv.FormatFloat(100*fraction, 'f', 2, 64) + "%"
}
