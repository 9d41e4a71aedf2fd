package replay

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/setting"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

type flags struct {
	rates     []string
	algorithm string
	timezone  string

	key                    string
	onMissingKey           string
	ipv4Prefix, ipv6Prefix int
	trustedProxies         []string
	showKeys               bool

	hosts, paths, methods []string

	horizon, timeFormat, durationFormat string

	json bool
}

func (f *flags) register(set *pflag.FlagSet) {
	set.SortFlags = false
	set.StringArrayVar(&f.rates, "rate", nil, "A candidate `rate`, such as 100/1m; commas join windows; repeat to compare")
	set.StringVar(&f.algorithm, "algorithm", "", "The candidates' algorithm: log, counter or both (default log)")
	set.StringVar(&f.timezone, "timezone", "UTC", "The time `zone` in which calendar-day and calendar-month begin")
	set.StringVar(&f.key, "key", "{client_ip}", "The key's `template`, as in a zone")
	set.StringVar(&f.onMissingKey, "on-missing-key", string(key.MissingIP), "For requests without the key: ip, skip, reject or shared")
	set.IntVar(&f.ipv4Prefix, "ipv4-prefix", key.DefaultIPv4Prefix, "Group IPv4 addresses by this many `bits`")
	set.IntVar(&f.ipv6Prefix, "ipv6-prefix", key.DefaultIPv6Prefix, "Group IPv6 addresses by this many `bits`")
	set.StringSliceVar(&f.trustedProxies, "trusted-proxies", nil, "Take the client from X-Forwarded-For behind these `proxies`: addresses, ranges or private_ranges")
	set.BoolVar(&f.showKeys, "show-keys", false, "Show keys as they are, not as fingerprints")
	set.StringSliceVar(&f.hosts, "host", nil, "Only requests for this `host`, as in Caddy's matcher; repeat for more")
	set.StringArrayVar(&f.paths, "path", nil, "Only requests for this `path`, as in Caddy's matcher; repeat for more")
	set.StringSliceVar(&f.methods, "method", nil, "Only requests with this `method`; repeat for more")
	set.StringVar(&f.horizon, "horizon", "5m", "The longest `duration` by which a line may follow its request's start")
	set.StringVar(&f.timeFormat, "time-format", "", "The log's time_format, if it is a `layout` of your own")
	set.StringVar(&f.durationFormat, "duration-format", "", "The log's duration_format: s, ms or ns (default inferred)")
	set.BoolVar(&f.json, "json", false, "Print JSON")
}

func (f *flags) newReplay() (*replay, error) {
	var c setting.Checker
	r := &replay{
		keyer:    f.newKeyer(&c),
		filters:  newFilters(&c, f.hosts, f.paths, f.methods),
		proxies:  newProxies(&c, f.trustedProxies),
		trials:   f.newTrials(&c),
		byDigest: map[store.Key]*client{},
	}
	horizon, err := rate.ParseDuration(f.horizon)
	c.Check("--horizon", err)
	unit := f.durationUnit(&c)
	if c.Err != nil {
		return nil, c.Err
	}
	needsURL := len(r.filters.all) > 0 || slices.ContainsFunc(r.keyer.template.Placeholders(), func(p key.Placeholder) bool { return p != key.ClientIP })
	r.request = newRequest(accesslog.Options{Headers: r.keyer.headers, Fields: r.keyer.fields, TimeLayout: f.timeFormat, DurationUnit: unit}, needsURL)
	r.sorter = sorter{horizon: horizon, capacity: maxWaiting, emit: r.decide}
	if len(r.trials) == 0 {
		r.profile = newProfile()
	}
	return r, nil
}

func (f *flags) newKeyer(c *setting.Checker) *keyer {
	onMissing, err := key.ParseMissing(f.onMissingKey)
	c.Check("--on-missing-key", err)
	if f.ipv4Prefix < 0 || f.ipv4Prefix > 32 {
		c.Failf("--ipv4-prefix", "%d is not from 0 to 32", f.ipv4Prefix)
	}
	if f.ipv6Prefix < 0 || f.ipv6Prefix > 128 {
		c.Failf("--ipv6-prefix", "%d is not from 0 to 128", f.ipv6Prefix)
	}
	keys, err := newKeyer(f.key, key.Options{IPv4Prefix: f.ipv4Prefix, IPv6Prefix: f.ipv6Prefix, OnMissing: onMissing, Show: f.showKeys})
	c.Check("--key", err)
	return keys
}

func (f *flags) newTrials(c *setting.Checker) (trials []*trial) {
	chosen := f.algorithms(c)
	periods, err := calendar.Of(f.timezone)
	c.Check("--timezone", err)
	for _, text := range f.rates {
		windows, err := rate.ParseList(text)
		c.Check("--rate", err)
		if err == nil && windows[len(windows)-1].Size == store.Concurrent {
			c.Failf("--rate", "%q cannot be replayed; give windows only, as in 100/1m", rate.Format(windows[len(windows)-1]))
		}
		for _, algorithm := range chosen {
			c.Check("--rate", rate.CheckAlgorithm(algorithm, windows))
		}
		trials = append(trials, newTrial(windows, periods, chosen))
	}
	return trials
}

func (f *flags) algorithms(c *setting.Checker) []algorithms.Algorithm {
	if f.algorithm != "" && len(f.rates) == 0 && c.Err == nil {
		c.Err = errors.New("--algorithm needs a candidate to run; add one, as in --rate 100/1m")
	}
	if strings.EqualFold(f.algorithm, "both") {
		return []algorithms.Algorithm{algorithms.Log, algorithms.Counter}
	}
	algorithm, err := rate.ParseAlgorithm(cmp.Or(f.algorithm, "log"))
	if err != nil {
		c.Failf("--algorithm", "%q is unknown; use log, counter or both", f.algorithm)
	}
	return []algorithms.Algorithm{algorithm}
}

// durationUnit returns 0 if the unit is to be inferred.
func (f *flags) durationUnit(c *setting.Checker) time.Duration {
	switch strings.ToLower(f.durationFormat) {
	case "", "string":
		return 0
	case "s", "second", "seconds":
		return time.Second
	case "ms", "milli", "millis":
		return time.Millisecond
	case "ns", "nano", "nanos":
		return time.Nanosecond
	}
	c.Failf("--duration-format", "%q is unknown; use s, ms or ns", f.durationFormat)
	return 0
}
