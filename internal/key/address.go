package key

import (
	"fmt"
	"net/http"
	"net/netip"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/gaissmai/bart"
)

// ParseAddress returns the address in text without a zone, and an IPv4 one in its own
// form. It is the zero address if there is none.
func ParseAddress(text string) netip.Addr {
	address, _ := netip.ParseAddr(text)
	return address.Unmap().WithZone("")
}

// ClientAddress returns Caddy's {client_ip}, as ParseAddress reads it.
func ClientAddress(r *http.Request) netip.Addr {
	return ParseAddress(caddy.ToString(caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey)))
}

// ParseRange reads a CIDR range or a single address.
func ParseRange(text string) (netip.Prefix, bool) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		address := ParseAddress(text)
		return netip.PrefixFrom(address, address.BitLen()), address.IsValid()
	}
	if prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return prefix.Masked(), true
}

// ParseRanges reads what ParseRange does, or the word private_ranges. It returns none for other text.
func ParseRanges(text string) (prefixes []netip.Prefix) {
	texts := []string{text}
	if strings.EqualFold(text, "private_ranges") {
		texts = caddyhttp.PrivateRangesCIDR()
	}
	for _, text := range texts {
		if prefix, ok := ParseRange(text); ok {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

// A NAT64 gateway gives IPv4 clients addresses in these. In the second, which is for local
// use, it may put the IPv4 address anywhere.
var nat64, localNAT64 = netip.MustParsePrefix("64:ff9b::/96"), netip.MustParsePrefix("64:ff9b:1::/48")

// behindNAT64 returns the IPv4 address that a NAT64 one stands for, and any other as it is.
func behindNAT64(address netip.Addr) netip.Addr {
	if nat64.Contains(address) {
		// RFC 6052 allows only public addresses there, so no client can pass for a private one.
		if inner := netip.AddrFrom4([4]byte(address.AsSlice()[12:])); inner.IsGlobalUnicast() && !inner.IsPrivate() {
			return inner
		}
	}
	return address
}

// Ranges gives each of many ranges a value. A lookup takes about as long for any number of them.
type Ranges[V any] struct{ bart.Table[V] }

// Of returns the value of the narrowest range that holds a client.
func (r *Ranges[V]) Of(client netip.Addr) (value V, found bool) {
	if inner := behindNAT64(client); inner != client {
		if value, found = r.Lookup(inner); found {
			return value, true
		}
	}
	return r.Lookup(client)
}

// Over returns the values of all the ranges that contain the whole of clients.
func (r *Ranges[V]) Over(clients netip.Prefix) (values []V) {
	if inner := behindNAT64(clients.Addr()); clients.IsSingleIP() && inner != clients.Addr() {
		values = r.Over(netip.PrefixFrom(inner, inner.BitLen()))
	}
	if r.Contains(clients.Addr()) {
		for _, value := range r.Supernets(clients) {
			values = append(values, value)
		}
	}
	return values
}

// ParseBannable reads what ParseRange does, unless so wide a ban is likely a slip.
func ParseBannable(text string) (netip.Prefix, error) {
	const widestIPv4, widestIPv6 = 8, 16
	clients, ok := ParseRange(text)
	switch {
	case !ok:
		return clients, fmt.Errorf("%.60q is not an address, or a range such as 198.51.100.0/24", text)
	case clients.Bits() < widestIPv4 || clients.Addr().Is6() && clients.Bits() < widestIPv6:
		return clients, fmt.Errorf("%s is too wide; the widest is /%d, or /%d in IPv6", clients, widestIPv4, widestIPv6)
	}
	return clients, nil
}
