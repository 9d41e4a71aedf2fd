// Package cli is the command caddy sliding-ratelimit.
package cli

import (
	"cmp"
	"errors"
	"fmt"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay"
)

// Command returns the command, for Caddy to register.
func Command() caddycmd.Command {
	return caddycmd.Command{
		Name:  "sliding-ratelimit",
		Short: "Shows who is rate limited, acts on a key, and tries limits on logs",
		Long: `
Works with the zones of the sliding_ratelimit handler. All commands but replay
talk to a running Caddy through its admin endpoint.`,
		CobraFunc: func(parent *cobra.Command) {
			// Without a RunE, cobra would answer a mistyped command with help and success.
			parent.Args, parent.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
			parent.AddCommand(zonesCommand(), topCommand(), bansCommand(), grantsCommand(),
				inspectCommand(), resetCommand(), banCommand(), unbanCommand(), grantCommand(), revokeCommand(), replay.Command())
		},
	}
}

// adminCommand gives cmd the flags of all commands that use the admin endpoint.
func adminCommand(cmd *cobra.Command, run func(c *client, args []string) error) *cobra.Command {
	var config, adapter string
	var addresses []string
	c := new(client)
	cmd.Flags().StringArrayVar(&addresses, "address", nil, "Address of the admin endpoint, if not the default")
	cmd.Flags().StringVarP(&config, "config", "c", "", "Config file to take the admin address from")
	cmd.Flags().StringVarP(&adapter, "adapter", "a", "", "Name of the adapter for --config")
	cmd.Flags().BoolVar(&c.json, "json", false, "Print JSON instead of a table")
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		cmd.SilenceUsage = true
		c.out, c.err = cmd.OutOrStdout(), cmd.ErrOrStderr()
		if len(addresses) > 1 {
			if live, _ := cmd.Flags().GetBool("live"); !live {
				return errors.New("only top --live takes several --address flags")
			}
			c.others = addresses[1:]
		}
		if c.address, err = caddycmd.DetermineAdminAPIAddress(cmp.Or(addresses...), nil, config, adapter); err != nil {
			return fmt.Errorf("finding the admin address: %w", err)
		}
		return run(c, args)
	}
	return cmd
}
