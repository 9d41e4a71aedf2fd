package limiter

import (
	"net/netip"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// ban bans a key that d refuses, for the zone's duration or for the wait that its
// settled usage gives in a sliding window, if that is longer. A calendar window's could
// outlast an upgrade by weeks. If the store fails, the refusal stands without a ban.
func (l *Limiter) ban(refused *call, d decision.Decision, open openCharges, address netip.Prefix) decision.Decision {
	if l.Ban == 0 || d.Banned() || d.Wait() == algorithms.Never {
		return d
	}
	if refused.shared && (l.Settles() || refused.op.Tracking != nil && refused.op.Tracking.Read) && l.marksInDoubt(refused.op.Key) {
		return d
	}
	var wait int64
	for i, w := range d.Limits.Windows {
		if !calendar.IsSize(w.Size) {
			wait = max(wait, d.Status(i).Wait)
		}
	}
	if open != (openCharges{}) {
		wait = l.settledWait(refused, open)
	}
	endAfter := func(lasting int64) int64 { return max(refused.result.Now+lasting, refused.result.Clock+wait) }
	terms := &store.BanTerms{Address: address}
	for _, lasting := range l.RepeatBans {
		terms.RepeatEnds = append(terms.RepeatEnds, endAfter(lasting))
	}
	c := newCall(store.Op{
		Kind: store.Ban, Key: refused.op.Key, Limits: refused.op.Limits, Cost: refused.op.Cost, Receipt: refused.result.Receipt(),
		Amount: endAfter(l.Ban), BanTerms: terms,
	}, refused.shared)
	defer c.free()
	if l.change(c) != nil {
		return d
	}
	d.BanBegan = c.result.OK
	return d.WithBan(c.result.BannedUntil, refused.result.Clock)
}

// settledWait returns the wait that a refused call would have without the open
// charges. It asks the store about limits that are raised by as much, which takes
// those charges for the newest. Where they are not, the wait comes out short.
func (l *Limiter) settledWait(refused *call, open openCharges) int64 {
	raised := *refused.op.Limits
	raised.Windows = slices.Clone(raised.Windows)
	for i := range raised.Windows {
		raised.Windows[i].Limit += min(open[i], refused.status(i).Used)
	}
	c := newCall(store.Op{Kind: store.Take, Key: refused.op.Key, Limits: &raised, Cost: refused.op.Cost}, refused.shared)
	defer c.free()
	if l.do(c) != nil {
		return 0
	}
	var wait int64
	for i, w := range raised.Windows {
		// A window that only open charges fill may have got more of them since.
		if refused.overLimit(i, open) && !calendar.IsSize(w.Size) {
			wait = max(wait, c.status(i).Wait)
		}
	}
	if wait == 0 {
		return 0
	}
	return wait + c.result.Clock - refused.result.Clock
}

// Address returns that of a key which is banned, or the zero Prefix.
func (l *Limiter) Address(key store.Key, limits *store.Limits) netip.Prefix {
	if l.Shared == nil {
		return l.state.Table.BanRecord(key).Address
	}
	var result store.Result
	if l.remote.Do(&store.Op{Kind: store.Metadata, Key: key, Limits: limits, Metadata: &store.MetadataOp{Names: []string{store.AddressName}}}, &result) != nil {
		return netip.Prefix{}
	}
	address, _ := netip.ParsePrefix(result.Texts[0])
	return address
}

func (l *Limiter) forgetBanRecord(key store.Key, limits *store.Limits) error {
	erase := &store.MetadataOp{Names: []string{store.AddressName, store.HistoryName}, Writes: make([]store.Write, 2)}
	err := l.remote.Do(&store.Op{Kind: store.Metadata, Key: key, Limits: limits, Metadata: erase}, new(store.Result))
	if len(l.RepeatBans) == 0 {
		return nil // an address expires by itself
	}
	return err
}
