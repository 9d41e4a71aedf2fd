// Package live samples what a node is being asked, and only while an operator watches.
package live

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
)

const (
	mostSamplers = 16

	// longestText bounds what is kept of a path or a user agent, in bytes.
	longestText = 200
)

// ErrBusy is the error of a sample beyond mostSamplers.
var ErrBusy = errors.New("too many are watching this node")

// samplers is nil while nobody watches. It is replaced under changing.
var (
	samplers atomic.Pointer[[]*sampler]
	changing sync.Mutex
)

// IsWatched reports whether a sample is being taken, so that callers should report requests.
func IsWatched() bool { return samplers.Load() != nil }

// Request is a request that has reached a zone.
type Request struct {
	Zone        string
	Client      netip.Addr
	Path, Agent string

	// Again is whether the request has already reached an earlier zone.
	Again bool
}

type zoneKey struct {
	zone string
	key  key.Key
}

type sampler struct {
	zone string // empty for all

	requests, refused   atomic.Int64
	addresses, networks leaders[netip.Prefix]
	keys                leaders[zoneKey]
	paths, agents       leaders[string]
}

func each(zone string, note func(*sampler)) {
	if all := samplers.Load(); all != nil {
		for _, s := range *all {
			if s.zone == "" || s.zone == zone {
				note(s)
			}
		}
	}
}

// Arrived notes a request before it is decided, since it may then wait.
func Arrived(r *Request) {
	each(r.Zone, func(s *sampler) {
		if !r.Again || s.zone != "" {
			s.add(r, count{requests: 1})
		}
	})
}

// Decided notes a request's key, and whether it is refused.
func Decided(r *Request, k *key.Key, refused bool) {
	each(r.Zone, func(s *sampler) {
		ofKey := count{requests: 1}
		if refused {
			ofKey.refused = 1
			s.add(r, count{refused: 1})
		}
		if *k != (key.Key{}) {
			s.keys.add(zoneKey{r.Zone, *k}, ofKey)
		}
	})
}

func (s *sampler) add(r *Request, c count) {
	s.requests.Add(c.requests)
	s.refused.Add(c.refused)
	if r.Client.IsValid() {
		address, network := 32, 24
		if r.Client.Is6() {
			address, network = key.DefaultIPv6Prefix, 48
		}
		s.addresses.add(netip.PrefixFrom(r.Client, address).Masked(), c)
		s.networks.add(netip.PrefixFrom(r.Client, network).Masked(), c)
	}
	s.paths.add(r.Path[:min(len(r.Path), longestText)], c)
	s.agents.add(r.Agent[:min(len(r.Agent), longestText)], c)
}

// Rate is in requests a second, of which some are Refused. Its JSON is the admin API's.
type Rate struct {
	Name     string  `json:"name,omitempty"`
	Zone     string  `json:"zone,omitempty"` // of a key
	Requests float64 `json:"requests"`
	Refused  float64 `json:"refused"`
}

// Sample has the total rate, and the heaviest addresses, networks, keys, paths and user agents,
// heaviest first. Its JSON is the admin API's.
type Sample struct {
	Rate
	Addresses  []Rate `json:"addresses"`
	Networks   []Rate `json:"networks"`
	Keys       []Rate `json:"keys"`
	Paths      []Rate `json:"paths"`
	UserAgents []Rate `json:"user_agents"`
}

// Lists returns the sample's lists, in the order of its fields.
func (s *Sample) Lists() []*[]Rate {
	return []*[]Rate{&s.Addresses, &s.Networks, &s.Keys, &s.Paths, &s.UserAgents}
}

// Add merges another node's sample into s, and keeps at most limit rows in each list.
func (s *Sample) Add(other *Sample, limit int) {
	s.Requests, s.Refused = s.Requests+other.Requests, s.Refused+other.Refused
	for kind, list := range s.Lists() {
		sums := map[[2]string]Rate{}
		for _, r := range slices.Concat(*list, *other.Lists()[kind]) {
			sum := sums[[2]string{r.Zone, r.Name}]
			sums[[2]string{r.Zone, r.Name}] = Rate{r.Name, r.Zone, sum.Requests + r.Requests, sum.Refused + r.Refused}
		}
		merged := slices.AppendSeq([]Rate{}, maps.Values(sums))
		slices.SortFunc(merged, func(a, b Rate) int {
			return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Zone, b.Zone))
		})
		*list = merged[:min(limit, len(merged))]
	}
}

// Take samples one zone, or all for "", for a time or until ctx ends.
func Take(ctx context.Context, zone string, lasting time.Duration, limit int) (*Sample, error) {
	s := &sampler{zone: zone}
	s.paths.keep, s.agents.keep = strings.Clone, strings.Clone
	if !replaceSamplers(func(all []*sampler) []*sampler { return append(all, s) }) {
		return nil, ErrBusy
	}
	began := time.Now()
	select {
	case <-ctx.Done():
	case <-time.After(lasting):
	}
	replaceSamplers(func(all []*sampler) []*sampler {
		return slices.DeleteFunc(all, func(other *sampler) bool { return other == s })
	})

	seconds := time.Since(began).Seconds()
	address := func(p netip.Prefix) Rate { return Rate{Name: key.OfRange(p).String()} }
	text := func(text string) Rate {
		quoted := strconv.QuoteToASCII(text) // each character then takes one column
		return Rate{Name: cmp.Or(quoted[1:len(quoted)-1], "(none)")}
	}
	sample := new(Sample)
	sample.Add(&Sample{
		Rate:      count{s.requests.Load(), s.refused.Load()}.over(seconds, Rate{}),
		Addresses: s.addresses.rates(seconds, address), Networks: s.networks.rates(seconds, address),
		Keys:  s.keys.rates(seconds, func(k zoneKey) Rate { return Rate{Name: k.key.String(), Zone: k.zone} }),
		Paths: s.paths.rates(seconds, text), UserAgents: s.agents.rates(seconds, text),
	}, limit)
	return sample, nil
}

// replaceSamplers reports false, and changes nothing, if there would be too many.
func replaceSamplers(change func([]*sampler) []*sampler) bool {
	changing.Lock()
	defer changing.Unlock()
	switch all := change(slices.Clone(*cmp.Or(samplers.Load(), new([]*sampler)))); {
	case len(all) > mostSamplers:
		return false
	case len(all) == 0:
		samplers.Store(nil)
	default:
		samplers.Store(&all)
	}
	return true
}
