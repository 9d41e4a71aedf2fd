package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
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

// seconds formats a duration. From two days up it counts days, since hundreds of hours are hard to
// read.
func seconds(n int64) string {
	const day = 24 * 60 * 60
	if n < 2*day {
		return (time.Duration(n) * time.Second).String()
	}
	return fmt.Sprintf("%dd%dh%dm", n/day, n%day/3600, n%3600/60)
}

func printZones(t *table, zones []admin.ZoneInfo) {
	if len(zones) == 0 {
		t.row("The running config has no zones.")
		return
	}
	t.row("ZONE", "RATES", "ALGORITHM", "KEY", "MODE", "STORE", "IN MEMORY", "DECIDED", "REFUSED", "KEY MISSING")
	for _, z := range zones {
		var rates []string
		for _, r := range z.Rates {
			rates = append(rates, fmt.Sprintf("%d/%s", r.Limit, r.Window))
		}
		if len(z.Plans) > 0 {
			rates = append(rates, "+"+english.Plural(len(z.Plans), "plan", ""))
		}
		if z.RateFrom != "" {
			rates = append(rates, "or "+z.RateFrom)
		}
		if z.Timezone != "" {
			rates = append(rates, "("+z.Timezone+")")
		}
		if !z.StoreUp {
			z.Store += " (DOWN)"
		}
		t.row(z.Name, strings.Join(rates, " "), z.Algorithm, z.Key, z.Mode, z.Store,
			english.Plural(int(z.Keys), "key", "")+", "+humanize.IBytes(uint64(z.Bytes)), humanize.Comma(z.Decided), humanize.Comma(z.Refused), humanize.Comma(z.MissingKeys))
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

func printHeaviest(t *table, keys []zoneUsage) {
	if len(keys) == 0 {
		t.row("No key has any usage.")
		return
	}
	t.row("ZONE", "KEY", "USED", "", "WINDOW")
	for _, k := range keys {
		t.row(k.Zone, k.Key, humanize.Comma(k.Used), bar(k.Used, keys[0].Used), k.Window)
	}
}

func printBans(t *table, bans []zoneBan) {
	if len(bans) == 0 {
		t.row("Nobody is banned.")
		return
	}
	t.row("ZONE", "KEY", "ENDS IN", "BY", "REASON")
	for _, b := range bans {
		by := "operator"
		if b.Automatic {
			by = "limit"
		}
		t.row(b.Zone, b.Key, seconds(b.EndsIn), by, cmp.Or(b.Reason, "-"))
	}
}

func granted(g admin.Granted) string { return cmp.Or(strings.Join(g.Rates, " "), "unlimited") }

func printGrants(t *table, grants []zoneGrant) {
	if len(grants) == 0 {
		t.row("Nobody has a grant.")
		return
	}
	t.row("ZONE", "KEY", "RATES", "ENDS IN", "REASON")
	for _, g := range grants {
		t.row(g.Zone, g.Key, granted(g.Granted), seconds(g.EndsIn), cmp.Or(g.Reason, "-"))
	}
}

func lasting(term admin.Term) string {
	if term.Reason == "" {
		return "for another " + seconds(term.EndsIn)
	}
	return "for another " + seconds(term.EndsIn) + ": " + printable.Text(term.Reason)
}

func printUsage(t *table, u admin.Usage) {
	title := u.Key + " in " + u.Zone
	if u.Plan != "" {
		title += ", plan " + u.Plan
	}
	switch {
	case u.Banned && (u.OperatorBan == nil || u.OperatorBan.EndsIn < u.BanEndsIn):
		title += ": banned for another " + seconds(u.BanEndsIn)
	case u.Unlimited:
		title += ": unlimited"
	}
	t.row(title)
	if u.OperatorBan != nil {
		t.row("Banned by an operator " + lasting(*u.OperatorBan))
	}
	if u.BannedRange != "" {
		t.row("The range " + u.BannedRange + " is banned.")
	}
	if u.Grant != nil {
		t.row("Granted " + granted(*u.Grant) + " " + lasting(u.Grant.Term))
	}
	if len(u.Windows) > 0 {
		t.row("WINDOW", "USED", "", "REMAINING", "RISES IN")
	}
	for _, w := range u.Windows {
		isGranted := u.Grant != nil && slices.ContainsFunc(u.Grant.Rates, func(rate string) bool { return strings.HasSuffix(rate, "/"+w.Window) })
		printWindow(t, w, u.RateFrom == "" || isGranted)
	}
	if u.RateFrom != "" && !u.Unlimited {
		t.row("The key's own limits come with its requests, in " + u.RateFrom + ", so they are not known here.")
	}
}

func printWindow(t *table, w admin.WindowUsage, certain bool) {
	switch {
	case w.Limit == nil:
		t.row(w.Window, humanize.Comma(w.Used), "", "-", "-")
		return
	case !certain:
		t.row(w.Window, humanize.Comma(w.Used), "(of "+humanize.Comma(*w.Limit)+" by default)", "-", "-")
		return
	}
	rises := "-"
	if *w.Reset > 0 {
		rises = seconds(*w.Reset)
	}
	if w.Used >= *w.Limit {
		rises += "  (refusing)"
	}
	t.row(w.Window, humanize.Comma(w.Used)+" of "+humanize.Comma(*w.Limit), bar(w.Used, *w.Limit), humanize.Comma(*w.Remaining), rises)
}

// printChange says on which nodes a change holds. For a zone in memory, others completes the sentence
// "so other nodes ...".
func printChange(t *table, what string, c admin.Change, others string) {
	where := "on this node; the zone is in memory, so other nodes " + others
	if c.Shared {
		where = "on every node"
	}
	t.row(what + " " + where + ".")
	if c.Unsaved != "" {
		t.row("It could not be saved, so a restart would undo it: " + c.Unsaved)
	}
}

func printReset(t *table, r admin.ResetResult) {
	if r.WasEmpty {
		t.row(r.Key + " has no usage and no ban in " + r.Zone + ", so there was nothing to reset. If it should have, check the spelling.")
		return
	}
	printChange(t, "Reset "+r.Key+" in "+r.Zone, r.Change, "keep their counts")
}

func printBan(t *table, r admin.BanResult) {
	printChange(t, "Banned "+r.Key+" in "+r.Zone+" for "+seconds(r.EndsIn), r.Change, "do not know of it")
	if r.Observing {
		t.row("The zone is in mode observe, so it only reports the key and refuses nothing.")
	}
}

func printUnban(t *table, r admin.UnbanResult) {
	if !r.Lifted {
		t.row("There was no ban of " + r.Key + " in " + r.Zone + ".")
	} else {
		printChange(t, "Unbanned "+r.Key+" in "+r.Zone, r.Change, "keep any of their own")
	}
	if r.BannedRange != "" {
		t.row("It is still refused, since " + r.BannedRange + " is banned.")
	}
	if r.RefusedFor > 0 {
		t.row("Its usage still refuses it for " + seconds(r.RefusedFor) + ", by the zone's own rates. reset clears that.")
	}
}

func printGrant(t *table, r admin.GrantResult) {
	printChange(t, "Granted "+granted(r.Granted)+" to "+r.Key+" in "+r.Zone+" for "+seconds(r.EndsIn), r.Change, "do not know of it")
}

func printRevoke(t *table, r admin.RevokeResult) {
	if !r.Revoked {
		t.row(r.Key + " has no grant in " + r.Zone + ".")
		return
	}
	printChange(t, "Revoked the grant of "+r.Key+" in "+r.Zone, r.Change, "keep any of their own")
}
