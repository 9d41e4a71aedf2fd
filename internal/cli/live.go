package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"golang.org/x/term"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/live"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
)

// minRowsPerNode is the fewest rows of each list that a node is asked for, so that the merged list
// misses no leader.
const minRowsPerNode = 200

// sampleAll merges what the nodes that answer have seen, and returns the errors of the others.
func (c *client) sampleAll(zone string, seconds, limit int) (merged *live.Sample, answered int, failures []error) {
	addresses := append([]string{c.address}, c.others...)
	samples, errs := make([]*live.Sample, len(addresses)), make([]error, len(addresses))
	var asking sync.WaitGroup
	for i, address := range addresses {
		asking.Go(func() {
			samples[i], errs[i] = get[*live.Sample](&client{address: address},
				fmt.Sprintf("%s?zone=%s&seconds=%d&limit=%d", admin.LivePath, url.QueryEscape(zone), seconds, max(limit, minRowsPerNode)))
		})
	}
	asking.Wait()
	merged = new(live.Sample)
	for i, sample := range samples {
		if errs[i] != nil {
			failures = append(failures, errs[i])
			continue
		}
		merged.Add(sample, math.MaxInt)
		answered++
	}
	merged.Add(new(live.Sample), max(limit, 1))
	return merged, answered, failures
}

// watchLive draws a sample each second until the command is interrupted. It goes on without a node that fails.
func (c *client) watchLive(zone string, limit int) error {
	if c.json {
		sample, answered, failures := c.sampleAll(zone, 2, limit)
		if answered > 0 {
			failures = append(failures, show(c, sample, nil))
		}
		return errors.Join(failures...)
	}
	return repeat(time.Millisecond, func() error {
		sample, answered, failures := c.sampleAll(zone, 1, limit)
		if answered == 0 {
			return errors.Join(failures...)
		}
		width, height, prefix := math.MaxInt, math.MaxInt, "\n"
		if isTerminal(c.out) {
			columns, rows, _ := term.GetSize(int(c.out.(*os.File).Fd()))
			width, height, prefix = cmp.Or(columns, 80), cmp.Or(rows, 24), "\x1b[H\x1b[2J"
		}
		_, err := io.WriteString(c.out, prefix+drawLive(sample, answered, failures, width, height))
		return err
	})
}

var liveTitles = []string{"ADDRESS", "NETWORK", "KEY", "PATH", "USER AGENT"}

// drawLive fits a sample into a screen, whose last line is left to the cursor.
func drawLive(sample *live.Sample, nodes int, failures []error, width, height int) string {
	number := func(rate float64) string { return humanize.Comma(int64(math.Ceil(rate))) }
	lines := []string{fmt.Sprintf("%s requests/s, %s refused, on %s", number(sample.Requests), number(sample.Refused), english.Plural(nodes, "node", ""))}
	for _, err := range failures {
		lines = append(lines, err.Error())
	}
	lists := sample.Lists()
	rows := max(1, (height-1-len(lines))/len(lists)-2)
	for kind, list := range lists {
		if height > 3*len(lists)+len(failures)+1 {
			lines = append(lines, "")
		}
		lines = append(lines, fmt.Sprintf("%7s %7s  %s", "REQ/S", "REFUSED", liveTitles[kind]))
		for _, r := range (*list)[:min(rows, len(*list))] {
			lines = append(lines, fmt.Sprintf("%7s %7s  %s", number(r.Requests), number(r.Refused), strings.TrimLeft(r.Zone+" "+printable.Text(r.Name), " ")))
		}
	}
	for i, line := range lines {
		if runes := []rune(line); len(runes) > width {
			lines[i] = string(slices.Concat(runes[:width-1], []rune("…")))
		}
	}
	return strings.Join(lines, "\n") + "\n"
}
