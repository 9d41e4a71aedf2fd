package replay

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	barWidth    = 40
	chartHeight = 4
)

// Blocks filled by 0 to 8 eighths.
var (
	fromLeft   = []string{"", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"}
	fromBottom = []string{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"}
)

// eighths scales value so that most fills all cells. It rounds up, so that the
// smallest value still shows.
func eighths(value, most, cells int64) int64 {
	return (value*cells*8 + most - 1) / most
}

func bar(value, most int64) string {
	length := eighths(value, most, barWidth)
	return strings.Repeat(fromLeft[8], int(length/8)) + fromLeft[length%8]
}

// chart draws a timeline that has at least one refusal.
func (t *timelineReport) chart() []string {
	most := slices.Max(t.Refused)
	stretch := maxSteps / len(t.Refused)
	width := stretch * len(t.Refused)

	lines := []string{fmt.Sprintf("  Refusals in each %s, at most %s", t.Step, humanize.Comma(most))}
	for row := int64(chartHeight - 1); row >= 0; row-- {
		var cells strings.Builder
		for _, refused := range t.Refused {
			fill := min(8, max(0, eighths(refused, most, chartHeight)-8*row))
			cells.WriteString(strings.Repeat(fromBottom[fill], stretch))
		}
		lines = append(lines, strings.TrimRight("  │"+cells.String(), " "))
	}
	return append(lines,
		"  └"+strings.Repeat("─", width),
		fmt.Sprintf("   %s %*s", t.Start.Format(time.DateTime), max(0, width-len(time.DateTime)-1), t.end.Format(time.DateTime)))
}

// table aligns all columns to the right, but for the last: that one holds text
// of any length.
func table(rows [][]string) (lines []string) {
	last := len(rows[0]) - 1
	widths := make([]int, last)
	for _, row := range rows {
		for i, cell := range row[:last] {
			widths[i] = max(widths[i], len(cell))
		}
	}
	for _, row := range rows {
		line := ""
		for i, cell := range row[:last] {
			line += fmt.Sprintf("  %*s", widths[i], cell)
		}
		lines = append(lines, strings.TrimRight(line+"  "+row[last], " "))
	}
	return lines
}
