// Package cli is the command caddy sliding-ratelimit.
package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay"
)

// Command returns the command, for Caddy to register.
func Command() caddycmd.Command {
	return caddycmd.Command{
		Name:  "sliding-ratelimit",
		Short: "Shows who is rate limited, frees them, and tries limits on logs",
		Long: `
Works with the zones of the sliding_ratelimit handler. All commands but replay
talk to a running Caddy through its admin endpoint.`,
		CobraFunc: func(parent *cobra.Command) {
			// Without a RunE, cobra would answer a mistyped command with help and success.
			parent.Args, parent.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
			parent.AddCommand(zonesCommand(), topCommand(), inspectCommand(), resetCommand(), replay.Command())
		},
	}
}

// adminCommand gives cmd the flags of all commands that use the admin endpoint.
func adminCommand(cmd *cobra.Command, run func(c *client, args []string) error) *cobra.Command {
	var address, config, adapter string
	c := new(client)
	cmd.Flags().StringVar(&address, "address", "", "Address of the admin endpoint, if not the default")
	cmd.Flags().StringVarP(&config, "config", "c", "", "Config file to take the admin address from")
	cmd.Flags().StringVarP(&adapter, "adapter", "a", "", "Name of the adapter for --config")
	cmd.Flags().BoolVar(&c.json, "json", false, "Print JSON instead of a table")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		cmd.SilenceUsage = true
		c.out = cmd.OutOrStdout()
		if c.address, err = caddycmd.DetermineAdminAPIAddress(address, nil, config, adapter); err != nil {
			return fmt.Errorf("finding the admin address: %w", err)
		}
		return run(c, args)
	}
	return cmd
}

func zonesCommand() *cobra.Command {
	return adminCommand(&cobra.Command{
		Use:   "zones",
		Short: "Lists the zones, with their rates and stores",
		Args:  cobra.NoArgs,
	}, func(c *client, _ []string) error {
		zones, err := c.zones()
		if err != nil {
			return err
		}
		return show(c, zones, printZones)
	})
}

func topCommand() *cobra.Command {
	var watch bool
	var limit int
	cmd := adminCommand(&cobra.Command{
		Use:   "top [<zone>]",
		Short: "Lists the keys that this node refused most lately",
		Long: `Lists the keys that this node refused most in the last 5 to 10 minutes, in one
zone or in all. Refusals in observe mode count too. Give a listed key to inspect
or reset as it is.`,
		Args: cobra.MaximumNArgs(1),
	}, func(c *client, args []string) error {
		once := func(clear bool) error {
			keys, err := c.top(args, limit)
			if err != nil {
				return err
			}
			if clear {
				_, _ = io.WriteString(c.out, "\x1b[H\x1b[2J") // a broken output shows in the next write
			}
			return show(c, keys, printTop)
		}
		if !watch {
			return once(false)
		}
		return everySecond(func() error { return once(!c.json && term.IsTerminal(int(os.Stdout.Fd()))) })
	})
	cmd.Flags().BoolVarP(&watch, "watch", "w", false, "Print the list again every second, until interrupted")
	cmd.Flags().IntVarP(&limit, "limit", "n", admin.DefaultTop, "How many keys to list")
	return cmd
}

func everySecond(do func() error) error {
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
		case <-time.After(time.Second):
		}
	}
}

const keyHelp = `

<key> is the value of the zone's key, with one argument for each placeholder; or
an address or a fingerprint, as logs and top show them. If it could be either,
the one with usage is meant. --ip and --fingerprint leave no doubt.`

// keyCommand adds the ways to name a key to an admin command.
func keyCommand(cmd *cobra.Command, run func(c *client, zone string, meanings []admin.Selector) error) *cobra.Command {
	var flagged admin.Selector
	cmd.Args = cobra.MinimumNArgs(1)
	cmd.Flags().StringVar(&flagged.IP, "ip", "", "Name the key by a client's address")
	cmd.Flags().StringVar(&flagged.Fingerprint, "fingerprint", "", "Name the key by its fingerprint")
	return adminCommand(cmd, func(c *client, args []string) error {
		zone, values := args[0], args[1:]
		if (len(values) > 0) == (flagged.IP+flagged.Fingerprint != "") {
			return errors.New("name the key once: after the zone, with --ip, or with --fingerprint")
		}
		if len(values) == 0 {
			return run(c, zone, []admin.Selector{flagged})
		}
		return run(c, zone, meaningsOf(values))
	})
}

func inspectCommand() *cobra.Command {
	var plan string
	cmd := keyCommand(&cobra.Command{
		Use:     "inspect <zone> <key>...",
		Short:   "Shows a key's usage of each window",
		Long:    "Shows a key's usage of each window, and any ban. It charges nothing." + keyHelp,
		Example: "  caddy sliding-ratelimit inspect login 203.0.113.7\n  caddy sliding-ratelimit inspect api \"$TOKEN\" --plan pro",
	}, func(c *client, zone string, meanings []admin.Selector) error {
		for i := range meanings {
			meanings[i].Plan = plan
		}
		usage, err := c.inspect(zone, meanings)
		if err != nil {
			return err
		}
		return show(c, usage, printUsage)
	})
	cmd.Flags().StringVar(&plan, "plan", "", "Show usage against this plan's rates, not the zone's own")
	return cmd
}

func resetCommand() *cobra.Command {
	return keyCommand(&cobra.Command{
		Use:   "reset <zone> <key>...",
		Short: "Clears a key's usage and lifts its ban",
		Long: `Clears a key's usage and lifts its ban. With a shared store that holds on every
node within a second; a zone in memory is reset on this node only.` + keyHelp,
		Example: "  caddy sliding-ratelimit reset login 203.0.113.7",
	}, func(c *client, zone string, meanings []admin.Selector) error {
		result, err := c.reset(zone, meanings)
		if err != nil {
			return err
		}
		return show(c, result, printReset)
	})
}
