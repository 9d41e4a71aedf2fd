package limiter

import (
	"fmt"
	"math"
	"net/netip"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/memory"
)

// This file keeps a banned key's address, so that lists can show it, and the history of its bans.
// A shared store has them as notes, whose names and texts are a stored format. Where a note
// cannot be read or written, a list shows the fingerprint and a ban is a first one.
const (
	addressNote = "address" // as in 192.0.2.1/32

	historyNote   = "bans"
	historyFormat = "v1 %d %d" // the number of bans, and when that is forgotten

	// historyLasts is a week, from the end of the last ban.
	historyLasts = 7 * 24 * 60 * 60 * 1000
)

func (l *Limiter) readNote(key store.Key, limits *store.Limits, name string) string {
	var result store.Result
	if l.remote.Do(&store.Op{Kind: store.Metadata, Key: key, Limits: limits, Metadata: &store.MetadataOp{Names: []string{name}}}, &result) != nil {
		return ""
	}
	return result.Texts[0]
}

func (l *Limiter) writeNotes(key store.Key, limits *store.Limits, names []string, writes ...store.Write) error {
	return l.remote.Do(&store.Op{Kind: store.Metadata, Key: key, Limits: limits, Metadata: &store.MetadataOp{Names: names, Writes: writes}}, new(store.Result))
}

func (l *Limiter) forgetBanRecord(key store.Key, limits *store.Limits) error {
	err := l.writeNotes(key, limits, []string{addressNote, historyNote}, store.Write{}, store.Write{})
	if len(l.RepeatBans) == 0 {
		return nil // an address expires by itself
	}
	return err
}

// KeepAddress stores the address of a key whose ban d has begun.
func (l *Limiter) KeepAddress(key store.Key, address netip.Prefix, d decision.Decision) {
	switch {
	case !address.IsValid():
	case l.Shared == nil:
		l.local.EditBanRecord(key, func(r *memory.BanRecord) { r.Address = address })
	case d.Source == decision.FromStore:
		_ = l.writeNotes(key, d.Limits, []string{addressNote}, store.Write{Text: address.String(), Life: d.BanLeft})
	}
}

// Address returns what KeepAddress has stored, or the zero Prefix.
func (l *Limiter) Address(key store.Key, limits *store.Limits) netip.Prefix {
	if l.Shared == nil {
		return l.state.Table.BanRecord(key).Address
	}
	address, _ := netip.ParsePrefix(l.readNote(key, limits, addressNote))
	return address
}

// earlierBans returns how many of the key's bans still count, in the store that has refused it.
func (l *Limiter) earlierBans(refused *call) uint8 {
	var h store.History
	switch {
	case len(l.RepeatBans) == 0:
	case refused.shared:
		_, _ = fmt.Sscanf(l.readNote(refused.op.Key, refused.op.Limits, historyNote), historyFormat, &h.Bans, &h.Ends)
	default:
		h = l.state.Table.BanRecord(refused.op.Key).History
	}
	if h.Ends <= refused.result.Clock {
		return 0
	}
	return h.Bans
}

// countBan is only for the call that began a ban, so no two nodes count the same one.
func (l *Limiter) countBan(began *call, earlier uint8) {
	h := store.History{Bans: min(earlier, math.MaxUint8-1) + 1, Ends: began.result.BannedUntil + historyLasts}
	switch {
	case len(l.RepeatBans) == 0:
	case began.shared:
		_ = l.writeNotes(began.op.Key, began.op.Limits, []string{historyNote},
			store.Write{Text: fmt.Sprintf(historyFormat, h.Bans, h.Ends), Life: h.Ends - began.result.Clock})
	default:
		l.local.EditBanRecord(began.op.Key, func(r *memory.BanRecord) { r.History = h })
	}
}
