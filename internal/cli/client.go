package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/admin"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
)

// client talks to one admin endpoint.
type client struct {
	address string
	json    bool
	out     io.Writer
}

// call gets path, or posts the selector to it if there is one.
func call[Reply any](c *client, path string, selector *admin.Selector) (reply Reply, err error) {
	method, body := http.MethodGet, io.Reader(nil)
	if selector != nil {
		encoded, _ := json.Marshal(selector) // it holds only strings
		method, body = http.MethodPost, bytes.NewReader(encoded)
	}
	// Each request has a transport of its own, so a kept connection would leak.
	response, err := caddycmd.AdminAPIRequest(c.address, method, admin.ZonesPath+path, http.Header{"Connection": {"close"}}, body)
	if err != nil {
		var failure struct{ Error string }
		if _, body, _ := strings.Cut(err.Error(), "{"); json.Unmarshal([]byte("{"+body), &failure) == nil && failure.Error != "" {
			return reply, errors.New(printable.Text(failure.Error))
		}
		return reply, fmt.Errorf("asking Caddy at %s: %s", c.address, printable.Text(strings.TrimSpace(err.Error())))
	}
	defer func() { _ = response.Body.Close() }()
	return reply, json.NewDecoder(response.Body).Decode(&reply)
}

func route(zone, action string) string { return "/" + url.PathEscape(zone) + "/" + action }

func (c *client) zones() ([]admin.ZoneInfo, error) { return call[[]admin.ZoneInfo](c, "", nil) }

// zoneKey is a line of top.
type zoneKey struct {
	Zone string `json:"zone"`
	admin.TopKey
}

// top merges the lists of the given zones, or of all.
func (c *client) top(zones []string, limit int) ([]zoneKey, error) {
	if len(zones) == 0 {
		all, err := c.zones()
		if err != nil {
			return nil, err
		}
		for _, zone := range all {
			zones = append(zones, zone.Name)
		}
	}
	merged := []zoneKey{}
	for _, zone := range zones {
		keys, err := call[[]admin.TopKey](c, route(zone, "top")+"?limit="+strconv.Itoa(limit), nil)
		if err != nil {
			return nil, err
		}
		for _, k := range keys {
			merged = append(merged, zoneKey{zone, k})
		}
	}
	slices.SortStableFunc(merged, func(a, b zoneKey) int { return cmp.Compare(b.Refusals, a.Refusals) })
	return merged[:min(max(0, limit), len(merged))], nil
}

// meaningsOf returns the keys that the arguments may stand for. An API token
// can look just like a fingerprint, and a header can hold an address.
func meaningsOf(values []string) []admin.Selector {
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

// inspect returns the first meaning that has usage, or else the first that is a key at all.
func (c *client) inspect(zone string, meanings []admin.Selector) (first admin.Usage, err error) {
	for _, meaning := range meanings {
		usage, failure := call[admin.Usage](c, route(zone, "inspect"), &meaning)
		switch {
		case failure != nil:
			err = failure
		case usage.Banned || slices.ContainsFunc(usage.Windows, func(w admin.WindowUsage) bool { return w.Used > 0 }):
			return usage, nil
		case first.Zone == "":
			first = usage
		}
	}
	if first.Zone != "" {
		return first, nil
	}
	return first, err
}

// reset resets every meaning, since usage under a plan's own window sizes does
// not show which one is meant. It reports on the one that inspect would show.
func (c *client) reset(zone string, meanings []admin.Selector) (reported admin.ResetResult, err error) {
	var meant admin.Usage
	if len(meanings) > 1 {
		meant, _ = c.inspect(zone, meanings) // if the store is down, the reset says so
	}
	for _, meaning := range meanings {
		result, failure := call[admin.ResetResult](c, route(zone, "reset"), &meaning)
		if failure != nil {
			err = failure
		} else if len(meanings) == 1 || result.Fingerprint == meant.Fingerprint {
			reported = result
		}
	}
	if reported.Reset {
		return reported, nil
	}
	return reported, cmp.Or(err, errors.New("the store failed during the reset; try again"))
}
