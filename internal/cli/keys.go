package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
)

// This file is the commands that are about one key.

const reachHelp = `
With a shared store that holds on every node within a second. A zone in memory
changes on this node only.`

func inspectCommand() *cobra.Command {
	var plan string
	cmd := keyCommand(&cobra.Command{
		Use:     "inspect <zone> <key>...",
		Short:   "Shows a key's usage of each window",
		Long:    "Shows a key's usage of each window, and any ban or grant. It charges nothing.",
		Example: "  caddy sliding-ratelimit inspect login 203.0.113.7\n  caddy sliding-ratelimit inspect api \"$TOKEN\" --plan pro",
	}, func(t target) error {
		found, err := t.inspect(plan)
		if err != nil {
			return err
		}
		err = show(t.client, found[0].usage, printUsage)
		if plan != "" && found[0].usage.Plan == "" {
			t.note("The zone has no plan %q, so these are its own rates.%s", plan, t.someOfItsPlans())
		}
		return err
	})
	cmd.Flags().StringVar(&plan, "plan", "", "Show usage against this plan's rates, not the zone's own")
	return cmd
}

func (t target) someOfItsPlans() string {
	const most = 20
	zones, _ := get[[]admin.ZoneInfo](t.client, admin.ZonesPath) // it is only a hint
	for _, z := range zones {
		if plans := slices.Sorted(maps.Keys(z.Plans)); z.Name == t.zone && len(plans) > 0 {
			return fmt.Sprintf(" Its plans include %q.", plans[:min(len(plans), most)])
		}
	}
	return ""
}

func resetCommand() *cobra.Command {
	return keyCommand(&cobra.Command{
		Use:     "reset <zone> <key>...",
		Short:   "Clears a key's usage and lifts its ban",
		Long:    "Clears a key's usage, and lifts an automatic ban or an operator's. A grant stays." + reachHelp,
		Example: "  caddy sliding-ratelimit reset login 203.0.113.7",
	}, func(t target) error {
		result, err := t.reset()
		if err != nil {
			return err
		}
		return show(t.client, result, printReset)
	})
}

// reset resets the key. If the arguments could mean two keys and both have usage, it resets both, and
// reports on the key that inspect would show.
func (t target) reset() (reported admin.ResetResult, err error) {
	meanings := t.meanings
	if len(meanings) > 1 {
		// If the store is down, each is still reset on the node, which then says so.
		if found, err := t.inspect(""); err == nil {
			// A reset is logged, so a token must not be tried as a fingerprint in vain.
			meanings = []admin.Selector{found[0].Selector}
			if len(found) > 1 && found[1].known() {
				meanings = append(meanings, found[1].Selector)
			}
		}
	}
	var mistake error
	for _, s := range slices.Backward(meanings) {
		result, failure := post[admin.ResetResult](t.client, route(t.zone, "reset"), s)
		if _, isNoKey := errors.AsType[badRequest](failure); isNoKey {
			mistake = cmp.Or(mistake, failure)
		} else {
			reported, err = result, cmp.Or(err, failure)
		}
	}
	if !reported.Reset {
		return reported, cmp.Or(err, mistake)
	}
	return reported, err
}

func addTermFlags(cmd *cobra.Command, to *admin.BanRequest) {
	cmd.Flags().StringVar(&to.For, "for", "", "How long it lasts, as in 24h or 7d (required)")
	cmd.Flags().StringVar(&to.Reason, "reason", "", "A note for lists and the log, which no client sees")
	_ = cmd.MarkFlagRequired("for") // it exists
}

// change posts a request once the key in it has been chosen, and shows the reply. It returns how the key stood before.
func change[Reply, Body any](t target, action string, body *Body, key *admin.Selector, fill func(*table, Reply)) (before admin.Usage, err error) {
	chosen, err := t.choose()
	if err != nil {
		return before, err
	}
	*key = chosen.Selector
	result, err := post[Reply](t.client, route(t.zone, action), body)
	if err != nil {
		return before, err
	}
	err = show(t.client, result, fill)
	if !chosen.known() {
		t.note("The zone has no usage of this key. If it should have, check the spelling.")
	}
	return chosen.usage, err
}

func grantCommand() *cobra.Command {
	var request admin.GrantRequest
	cmd := keyCommand(&cobra.Command{
		Use:   "grant <zone> <key>... (--rate <rate>... | --unlimited) --for <duration>",
		Short: "Gives a key other rates for a time",
		Long: `Gives a key other rates for a time, in place of any earlier grant. A rate replaces
the key's own for that window, or is added. Its other windows go on counting.` + reachHelp,
		Example: `  caddy sliding-ratelimit grant api acme --rate 5000/1m --for 48h --reason "launch week"`,
	}, func(t target) error {
		before, err := change(t, "grant", &request, &request.Selector, printGrant)
		if before.Grant != nil {
			t.note("It replaces the grant of %s, which had %s left.", granted(*before.Grant), seconds(before.Grant.EndsIn))
		}
		if before.OperatorBan != nil || before.Banned && !request.Unlimited {
			t.note("The key is banned for another %s, which a grant does not change. unban lifts the ban.", seconds(before.BanEndsIn))
		}
		return err
	})
	addTermFlags(cmd, &request.BanRequest)
	cmd.Flags().StringArrayVar(&request.Rates, "rate", nil, "A rate, as in 5000/1m; repeat the flag for more")
	cmd.Flags().BoolVar(&request.Unlimited, "unlimited", false, "Lift every limit, and count nothing meanwhile")
	return cmd
}

func revokeCommand() *cobra.Command {
	var request admin.Selector
	return keyCommand(&cobra.Command{
		Use:   "revoke <zone> <key>...",
		Short: "Ends a key's grant",
		Long:  "Ends a key's grant, so that its own rates apply again. Its usage stays." + reachHelp,
	}, func(t target) error {
		_, err := change(t, "revoke", &request, &request, printRevoke)
		return err
	})
}
