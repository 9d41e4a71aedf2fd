package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
)

const barWidth = 20

// table collects output and aligns its columns.
type table struct{ text strings.Builder }

func (t *table) row(cells ...string) {
	for i, cell := range cells {
		cells[i] = printable.Text(cell)
	}
	t.text.WriteString(strings.Join(cells, "\t") + "\n")
}

func show[Reply any](c *client, reply Reply, fill func(*table, Reply)) error {
	if c.json {
		encoder := json.NewEncoder(c.out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(reply)
	}
	var t table
	fill(&t, reply)
	aligned := tabwriter.NewWriter(c.out, 0, 0, 2, ' ', 0)
	if _, err := io.WriteString(aligned, t.text.String()); err != nil {
		return err
	}
	return aligned.Flush()
}

// bar is full only when part has reached whole, and empty only when part is 0.
func bar(part, whole int64) string {
	filled := barWidth
	if part < whole {
		filled = int(max(min(part, 1), part*barWidth/whole))
	}
	return strings.Repeat("█", filled) + strings.Repeat("░", barWidth-filled)
}

func seconds(n int64) string { return (time.Duration(n) * time.Second).String() }

func printZones(t *table, zones []admin.ZoneInfo) {
	if len(zones) == 0 {
		t.row("The running config has no zones.")
		return
	}
	t.row("ZONE", "RATES", "ALGORITHM", "KEY", "MODE", "STORE", "IN MEMORY")
	for _, z := range zones {
		var rates []string
		for _, r := range z.Rates {
			rates = append(rates, fmt.Sprintf("%d/%s", r.Limit, r.Window))
		}
		if len(z.Plans) > 0 {
			rates = append(rates, "+"+english.Plural(len(z.Plans), "plan", ""))
		}
		if !z.StoreUp {
			z.Store += " (DOWN)"
		}
		t.row(z.Name, strings.Join(rates, " "), z.Algorithm, z.Key, z.Mode, z.Store,
			english.Plural(int(z.Keys), "key", "")+", "+humanize.IBytes(uint64(z.Bytes)))
	}
}

func printTop(t *table, keys []zoneKey) {
	if len(keys) == 0 {
		t.row("This node has refused nobody lately.")
		return
	}
	t.row("ZONE", "KEY", "REFUSALS", "", "WINDOW", "LAST")
	for _, k := range keys {
		// A shown key that was escaped, cut short or joined cannot be typed back.
		if strings.ContainsAny(k.Key, `\… `) {
			k.Key += " (" + k.Fingerprint + ")"
		}
		t.row(k.Zone, k.Key, humanize.Comma(k.Refusals), bar(k.Refusals, keys[0].Refusals), k.Window, seconds(k.LastRefused)+" ago")
	}
}

func printUsage(t *table, u admin.Usage) {
	title := u.Key + " in " + u.Zone
	if u.Plan != "" {
		title += ", plan " + u.Plan
	}
	switch {
	case u.Unlimited:
		t.row(title + ": unlimited")
		return
	case u.Banned:
		title += ": banned for another " + seconds(u.BanEndsIn)
	}
	t.row(title)
	t.row("WINDOW", "USED", "", "REMAINING", "RISES IN")
	for _, w := range u.Windows {
		rises := "-"
		if w.Reset > 0 {
			rises = seconds(w.Reset)
		}
		if w.Used >= w.Limit {
			rises += "  (refusing)"
		}
		t.row(w.Window, humanize.Comma(w.Used)+" of "+humanize.Comma(w.Limit), bar(w.Used, w.Limit), humanize.Comma(w.Remaining), rises)
	}
}

func printReset(t *table, r admin.ResetResult) {
	where := "on this node; the zone is in memory, so other nodes keep their counts"
	if r.Shared {
		where = "on every node"
	}
	t.row("Reset " + r.Key + " in " + r.Zone + " " + where + ".")
}
