package testcaddy

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	dto "github.com/prometheus/client_model/go"
)

// LogText returns all that Caddy has logged.
func (f *Fixture) LogText() string {
	f.Helper()
	log, err := os.ReadFile(filepath.Join(f.Dir, "log"))
	if err != nil {
		f.Fatal(err)
	}
	return string(log)
}

// Logged counts the log's messages that contain text.
func (f *Fixture) Logged(text string) (n int) {
	f.Helper()
	for line := range strings.Lines(f.LogText()) {
		var entry struct{ Msg string }
		if json.Unmarshal([]byte(line), &entry) == nil && strings.Contains(entry.Msg, text) {
			n++
		}
	}
	return n
}

// Metric returns the sum of the module's series that have all these label values.
// It fails the test if there is none, since a missing series is not a zero.
func (f *Fixture) Metric(name string, labels ...string) float64 {
	f.Helper()
	sum, found := f.LookupMetric(name, labels...)
	if !found {
		f.Fatalf("there is no series of %s with the labels %q", name, labels)
	}
	return sum
}

// LookupMetric is Metric for a series that may be missing.
func (f *Fixture) LookupMetric(name string, labels ...string) (sum float64, found bool) {
	f.Helper()
	for _, m := range f.gather()[name] {
		missing := slices.Clone(labels)
		for _, label := range m.GetLabel() {
			missing = slices.DeleteFunc(missing, func(want string) bool { return want == label.GetValue() })
		}
		if len(missing) > 0 {
			continue
		}
		if m.Counter == nil && m.Gauge == nil {
			f.Fatalf("%s is neither a counter nor a gauge", name)
		}
		sum, found = sum+m.GetCounter().GetValue()+m.GetGauge().GetValue(), true
	}
	return sum, found
}

// Series counts the module's series.
func (f *Fixture) Series() (n int) {
	f.Helper()
	for _, series := range f.gather() {
		n += len(series)
	}
	return n
}

// gather returns the module's series by name, without the prefix.
func (f *Fixture) gather() map[string][]*dto.Metric {
	f.Helper()
	ctx := caddy.ActiveContext()
	families, err := ctx.GetMetricsRegistry().Gather()
	if err != nil {
		f.Fatal(err)
	}
	series := map[string][]*dto.Metric{}
	for _, family := range families {
		if name, ours := strings.CutPrefix(family.GetName(), "caddy_sliding_ratelimit_"); ours {
			series[name] = family.GetMetric()
		}
	}
	return series
}
