package replay

import (
	"io"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/replay/accesslog"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// client is all that is kept of a key for the whole replay.
type client struct {
	key      key.Key
	index    int // in the order of first requests
	requests int64
}

// replay leads each entry through the filters, the proxies, the keyer and the
// sorter, and then to the trials or, if there are none, to the profile.
type replay struct {
	request *request
	filters *filters
	proxies *proxies
	keyer   *keyer
	sorter  sorter
	trials  []*trial
	profile *profile

	byDigest map[store.Key]*client
	clients  []*client // those with a request that was replayed

	wholeSeconds bool
	report       report
}

func (r *replay) run(sources []accesslog.Source, progress io.Writer) (*report, error) {
	summary, err := accesslog.Read(sources, r.request.options, progress, r.visit)
	if err != nil {
		return nil, err
	}
	if err := r.filters.whyNoMatch(); err != nil {
		return nil, err
	}
	if err := r.keyer.whyNoKey(); err != nil {
		return nil, err
	}
	r.sorter.flush()
	return r.finish(summary, accesslog.Omissions(sources)), nil
}

func (r *replay) visit(entry *accesslog.Entry) {
	r.request.fill(entry)
	if !r.filters.match(r.request.HTTP) {
		r.report.Filtered++
		return
	}
	r.request.ClientIP = r.proxies.clientOf(entry)
	k, counted := r.keyer.keyOf(r.request)
	if !counted {
		return
	}
	c := r.byDigest[k.Digest]
	if c == nil {
		c = &client{key: k}
		r.byDigest[k.Digest] = c
	}
	r.wholeSeconds = r.wholeSeconds || entry.WholeSeconds

	if !r.sorter.add(arrival{at: entry.Start().UnixMilli(), client: c}, entry.Logged.UnixMilli()) {
		r.report.Late++
		if r.report.FirstLate == nil {
			r.report.FirstLate = new(entry.Place)
		}
	}
}

func (r *replay) decide(a arrival) {
	r.report.Requests++
	if r.report.Requests == 1 {
		r.report.From = timeOf(a.at)
	}
	a.client.requests++
	if a.client.requests == 1 {
		a.client.index = len(r.clients)
		r.clients = append(r.clients, a.client)
	}
	for _, t := range r.trials {
		t.add(a)
	}
	if r.profile != nil {
		r.profile.add(a)
	}
}

func (r *replay) finish(summary accesslog.Summary, omissions []accesslog.Omission) *report {
	report := &r.report
	report.Keys = int64(len(r.clients))
	report.To = timeOf(r.sorter.emitted)
	report.MissingKey, report.RedactedKey = r.keyer.missing, r.keyer.redacted
	report.Skips = summary.Skips
	for _, skip := range summary.Skips {
		report.Skipped += skip.Lines
	}
	report.Candidates = []candidateReport{}
	for _, t := range r.trials {
		report.Candidates = append(report.Candidates, t.report()...)
	}
	if r.profile != nil {
		report.Peaks = r.profile.report(r.clients)
	}
	report.Notes = r.notes(summary, omissions)
	return report
}

func timeOf(millis int64) time.Time { return time.UnixMilli(millis).UTC() }
