// Command replay times caddy sliding-ratelimit replay against jq -c .ts, and
// shows how its time and memory grow from one log to another ten times as long.
//
// It needs about 650 MB of temporary space for each million of -lines. The long
// log is piped in, and so is the short one for that comparison.
package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"text/tabwriter"
	"time"
)

func main() {
	caddy := flag.String("caddy", "", "the path of a Caddy binary with this module")
	lines := flag.Int("lines", 1_000_000, "lines in the short log")
	rounds := flag.Int("rounds", 3, "interleaved rounds")
	flag.Parse()
	log.SetFlags(0)
	if *caddy == "" || *lines < 1 || *rounds < 1 {
		flag.Usage()
		os.Exit(2)
	}
	// An interrupt then fails the running child, and the log is still removed.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	if err := run(*caddy, *lines, *rounds); err != nil {
		log.Fatal(err)
	}
}

func run(caddy string, lines, rounds int) error {
	dir, err := os.MkdirTemp("", "replay-bench")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	path := filepath.Join(dir, "access.log")
	if err := saveLog(path, lines); err != nil {
		return err
	}

	replay := func(args ...string) []string {
		return append([]string{caddy, "sliding-ratelimit", "replay", "--json"}, args...)
	}
	contenders := []*contender{
		{name: "jq -c .ts, file", lines: lines, command: []string{"jq", "-c", ".ts", path}},
		{name: "replay, file", lines: lines, command: replay(path), reports: true},
		{name: "replay --rate 100/1m, file", lines: lines, command: replay("--rate", "100/1m", path), reports: true},
		{name: "replay, pipe", lines: lines, command: replay(), reports: true, piped: true},
		{name: "replay, pipe", lines: 10 * lines, command: replay(), reports: true, piped: true},
		{name: "replay --rate 100/1m, pipe", lines: lines, command: replay("--rate", "100/1m"), reports: true, piped: true},
		{name: "replay --rate 100/1m, pipe", lines: 10 * lines, command: replay("--rate", "100/1m"), reports: true, piped: true},
	}
	for round := range rounds {
		log.Printf("round %d of %d", round+1, rounds)
		for _, c := range contenders {
			if err := c.measure(); err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "median of rounds\tlines\twall time\t(least to most)\tCPU time\tpeak RSS")
	for _, c := range contenders {
		_, _ = fmt.Fprintf(table, "%s\t%d\t%.2f s\t(%.2f to %.2f)\t%.2f s\t%.0f MiB\n",
			c.name, c.lines, median(c.wall), slices.Min(c.wall), slices.Max(c.wall), median(c.cpu), median(c.rss))
	}
	return table.Flush()
}

type contender struct {
	name    string
	command []string
	lines   int
	piped   bool // the log is generated into its standard input
	reports bool // it prints a replay's JSON

	wall, cpu, rss []float64 // seconds and MiB, by round
}

func (c *contender) measure() error {
	var output bytes.Buffer
	cmd := exec.Command(c.command[0], c.command[1:]...)
	cmd.Stderr = struct{ io.Writer }{os.Stderr} // no terminal, so no progress bar
	if c.reports {
		cmd.Stdout = &output
	}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}

	began := time.Now()
	if err := cmd.Start(); err != nil {
		return err
	}
	if c.piped {
		err = writeLog(stdin, c.lines)
	}
	if err := errors.Join(err, stdin.Close(), cmd.Wait()); err != nil {
		return err
	}
	c.wall = append(c.wall, time.Since(began).Seconds())
	c.cpu = append(c.cpu, (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds())
	c.rss = append(c.rss, peakMiB(cmd.ProcessState))

	if !c.reports {
		return nil
	}
	var report struct{ Requests int }
	if err := json.Unmarshal(output.Bytes(), &report); err != nil {
		return err
	}
	if report.Requests != c.lines {
		return fmt.Errorf("replayed %d of %d lines", report.Requests, c.lines)
	}
	return nil
}

func peakMiB(state *os.ProcessState) float64 {
	peak := float64(state.SysUsage().(*syscall.Rusage).Maxrss)
	if runtime.GOOS == "darwin" { // which counts bytes, where others count KiB
		return peak / (1 << 20)
	}
	return peak / (1 << 10)
}

func median(values []float64) float64 {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}
