// Package store is the contract between a zone and the place that keeps its
// usage. Package storetest holds every implementation to it.
package store

import (
	"encoding/hex"
	"fmt"
	"math"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/calendar"
)

// MaxWindows is the most rates that one operation decides together.
const MaxWindows = 8

// Concurrent is the Size of the rate that counts running requests, and is no window.
// Derived zone names depend on this number.
const Concurrent = math.MaxInt64

// Store keeps usage. It keeps no limits: those come with each operation.
type Store interface {
	// Do runs one operation on one key, atomically, and is safe for concurrent
	// use. A refusal is a result. An error means that the store broke, and result is then
	// left as it was. The operation may have run only if the error is an InDoubt.
	Do(op *Op, result *Result) error
}

// Key is the digest of what is being limited.
type Key [16]byte

// String returns the key's fingerprint.
func (k Key) String() string { return hex.EncodeToString(k[:]) }

// MarshalText writes the fingerprint.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText reads a fingerprint.
func (k *Key) UnmarshalText(text []byte) error {
	digest, err := hex.DecodeString(string(text))
	if err != nil || len(digest) != len(k) {
		return fmt.Errorf("a fingerprint is %d hexadecimal digits", 2*len(k))
	}
	*k = Key(digest)
	return nil
}

// Limits are the rules for an operation. They never change once in use.
type Limits struct {
	// Zone and Algorithm together name a set of keys.
	Zone      string
	Algorithm algorithms.Algorithm

	// Windows have distinct sizes. Usage is kept for each size, and an
	// operation leaves the sizes that it does not name alone.
	Windows []algorithms.Window

	// Slots is how many of a key's requests may run at once, if HasSlots.
	Slots    int64
	HasSlots bool

	// Calendar has the periods of any calendar windows, which only a log may have.
	Calendar *calendar.Calendar

	// MaxEntries is the length beyond which a log merges entries.
	MaxEntries int64

	// NoBans disregards a stored ban, which an earlier config may have begun.
	NoBans bool
}

// Equal reports whether two limits are the same rules for the same keys.
func (l *Limits) Equal(other *Limits) bool {
	return l == other || l.Zone == other.Zone && l.Algorithm == other.Algorithm && l.SameRates(other) &&
		l.MaxEntries == other.MaxEntries && l.NoBans == other.NoBans && l.Calendar.String() == other.Calendar.String()
}

// SameRates reports whether two limits have the same windows and slots.
func (l *Limits) SameRates(other *Limits) bool {
	return slices.Equal(l.Windows, other.Windows) && l.Slots == other.Slots && l.HasSlots == other.HasSlots
}

// WithRates returns limits with the given windows and slots. A Concurrent rate must come last.
func (l Limits) WithRates(rates []algorithms.Window) *Limits {
	l.Windows, l.Slots, l.HasSlots = rates, 0, false
	if last := len(rates) - 1; last >= 0 && rates[last].Size == Concurrent {
		l.Windows, l.Slots, l.HasSlots = rates[:last], rates[last].Limit, true
	}
	return &l
}

// LongestWindow returns the size of the longest window, or 0 if there is none.
func (l *Limits) LongestWindow() (size int64) {
	for _, w := range l.Windows {
		size = max(size, w.Size)
	}
	return size
}

// Rates returns how many rates there are: the windows, and then any slots.
func (l *Limits) Rates() int {
	if l.HasSlots {
		return len(l.Windows) + 1
	}
	return len(l.Windows)
}

// AllRates returns the windows and then any slots, in a list that the caller must not change.
func (l *Limits) AllRates() []algorithms.Window {
	if !l.HasSlots {
		return l.Windows
	}
	return append(slices.Clip(l.Windows), l.Rate(len(l.Windows)))
}

// Rate returns element i of AllRates.
func (l *Limits) Rate(i int) algorithms.Window {
	if i == len(l.Windows) {
		return algorithms.Window{Limit: l.Slots, Size: Concurrent}
	}
	return l.Windows[i]
}

// Kind is what an operation does. The Lua scripts know these numbers.
type Kind uint8

