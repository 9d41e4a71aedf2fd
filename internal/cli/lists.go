package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
)

// These are the lines of lists, which can span zones.
type (
	zoneKey struct {
		Zone string `json:"zone"`
		admin.TopKey
	}
	zoneUsage struct {
		Zone string `json:"zone"`
		admin.HeavyKey
	}
	zoneBan struct {
		Zone string `json:"zone"`
		admin.Ban
	}
	zoneGrant struct {
		Zone string `json:"zone"`
		admin.Grant
	}
)

func zonesCommand() *cobra.Command {
	return adminCommand(&cobra.Command{
		Use:   "zones",
		Short: "Lists the zones, with their rates and stores",
		Args:  cobra.NoArgs,
	}, func(c *client, _ []string) error {
		zones, err := get[[]admin.ZoneInfo](c, admin.ZonesPath)
		if err != nil {
			return err
		}
		return show(c, zones, printZones)
	})
}

// gather joins the lists of the given zones, or of all zones. A zone that fails does not keep the
// others from being listed.
func gather[Item, Line any](c *client, zones []string, fetch func(zone string) ([]Item, error), line func(zone string, item Item) Line) ([]Line, error) {
	if len(zones) == 0 {
		all, err := get[[]admin.ZoneInfo](c, admin.ZonesPath)
		if err != nil {
			return nil, err
		}
		for _, zone := range all {
			zones = append(zones, zone.Name)
		}
	}
	lines, failures := []Line{}, []error(nil)
	for _, zone := range zones {
		items, err := fetch(zone)
		if err != nil && len(zones) > 1 {
			err = fmt.Errorf("zone %s: %w", zone, err)
		}
		failures = append(failures, err)
		for _, item := range items {
			lines = append(lines, line(zone, item))
		}
	}
	return lines, errors.Join(failures...)
}

// showGathered shows what there is of a list, but never says that it is empty after a failure.
func showGathered[Line any](c *client, lines []Line, failure error, fill func(*table, []Line)) error {
	if failure != nil && len(lines) == 0 {
		return failure
	}
	return errors.Join(show(c, lines, fill), failure)
}

func topCommand() *cobra.Command {
	var watch, usage, isLive bool
	var limit int
	cmd := adminCommand(&cobra.Command{
		Use:   "top [<zone>]",
		Short: "Lists the keys that this node refused most lately, the heaviest users, or live traffic",
		Long: `Lists the keys that this node refused most in the last 5 to 10 minutes, in one
zone or in all. Refusals in observe mode count too. Give a listed key to inspect
or reset as it is.

With --usage, it scans the store and lists the keys that have used most, each by
the window of which it has used most.

With --live, it shows what is being asked now, passed and refused: the heaviest
addresses, networks, keys, paths and user agents. Repeat --address to merge several
nodes. With --json it prints one sample of two seconds.`,
		Args: cobra.MaximumNArgs(1),
	}, func(c *client, zones []string) error {
		switch {
		case isLive && usage:
			return errors.New("--live shows traffic, and --usage what is stored; keep one")
		case isLive:
			return c.watchLive(cmp.Or(zones...), limit)
		case usage && watch:
			return errors.New("--usage scans every key, which is too much to do each second; leave out --watch")
		case usage:
			return c.showHeaviest(zones, limit)
		case watch:
			return repeat(time.Second, func() error { return c.showMostRefused(zones, limit, !c.json && isTerminal(c.out)) })
		}
		return c.showMostRefused(zones, limit, false)
	})
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "Print the list again every second, until interrupted")
	cmd.Flags().BoolVar(&isLive, "live", false, "Show what is being asked now, until interrupted")
	cmd.Flags().BoolVar(&usage, "usage", false, "List the keys that have used most, on all nodes")
	cmd.Flags().IntVarP(&limit, "limit", "n", admin.DefaultTop, "How many keys to list")
	return cmd
}

func highest[Line any](lines []Line, limit int, score func(Line) int64) []Line {
	slices.SortStableFunc(lines, func(a, b Line) int { return cmp.Compare(score(b), score(a)) })
	return lines[:min(max(0, limit), len(lines))]
}

func (c *client) showMostRefused(zones []string, limit int, clear bool) error {
	keys, err := gather(c, zones, func(zone string) ([]admin.TopKey, error) {
		return get[[]admin.TopKey](c, route(zone, "top?limit="+strconv.Itoa(limit)))
	}, func(zone string, k admin.TopKey) zoneKey { return zoneKey{zone, k} })
	if clear && err == nil {
		_, _ = io.WriteString(c.out, "\x1b[H\x1b[2J") // a broken output shows in the next write
	}
	return showGathered(c, highest(keys, limit, func(k zoneKey) int64 { return k.Refusals }), err, printTop)
}

func (c *client) showHeaviest(zones []string, limit int) error {
	keys, err := gather(c, zones, func(zone string) ([]admin.HeavyKey, error) {
		found, err := scan[admin.HeavyKey](c, zone, "top?by=usage&limit="+strconv.Itoa(limit))
		return found.List, err
	}, func(zone string, k admin.HeavyKey) zoneUsage { return zoneUsage{zone, k} })
	return showGathered(c, highest(keys, limit, func(k zoneUsage) int64 { return k.Used }), err, printHeaviest)
}

// repeat calls do, with a pause between, until that fails or the command is interrupted.
func repeat(pause time.Duration, do func() error) error {
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt)
	defer signal.Stop(interrupted)
	for {
		if err := do(); err != nil {
			return err
		}
		select {
		case <-interrupted:
			return nil
		case <-time.After(pause):
		}
	}
}

func bansCommand() *cobra.Command {
	var limit int
	cmd := adminCommand(&cobra.Command{
		Use:   "bans [<zone>]",
		Short: "Lists the bans in force",
		Long: `Lists the bans in force, in one zone or in all: those of operators, and then the
automatic ones, for which it scans the store. With a shared store, they are those
of all nodes.`,
		Args: cobra.MaximumNArgs(1),
	}, func(c *client, zones []string) error {
		omitted := 0
		bans, err := gather(c, zones, func(zone string) ([]admin.Ban, error) {
			found, err := scan[admin.Ban](c, zone, "bans?limit="+strconv.Itoa(limit))
			omitted += found.Omitted
			return found.List, err
		}, func(zone string, b admin.Ban) zoneBan { return zoneBan{zone, b} })
		err = showGathered(c, bans, err, printBans)
		if omitted > 0 {
			c.note("Automatic bans that end sooner and are not listed: %s. A higher --limit lists more.", humanize.Comma(int64(omitted)))
		}
		return err
	})
	cmd.Flags().IntVarP(&limit, "limit", "n", admin.DefaultBans, "How many automatic bans to list for each zone; 0 spares the scan")
	return cmd
}

func grantsCommand() *cobra.Command {
	return adminCommand(&cobra.Command{
		Use:   "grants [<zone>]",
		Short: "Lists the grants in force",
		Args:  cobra.MaximumNArgs(1),
	}, func(c *client, zones []string) error {
		grants, err := gather(c, zones, func(zone string) ([]admin.Grant, error) {
			found, err := scan[admin.Grant](c, zone, "grants")
			return found.List, err
		}, func(zone string, g admin.Grant) zoneGrant { return zoneGrant{zone, g} })
		return showGathered(c, grants, err, printGrants)
	})
}
