package testcaddy

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

// Logged counts the log's messages that contain text.
func (f *Fixture) Logged(text string) (n int) {
	log, _ := os.ReadFile(filepath.Join(f.Dir, "log"))
	for line := range strings.Lines(string(log)) {
		var entry struct{ Msg string }
		if json.Unmarshal([]byte(line), &entry) == nil && strings.Contains(entry.Msg, text) {
			n++
		}
	}
	return n
}

// Metric returns the value of the module's series that has all these label values.
func (f *Fixture) Metric(name string, labels ...string) (value float64) {
	ctx := caddy.ActiveContext()
	families, err := ctx.GetMetricsRegistry().Gather()
	if err != nil {
		f.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			missing := slices.Clone(labels)
			for _, label := range m.GetLabel() {
				missing = slices.DeleteFunc(missing, func(want string) bool { return want == label.GetValue() })
			}
			if family.GetName() == "caddy_sliding_ratelimit_"+name && len(missing) == 0 {
				value += cmp.Or(m.GetCounter().GetValue(), m.GetGauge().GetValue())
			}
		}
	}
	return value
}

// Series counts the module's.
func (f *Fixture) Series() (n int) {
	ctx := caddy.ActiveContext()
	families, _ := ctx.GetMetricsRegistry().Gather()
	for _, family := range families {
		if strings.HasPrefix(family.GetName(), "caddy_sliding_ratelimit_") {
			n += len(family.GetMetric())
		}
	}
	return n
}
