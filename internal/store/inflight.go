package store

// InFlightSuffix follows a zone's name in the stored keys of its in-flight records. No zone
// can have such a name, and a right to the zone's keys still covers it.
const InFlightSuffix = ":.open"

// InFlight is the record of a running request: its pending charge, its slot, or both.
type InFlight struct {
	// ID is random, and not 0.
	ID     uint64
	Amount int64
	Slot   bool

	// Generation and Time are those of the result that made the charge. Amount counts in
	// a window for at least as long as that charge does, and not after a reset. A slot
	// counts for as long as the record lasts.
	Generation uint32
	Time       int64
}

// Empty reports whether the record has neither a charge nor a slot.
func (f InFlight) Empty() bool { return f.Amount == 0 && !f.Slot }

// Tracking is what an operation does to its key's in-flight records. The usage and the
// records change and are read in one atomic step, or a charge that has just been given
// back could look settled.
//
// A Tracking never changes once in use.
type Tracking struct {
	// InFlight replaces the record with its ID, or removes the record if Empty. Without
	// an ID it does nothing. If the operation has a positive Amount, the store fills in
	// Generation and Time, and does nothing for a take that is refused.
	InFlight

	// Claim is for a take with a new record that holds a slot. The take is admitted only
	// if its Limits have a slot free. Any other Tracking is never refused.
	Claim bool

	// Life is how many milliseconds the record lasts unless it is replaced. It is the
	// same for all the records in one store.
	Life int64

	// Read asks for the result's Pending, unless the result is OK. ReadAlways asks in any case.
	Read, ReadAlways bool
}

// Reads reports whether a result is to have Pending.
func (t *Tracking) Reads(result *Result) bool { return t.ReadAlways || t.Read && !result.OK }

// IsTake reports whether the operation asks for admission.
func (op *Op) IsTake() bool { return op.Kind == Take || op.Kind == Attempt }

// Acquires reports whether the operation is a take of quota or a slot, and not a mere peek.
func (op *Op) Acquires() bool { return op.IsTake() && op.Amount > 0 || op.ClaimsSlot() }

// Lowers reports whether the operation takes usage away.
func (op *Op) Lowers() bool { return op.Amount < 0 || op.Kind == Forgive || op.Kind == Unban }

// ClaimsSlot reports whether the operation needs a free slot.
func (op *Op) ClaimsSlot() bool { return op.Tracking != nil && op.Tracking.Claim }

// CountsSlots reports whether the operation's result tells how many slots are held.
func (op *Op) CountsSlots() bool { return op.Tracking != nil && op.Limits.HasSlots }

// LacksSlot reports whether op claimed a slot and found none free.
func (r *Result) LacksSlot(op *Op) bool {
	return op.ClaimsSlot() && !r.OK && r.Running >= op.Limits.Slots
}
