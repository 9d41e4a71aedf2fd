package store

// Holding is what an operation does to its key's holds, in the same atomic step.
//
// A hold marks a charge as open. Holds are kept beside the key, as the usage of a
// second key with limits of its own, so they expire as usage does. Were the two
// written or read apart, a charge that has been given back could look settled.
//
// A take that is admitted is held for its Amount. A reset forgets the holds too.
// A Holding never changes once in use.
type Holding struct {
	// Limits name the holds' zone and windows, with the key's own algorithm.
	// They refuse nothing.
	Limits *Limits

	// Release is taken off the hold that Receipt names, if that is still there.
	Release int64
	Receipt *Receipt

	// Renew is held from now on, whatever the operation's outcome.
	Renew int64
}

// Holds are a key's holds after an operation.
type Holds struct {
	Generation uint32

	// Readings has one element for each window of the Holding. Only the counts
	// and the stamp are set. There are none if the store could not reach the holds,
	// and ran the operation without them.
	Readings []Reading
}

// Receipt returns what a release of this operation's hold must present.
func (h *Holds) Receipt() *Receipt { return newReceipt(h.Generation, h.Readings) }

// IsTake reports whether the operation asks for admission.
func (op *Op) IsTake() bool { return op.Kind == Take || op.Kind == Attempt }

// Held returns what an operation with the given result adds to the holds.
func (op *Op) Held(result *Result) int64 {
	if op.IsTake() && result.OK {
		return op.Amount + op.Holding.Renew
	}
	return op.Holding.Renew
}
