package backend

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/clock"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/rate"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// A journal is saved as JSON, with its times on the system's clock. The layout changes only together with journalVersion.
const journalVersion = 1

type savedJournal struct {
	Version int           `json:"version"`
	Limits  []savedLimits `json:"limits"`
	Changes []savedChange `json:"changes"`
}

type savedLimits struct {
	Rates      string `json:"rates"`
	Timezone   string `json:"timezone"`
	MaxEntries int64  `json:"max_entries"`
	NoBans     bool   `json:"no_bans,omitempty"`
}

type savedChange struct {
	Key    *store.Key `json:"key"`
	Limits int        `json:"limits"` // an index
	change
}

var errDamagedJournal = errors.New("it is cut short or damaged")

// IsStranded reports whether the journal has changes, and no config that could write them.
func (j *Journal) IsStranded() bool { return j.size.Load() > 0 && !j.isAttached() }

// Save moves the changes of a stranded journal to w, since each must be in one place only.
func (j *Journal) Save(w io.Writer) error {
	var keys []store.Key
	j.changes.Sample(math.MaxInt, func(key store.Key, _ changeList) { keys = append(keys, key) })
	saved, indexOf, offset := savedJournal{Version: journalVersion}, map[savedLimits]int{}, clock.Offset()
	for _, key := range keys {
		k := j.lock(key)
		list := k.list
		k.set(changeList{})
		k.unlock()
		for _, c := range list {
			limits := savedLimits{rate.FormatList(c.limits.AllRates()), c.limits.Calendar.String(), c.limits.MaxEntries, c.limits.NoBans}
			if _, known := indexOf[limits]; !known {
				indexOf[limits], saved.Limits = len(saved.Limits), append(saved.Limits, limits)
			}
			if c.Time += offset; c.Doubt != nil {
				c.Doubt.Ticket, c.Doubt.Time = c.Doubt.ticket(), c.Doubt.Time+offset
			}
			saved.Changes = append(saved.Changes, savedChange{&key, indexOf[limits], *c})
		}
	}
	return json.NewEncoder(w).Encode(saved)
}

// Load reads what Save wrote, and returns the function that adds it to the journal.
func (r *Remote) Load(from io.Reader, zone string, algorithm algorithms.Algorithm) (add func(), err error) {
	var saved savedJournal
	text, err := io.ReadAll(from)
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, &saved)
	if saved.Version > journalVersion {
		return nil, fmt.Errorf("it has format version %d, and this release reads %d", saved.Version, journalVersion)
	}
	if err != nil || saved.Version != journalVersion {
		return nil, errDamagedJournal
	}
	limits := make([]*store.Limits, len(saved.Limits))
	for i, l := range saved.Limits {
		rates, ratesErr := rate.ParseList(l.Rates)
		periods, err := calendar.Of(l.Timezone)
		if errors.Join(ratesErr, err, rate.CheckAlgorithm(algorithm, rates)) != nil || l.Timezone == "" || l.MaxEntries < 1 {
			return nil, errDamagedJournal
		}
		limits[i] = store.Limits{Zone: zone, Algorithm: algorithm, Calendar: periods, MaxEntries: l.MaxEntries, NoBans: l.NoBans}.WithRates(rates)
	}
	for _, c := range saved.Changes {
		if c.Key == nil || c.Time == 0 || c.Limits < 0 || c.Limits >= len(limits) || !c.isComplete() {
			return nil, errDamagedJournal
		}
	}
	return func() {
		offset := clock.Offset()
		for _, s := range saved.Changes {
			c := s.change
			if c.limits, c.Time = limits[s.Limits], c.Time-offset; c.Doubt != nil {
				c.Doubt.Time -= offset
			}
			r.keepDated(*s.Key, &c)
		}
	}, nil
}

// isComplete reports whether a saved change has all that its kind needs.
func (c *change) isComplete() bool {
	switch c.Kind {
	case store.Settle:
		getsReceipt := c.Doubt != nil && c.Doubt.Kind == store.Take
		return (c.Amount >= 0 || c.Receipt != nil || getsReceipt) && (c.Ban != nil || !c.MayBan)
	case store.Ban:
		return c.Ban != nil
	}
	return c.Kind == store.Forgive
}
