package key

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/dustin/go-humanize/english"
)

// This file finds the key or the range that an operator names.

// IsClientAddress reports whether {client_ip} alone is the key.
func (t *Template) IsClientAddress() bool {
	return len(t.parts) == 1 && t.parts[0].source == fromClientIP
}

// RangeOf returns what a ban of some clients takes in: an IPv6 address stands for its network, in which a client can move at will.
func (t *Template) RangeOf(clients netip.Prefix) netip.Prefix {
	if !clients.IsSingleIP() || clients.Addr().Is4() {
		return clients
	}
	network := t.mask(clients.Addr())
	if network.Addr().Is4() {
		return netip.PrefixFrom(behindNAT64(clients.Addr()), 32)
	}
	return netip.PrefixFrom(clients.Addr(), max(network.Bits(), DefaultIPv6Prefix)).Masked()
}

// FromAddress returns the key of a client address, or of a range as keys show it.
func (t *Template) FromAddress(text string) (Key, error) {
	given, ok := ParseRange(text)
	if !ok {
		return Key{}, errors.New("the value is not an IP address")
	}
	masked := t.mask(given.Addr())
	if given.Addr().BitLen()-given.Bits() > masked.Addr().BitLen()-masked.Bits() {
		return Key{}, fmt.Errorf("%s spans many keys, as the zone counts each /%d apart", given, masked.Bits())
	}
	return addressKey(masked), nil
}

// FromValues returns the key of a request whose placeholders have these values.
func (t *Template) FromValues(values []string) (Key, error) {
	switch {
	case len(t.parts) == 0 && len(values) == 1 && strings.EqualFold(values[0], globalKey.label):
		return globalKey, nil
	case len(t.parts) == 0:
		return Key{}, errors.New(`the zone's only key is "global"`)
	case len(values) == 1 && values[0] == sharedKey.label:
		return sharedKey, nil
	case len(values) != len(t.parts):
		return Key{}, fmt.Errorf("the zone's key takes %s, for %v, but got %d; quote any text that has a space", english.Plural(len(t.parts), "value", ""), t.Placeholders(), len(values))
	}
	normal := make([]string, len(values))
	for i, p := range t.parts {
		normal[i] = t.normal(&p, values[i])
		if k, err := t.FromAddress(values[i]); err == nil && p.isHeader(viewerAddress) {
			normal[i] = k.String()
		}
		if p.isAddress() {
			k, err := t.FromAddress(values[i])
			if err != nil || len(t.parts) == 1 {
				return k, err
			}
			normal[i] = k.String()
		}
	}
	return t.valuesKey(normal), nil
}
