package replay

import (
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
)

// report is the outcome of a replay. Scripts rely on its JSON names.
type report struct {
	Requests int64     `json:"requests"` // that were counted under a key
	Keys     int64     `json:"keys"`
	From     time.Time `json:"from"`
	To       time.Time `json:"to"`

	Skipped     int64            `json:"skipped"`
	Skips       []accesslog.Skip `json:"skips"`
	Filtered    int64            `json:"filtered"`
	MissingKey  int64            `json:"missing_key"`
	RedactedKey int64            `json:"redacted_key"`
	Late        int64            `json:"late"`
	FirstLate   *accesslog.Place `json:"first_late,omitempty"`
	Notes       []string         `json:"notes"`

	Peaks      []peakReport      `json:"peaks,omitempty"`
	Candidates []candidateReport `json:"candidates"`
}

// peakReport describes how busy keys get in a window. A percentile is also the
// smallest limit that leaves that share of the keys untouched.
type peakReport struct {
	period string

	Window     string `json:"window"`
	P50        int64  `json:"p50"`
	P90        int64  `json:"p90"`
	P99        int64  `json:"p99"`
	P999       int64  `json:"p99_9"`
	Max        int64  `json:"max"`
	BusiestKey string `json:"busiest_key"`
	Histogram  []bin  `json:"histogram"`
}

// bin counts the keys whose peak is from From to To, inclusive.
type bin struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
	Keys int64 `json:"keys"`
}

type candidateReport struct {
	Rate        string            `json:"rate"`
	Algorithm   string            `json:"algorithm"`
	Refused     int64             `json:"refused"`
	KeysRefused int64             `json:"keys_refused"`
	TopKeys     []keyReport       `json:"top_keys"`
	Timeline    timelineReport    `json:"timeline"`
	VersusLog   *comparisonReport `json:"versus_log,omitempty"`
}

type keyReport struct {
	Key      string `json:"key"`
	Requests int64  `json:"requests"`
	Refused  int64  `json:"refused"`
}

type timelineReport struct {
	Start   time.Time `json:"start"`
	Step    string    `json:"step"`
	Refused []int64   `json:"refused"`

	end time.Time
}

type comparisonReport struct {
	Differing          int64      `json:"differing"`
	OnlyLogRefused     int64      `json:"only_log_refused"`
	OnlyCounterRefused int64      `json:"only_counter_refused"`
	WorstOvershoot     *overshoot `json:"worst_overshoot"`
}

// overshoot is a span of one window in which the counter passed more than the limit.
type overshoot struct {
	Window string    `json:"window"`
	Limit  int64     `json:"limit"`
	Passed int64     `json:"passed"`
	Share  float64   `json:"share"` // of the limit, by which it was exceeded
	Key    string    `json:"key"`
	At     time.Time `json:"at"` // the end of the span
}
