package store

import (
	"fmt"
	"math"
	"net/netip"
)

// A shared store keeps a banned key's address and history as metadata. These names and
// texts are a stored format, which lua/bans.lua writes too.
const (
	AddressName = "address" // as in 192.0.2.1/32

	HistoryName   = "bans"
	historyFormat = "v1 %d %d" // the number of bans, and when that is forgotten
)

// HistoryLasts is how many milliseconds a History is kept after the last ban ends: a week.
const HistoryLasts = 7 * 24 * 60 * 60 * 1000

// BanTerms are what a Ban does beyond refusing its key, in the same atomic step and only
// if it begins. They never change once in use.
type BanTerms struct {
	// RepeatEnds replace the operation's Amount for a key that has been banned once, twice
	// and so on, and the last repeats. Without any, the key's History is left alone.
	RepeatEnds []int64

	// Address, unless it is the zero Prefix, is kept for as long as the ban lasts.
	Address netip.Prefix
}

// History is how many times a key has been banned, which counts until Ends, in Unix milliseconds.
type History struct {
	Bans uint8
	Ends int64
}

// ParseHistory reads stored text. Text that it cannot read is no history.
func ParseHistory(text string) (h History) {
	_, _ = fmt.Sscanf(text, historyFormat, &h.Bans, &h.Ends)
	return h
}

// Text returns what a shared store keeps.
func (h History) Text() string { return fmt.Sprintf(historyFormat, h.Bans, h.Ends) }

func (h History) bansAt(clock int64) uint8 {
	if h.Ends <= clock {
		return 0
	}
	return h.Bans
}

// Escalate returns the ban that a key's ledger is to run for op, which has BanTerms.
func (h History) Escalate(op *Op, clock int64) *Op {
	ban := *op
	if repeat := min(int(h.bansAt(clock)), len(op.BanTerms.RepeatEnds)); repeat > 0 {
		ban.Amount = op.BanTerms.RepeatEnds[repeat-1]
	}
	return &ban
}

// Without returns the history without its last ban.
func (h History) Without() History {
	if h.Bans <= 1 {
		return History{}
	}
	return History{h.Bans - 1, h.Ends}
}

// With returns the history with the ban that has just begun.
func (h History) With(began *Result) History {
	return History{Bans: min(h.bansAt(began.Clock), math.MaxUint8-1) + 1, Ends: began.BannedUntil + HistoryLasts}
}
