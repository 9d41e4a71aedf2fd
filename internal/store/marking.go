package store

// MarksSuffix makes a zone's name into that of its marks. No zone can have that name,
// and a right to the zone's keys still covers it. Stored keys carry it.
const MarksSuffix = ":.open"

// Mark says that a charge is still open.
type Mark struct {
	// ID is random, and not 0.
	ID     uint64
	Amount int64

	// Generation and Time are those of the result that made the charge. A mark counts
	// in a window for at least as long as that charge does, and not after a reset.
	Generation uint32
	Time       int64
}

// Marking is what an operation does to its key's marks, which are kept beside the key.
// Both change and are read in one atomic step, or a charge that has just been given
// back could look settled. A reset with a Marking forgets the marks too.
//
// A Marking never changes once in use.
type Marking struct {
	// Mark replaces the one with its ID, or removes that if its Amount is 0. Without
	// an ID it does nothing. If the operation has a positive Amount, the store fills in
	// Generation and Time, and does nothing for a take that is refused.
	Mark

	// Life is how many milliseconds the mark lasts unless it is replaced. It is the
	// same for all the marks in one store.
	Life int64

	// Read asks for the result's Open, unless the result is OK.
	Read bool
}

// IsTake reports whether the operation asks for admission.
func (op *Op) IsTake() bool { return op.Kind == Take || op.Kind == Attempt }

// ChargesIfAdmitted reports whether the operation is a take, and not a mere peek.
func (op *Op) ChargesIfAdmitted() bool { return op.IsTake() && op.Amount > 0 }
