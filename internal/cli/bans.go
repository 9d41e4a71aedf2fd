package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
)

// This file is ban and unban, which take a key, a range or a list, in one zone or in all.

const rangesHelp = `

A range, such as 198.51.100.0/24, stands for every request from there, whatever the
zone's key, and so does an address. --file has addresses and ranges, one a line,
with comments after # or ;. A list shortens no ban.`

func banCommand() *cobra.Command {
	var request admin.BanRequest
	cmd := banOrUnbanCommand(&cobra.Command{
		Use:   "ban (<zone> | --all-zones) (<key>... | <range> | --file <file>) --for <duration>",
		Short: "Refuses a key, a range or a list for a time",
		Long:  "Refuses a key for a time, whatever its plan or grant. unban lifts the ban." + reachHelp + rangesHelp,
		Example: `  caddy sliding-ratelimit ban api "$TOKEN" --for 24h --reason "leaked, ticket 4711"
  caddy sliding-ratelimit ban --all-zones 198.51.100.0/24 --for 1h`,
	}, "ban", func(ranges []string, s admin.Selector) (admin.RangesRequest, admin.BanRequest) {
		request.Selector = s
		return admin.RangesRequest{Ranges: ranges, For: request.For, Reason: request.Reason}, request
	}, printBan)
	addTermFlags(cmd, &request)
	return cmd
}

func unbanCommand() *cobra.Command {
	return banOrUnbanCommand(&cobra.Command{
		Use:   "unban (<zone> | --all-zones) (<key>... | <range> | --file <file>)",
		Short: "Lifts a ban, and keeps the usage",
		Long: `Lifts an operator's ban or an automatic one, and keeps the key's usage. The ban does
not lengthen the next, and none starts until the key has been admitted again.` + reachHelp + rangesHelp,
		Example: "  caddy sliding-ratelimit unban login 203.0.113.7",
	}, "unban", func(ranges []string, s admin.Selector) (admin.RangesRequest, admin.Selector) {
		return admin.RangesRequest{Ranges: ranges}, s
	}, printUnban)
}

// banOrUnbanCommand posts to the action's route, or to its route for ranges. bodies returns the body for either.
func banOrUnbanCommand[Body, Reply any](cmd *cobra.Command, action string, bodies func([]string, admin.Selector) (admin.RangesRequest, Body), fill func(*table, Reply)) *cobra.Command {
	var allZones bool
	var file string
	flags := addKeyFlags(cmd)
	cmd.Flags().BoolVar(&allZones, "all-zones", false, "Act on every zone")
	cmd.Flags().StringVar(&file, "file", "", "Read addresses and ranges from a file, or from standard input for -")

	inZone := func(t target, ranges []string) (reply Reply, err error) {
		if ranges == nil {
			ranges = t.asRange(allZones || action == "unban")
		}
		if ranges != nil {
			body, _ := bodies(ranges, admin.Selector{})
			return post[Reply](t.client, route(t.zone, action+"-ranges"), body)
		}
		chosen, err := t.choose()
		if err != nil {
			return reply, err
		}
		if !chosen.known() {
			t.note("The zone %s has no usage of this key. If it should have, check the spelling.", t.zone)
		}
		_, body := bodies(nil, chosen.Selector)
		return post[Reply](t.client, route(t.zone, action), body)
	}

	return adminCommand(cmd, func(c *client, args []string) (err error) {
		var zones, ranges []string
		var meanings []admin.Selector
		if !allZones {
			if len(args) == 0 {
				return errors.New("name a zone, or give --all-zones")
			}
			zones, args = args[:1], args[1:]
		}
		switch {
		case file == "":
			meanings, err = flags.meanings(args)
		case len(args) > 0 || flags.given():
			err = errors.New("--file takes the place of a key; keep one")
		default:
			ranges, err = readList(file, cmd.InOrStdin())
		}
		if err != nil {
			return err
		}
		replies, err := gather(c, zones, func(zone string) ([]Reply, error) {
			reply, err := inZone(target{c, zone, meanings}, ranges)
			if err != nil {
				return nil, err
			}
			return []Reply{reply}, nil
		}, func(_ string, reply Reply) Reply { return reply })
		switch {
		case len(replies) == 0 && err == nil:
			return errors.New("the running config has no zones")
		case len(replies) == 1 && !allZones:
			return show(c, replies[0], fill)
		case err != nil && len(replies) > 0:
			err = fmt.Errorf("only some zones have taken the change\n%w", err)
		}
		return showGathered(c, replies, err, func(t *table, replies []Reply) {
			for _, reply := range replies {
				fill(t, reply)
			}
		})
	})
}

// asRange returns the target as a range, or nil if it is not an address or a range. Unless anyway is
// set, it also returns nil if the zone knows the same text as a key that is not banned.
func (t target) asRange(anyway bool) []string {
	if flagged := t.meanings[0].IP; strings.Contains(flagged, "/") {
		return []string{flagged}
	}
	if len(t.meanings) != 2 || t.meanings[1].IP == "" {
		return nil
	}
	if !anyway {
		usage, err := post[admin.Usage](t.client, route(t.zone, "inspect"), t.meanings[0])
		if err == nil && (candidate{usage: usage}).known() && !usage.Banned {
			return nil
		}
	}
	return []string{t.meanings[1].IP}
}
