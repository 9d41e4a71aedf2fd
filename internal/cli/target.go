package cli

import (
	"errors"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

const keyHelp = `

<key> is the value of the zone's key, with one argument for each placeholder; or
an address or a fingerprint, as logs and lists show them. If it could be either,
the one with usage is meant. --ip and --fingerprint leave no doubt.`

// target is the key that a command's arguments name.
type target struct {
	*client
	zone string

	// meanings are the keys that the arguments may stand for.
	meanings []admin.Selector
}

// keyFlags are the ways to name a key besides its values.
type keyFlags struct{ admin.Selector }

func addKeyFlags(cmd *cobra.Command) *keyFlags {
	flags := new(keyFlags)
	cmd.Long += keyHelp
	cmd.Flags().StringVar(&flags.IP, "ip", "", "Name the key by a client's address")
	cmd.Flags().StringVar(&flags.Fingerprint, "fingerprint", "", "Name the key by its fingerprint")
	return flags
}

func (f *keyFlags) given() bool { return f.IP+f.Fingerprint != "" }

// meanings returns the keys that the flags or the values may stand for.
func (f *keyFlags) meanings(values []string) ([]admin.Selector, error) {
	switch {
	case (len(values) > 0) == f.given() || slices.Contains(values, ""):
		return nil, errors.New("name the zone, and then the key once: after the zone, with --ip, or with --fingerprint")
	case f.given():
		return []admin.Selector{f.Selector}, nil
	}
	return meaningsOf(values), nil
}

// keyCommand adds the ways to name a key to an admin command.
func keyCommand(cmd *cobra.Command, run func(target) error) *cobra.Command {
	flags := addKeyFlags(cmd)
	cmd.Args = cobra.MinimumNArgs(1)
	return adminCommand(cmd, func(c *client, args []string) error {
		meanings, err := flags.meanings(args[1:])
		if err != nil {
			return err
		}
		return run(target{c, args[0], meanings})
	})
}

// meaningsOf allows for an API token that looks just like a fingerprint, and a header that holds an address.
func meaningsOf(values []string) []admin.Selector {
	if !utf8.ValidString(strings.Join(values, " ")) {
		var raw admin.Selector
		for _, value := range values {
			raw.KeyBase64 = append(raw.KeyBase64, []byte(value))
		}
		return []admin.Selector{raw}
	}
	meanings := []admin.Selector{{Key: values}}
	if len(values) > 1 {
		return meanings
	}
	if _, isAddress := key.ParseRange(values[0]); isAddress {
		return append(meanings, admin.Selector{IP: values[0]})
	}
	if _, err := key.FromFingerprint(values[0]); err == nil {
		return append(meanings, admin.Selector{Fingerprint: values[0]})
	}
	return meanings
}

// candidate is a meaning that is a key of the zone.
type candidate struct {
	admin.Selector
	usage admin.Usage
}

// known reports whether the zone has anything on the key.
func (c candidate) known() bool {
	u := c.usage
	return u.Banned || u.Grant != nil || slices.ContainsFunc(u.Windows, func(w admin.WindowUsage) bool { return w.Used > 0 })
}

// inspect returns at least one candidate, and no key twice. The one that is most likely meant comes first.
func (t target) inspect(plan string) (found []candidate, err error) {
	for _, s := range t.meanings {
		var usage admin.Usage
		usage, err = post[admin.Usage](t.client, route(t.zone, "inspect"), admin.InspectRequest{Selector: s, Plan: plan})
		_, isNoKey := errors.AsType[badRequest](err)
		switch c := (candidate{s, usage}); {
		case isNoKey:
		case err != nil:
			return nil, err
		case len(found) == 0 || c.known() && !found[0].known():
			found = slices.Insert(found, 0, c)
		case usage.Fingerprint != found[0].usage.Fingerprint:
			found = append(found, c)
		}
	}
	if len(found) == 0 {
		return nil, err
	}
	return found, nil
}

// choose returns the key to act on, and says so if that is a guess.
func (t target) choose() (candidate, error) {
	found, err := t.inspect("")
	switch {
	case err != nil:
		return candidate{}, err
	case len(found) == 1 || found[0].known() && !found[1].known():
	case found[1].IP != "":
		t.note("It is taken as the value of the zone's key. For requests that lack one and are counted by their address, use --ip.")
	default:
		t.note("It is taken as the value of the zone's key. If it is a fingerprint, use --fingerprint.")
	}
	return found[0], nil
}