const (
	// Take charges Amount to every window if the key is not banned and Cost
	// fits them all. Otherwise it writes nothing. A take of no Amount is a peek.
	Take Kind = iota

	// Attempt is a Take that charges Amount even when Cost does not fit,
	// unless the key is banned, or it claims a slot and finds none.
	Attempt

	// Settle corrects an earlier take. A positive Amount is charged now, even
	// past the limit. A negative Amount is returned to the entry or bucket that
	// Receipt names, if it is still there. A key that is left with no usage and no
	// ban is forgotten, so that refused requests take up no room.
	Settle

	// Ban refuses the key until the time in Amount. It does nothing if the key
	// is banned already, or was reset since Receipt. It has no Tracking. Without a Receipt
	// it bans even a key that the store does not hold, and its ends count from now.
	Ban

	// Reset forgets the key, and yields no result. It has no Tracking.
	Reset

	// Lease charges a block of quota for a node to spend: Amount, or the LeaseShare of
	// what remains if that is less. Amount is at least Cost, and a smaller block
	// is not granted, nor one for a banned key. A log dates the block at the end of its
	// Life, so that it counts for a whole window after it can last be spent.
	Lease

	// Survey reads the key's ban and its Usage of every window size that it has,
	// whichever the Limits name. It has no Tracking.
	Survey

	// Metadata reads or writes texts beside a key. Only shared stores keep any.
	Metadata

	// Forgive clears the usage of the Limits' windows, but for the pending charges, whose
	// receipts stay good. It leaves any ban. It needs a Tracking, which writes no record.
	Forgive

	// Resolve finds the Outcome of an operation on the same key and limits that was
	// InDoubt, and keeps it from running later. Only shared stores leave operations in doubt.
	Resolve

	// Unban ends the key's ban, and leaves its usage. It has no Tracking.
	Unban
)

// Op is one operation on one key.
type Op struct {
	Kind    Kind
	Key     Key
	Limits  *Limits
	Cost    int64 // 1 to algorithms.MaxUsage
	Amount  int64
	Receipt *Receipt

	// Terms are for a Lease. Any other charge may have a Life too, which dates it in the same
	// way. A negative Life dates the charge back, as far as the log's newest entry.
	Terms Terms

	// Tracking is nil if the operation leaves the key's in-flight records alone.
	Tracking *Tracking

	BanTerms *BanTerms   // may be set for a Ban
	Metadata *MetadataOp // for the Kind of that name
	Ticket   *Ticket     // for a Resolve

	// Spared are the in-flight records that a Forgive finds. The store fills them in.
	Spared []InFlight
}

// Receipt says where a charge went.
type Receipt struct {
	Generation uint32            `json:"generation"`
	Stamps     [MaxWindows]int64 `json:"stamps"`
}

// Result is the state of a key after an operation.
type Result struct {
	// OK is whether a take was admitted, a ban began or was ended, a lease was granted, or metadata was written.
	OK bool

	// Generation tells this life of the key from those before a reset. It is
	// 0 for a key that the store does not hold.
	Generation uint32

	// Clock is the store's time. Now is the time of the decision: Clock, or the
	// key's last change if that is later.
	Clock, Now int64

	// BannedUntil is later than Now during a ban, and otherwise 0.
	BannedUntil int64

	// Granted is the size of a lease.
	Granted int64

	// Readings has one element for each window. Its capacity is reused.
	Readings []Reading

	// Pending is how much of each window's usage may yet be given back, if a Tracking asked
	// for it. It can include takes that ran just afterwards. It never changes.
	Pending []int64

	// Running is how many of the key's slots are held, if the operation CountsSlots.
	Running int64

	// Untracked is whether the store could not reach the in-flight records, and ran the
	// operation without its Tracking. An operation that claims a slot fails instead.
	Untracked bool

	// Usage is what a Survey found, and Texts are the metadata that was read. They never change.
	Usage []Usage
	Texts []string

	// Outcome is what a Resolve found.
	Outcome *Outcome
}

// Reading is the usage of one window. FitEntry is 0 when the result is OK.
type Reading struct {
	algorithms.Reading

	// Stamp is the log entry or bucket that the operation charged, or 0.
	Stamp int64
}

// Receipt returns what a refund of this result's charge must present.
func (r *Result) Receipt() *Receipt {
	receipt := &Receipt{Generation: r.Generation}
	for i, reading := range r.Readings {
		receipt.Stamps[i] = reading.Stamp
	}
	return receipt
}

// Status interprets the reading of window i for op.
func (r *Result) Status(op *Op, i int) algorithms.Status {
	cost := op.Cost
	if r.OK {
		cost = 0
	}
	return op.Limits.Algorithm.Status(op.Limits.Windows[i], r.Readings[i].Reading, cost, r.Now, r.Clock)
}

// Set makes r a copy of other that shares none of its readings.
func (r *Result) Set(other *Result) {
	readings := append(r.Readings[:0], other.Readings...)
	*r = *other
	r.Readings = readings
}
