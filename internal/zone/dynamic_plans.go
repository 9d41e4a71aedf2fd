package zone

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/printable"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// This file is the plans that are not in the config: those of rate_from and of grants.

const (
	// maxRatesText has room for the most rates with the longest numbers.
	maxRatesText = 256

	// maxDynamicSizes bounds the window sizes that the config does not have. Each takes room in every key that meets it.
	maxDynamicSizes = 32

	// maxDynamicPlans bounds each cache of plans. A plan that is not cached is built again.
	maxDynamicPlans = 10_000
)

type dynamicPlans struct {
	byText  planCache[string]
	byRates planCache[[store.MaxWindows]algorithms.Window]

	configured []int64 // sizes
	mu         sync.Mutex
	sizes      []int64
}

// planCache starts over when it is full.
type planCache[K comparable] struct {
	plans sync.Map
	added atomic.Int64
}

func (c *planCache[K]) get(key K) (p *Plan, found bool) {
	value, found := c.plans.Load(key)
	p, _ = value.(*Plan)
	return p, found
}

func (c *planCache[K]) add(key K, p *Plan) {
	if c.added.Add(1)%maxDynamicPlans == 0 {
		c.plans.Clear()
	}
	c.plans.Store(key, p)
}

// statedPlan returns the plan that a value of rate_from states, if it can be used.
func (z *Zone) statedPlan(text string) (p *Plan, stated bool) {
	text = strings.TrimSpace(text)
	switch {
	case text == "":
		return nil, false
	case strings.EqualFold(text, "unlimited"):
		return nil, true
	}
	if p, found := z.dynamic.byText.get(text); found {
		return p, true
	}
	rates, err := z.ReadRates(text)
	if err == nil {
		err = z.dynamic.admitSizes(rates)
	}
	if err != nil {
		if z.badRates.isDue(z.clock()) {
			z.Logger.Warn("a value of rate_from cannot be used, so the plan's or the zone's own rates apply", zap.String("error", printable.Text(err.Error())))
		}
		return nil, false
	}
	p = z.newPlan(rates)
	z.dynamic.byText.add(strings.Clone(text), p)
	return p, true
}

// GrantedPlan returns the plan that has the rates of limits.
func (z *Zone) GrantedPlan(limits *store.Limits) *Plan {
	var rates [store.MaxWindows]algorithms.Window
	for i := range limits.Rates() {
		rates[i] = limits.Rate(i)
	}
	p, found := z.dynamic.byRates.get(rates)
	if !found {
		p = z.newPlan(limits.AllRates())
		z.dynamic.byRates.add(rates, p)
	}
	return p
}

// ReadRates reads rates that the zone could have loaded with.
func (z *Zone) ReadRates(text string) ([]algorithms.Window, error) {
	if len(text) > maxRatesText {
		return nil, fmt.Errorf("the rates are %d bytes long; the most is %d", len(text), maxRatesText)
	}
	rates, err := rate.ParseList(text)
	if err != nil {
		return nil, err
	}
	if last := rates[len(rates)-1]; z.Lease && last.Size == store.Concurrent {
		return nil, fmt.Errorf("%s does not go with lease; put that rate in a zone of its own", rate.Format(last))
	}
	return rates, rate.CheckAlgorithm(z.Algorithm, rates)
}

// admitSizes takes on all the new sizes among the rates, or none.
func (l *dynamicPlans) admitSizes(rates []algorithms.Window) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	sizes := slices.Clip(l.sizes)
	for _, w := range rates {
		_, configured := slices.BinarySearch(l.configured, w.Size)
		if configured || calendar.IsSize(w.Size) || w.Size == store.Concurrent || slices.Contains(sizes, w.Size) {
			continue
		}
		if len(sizes) == maxDynamicSizes {
			return fmt.Errorf("the window of %s is one too many, as the zone has met %d sizes that its config lacks; keep to fewer, and reload", rate.Format(w), maxDynamicSizes)
		}
		sizes = append(sizes, w.Size)
	}
	l.sizes = sizes
	return nil
}
