package replay

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
)

// proxies finds the client behind a proxy as Caddy's trusted_proxies does, and
// counts what the notes say of that.
type proxies struct {
	trusted []netip.Prefix

	requests int64
	believed int64 // counted under the address that a proxy forwarded

	// doubted counts, by sender, the requests whose forwarded address was ignored.
	doubted map[netip.Addr]int64
}

func newProxies(c *setting.Checker, values []string) *proxies {
	p := &proxies{doubted: map[netip.Addr]int64{}}
	for _, word := range strings.Fields(strings.Join(values, " ")) {
		ranges := key.ParseRanges(word)
		if len(ranges) == 0 {
			c.Failf("--trusted-proxies", "%q is not an address, a range such as 10.0.0.0/8, or private_ranges", word)
		}
		p.trusted = append(p.trusted, ranges...)
	}
	return p
}

// clientOf returns the zero address if the entry has none.
func (p *proxies) clientOf(entry *accesslog.Entry) netip.Addr {
	p.requests++
	if !entry.Forwarded.IsValid() {
		return key.ParseAddress(entry.ClientIP)
	}
	sender, forwarded := key.ParseAddress(entry.RemoteIP), entry.Forwarded.Unmap()
	switch {
	// A server that logs a list as the client trusts it, unless the user says otherwise.
	case p.trusts(sender), entry.Listed && (len(p.trusted) == 0 || !sender.IsValid()):
		p.believed++
		return forwarded
	case sender.IsValid() && sender != forwarded:
		p.doubted[sender]++
	}
	return sender
}

func (p *proxies) trusts(sender netip.Addr) bool {
	return slices.ContainsFunc(p.trusted, func(prefix netip.Prefix) bool { return prefix.Contains(sender) })
}

func (p *proxies) notes() (notes []string) {
	switch {
	case len(p.trusted) == 0 && p.believed > 0:
		notes = append(notes, fmt.Sprintf("%s had a list of addresses as the client: counted under the first. "+
			"Caddy does that only for its trusted_proxies; give yours with --trusted-proxies.", count(p.believed, "request")))
	case len(p.trusted) > 0 && p.believed == 0:
		notes = append(notes, "--trusted-proxies found no client: no request from those addresses has a forwarded address left to read.")
	}
	if sender, requests := p.likelyProxy(); sender.IsValid() {
		notes = append(notes, fmt.Sprintf("%s had a forwarded address: counted under the sender's, most often %s. "+
			"If that is your proxy, add --trusted-proxies %[2]s.", count(requests, "request"), sender))
	}
	return notes
}

// likelyProxy returns the busiest doubted sender, and the requests of all of them. Anyone can
// send X-Forwarded-For, so public senders count only if they sent most of the log.
func (p *proxies) likelyProxy() (sender netip.Addr, requests int64) {
	senders := slices.Collect(maps.Keys(p.doubted))
	if 2*p.requestsOf(senders) <= p.requests {
		senders = slices.DeleteFunc(senders, func(a netip.Addr) bool { return !a.IsPrivate() && !a.IsLoopback() })
	}
	if len(senders) == 0 {
		return netip.Addr{}, 0
	}
	busiest := slices.MaxFunc(senders, func(a, b netip.Addr) int { return cmp.Or(cmp.Compare(p.doubted[a], p.doubted[b]), b.Compare(a)) })
	return busiest, p.requestsOf(senders)
}

func (p *proxies) requestsOf(senders []netip.Addr) (requests int64) {
	for _, sender := range senders {
		requests += p.doubted[sender]
	}
	return requests
}
