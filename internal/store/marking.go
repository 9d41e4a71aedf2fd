package store

// Marking is what an operation does to its key's marks, in the same atomic step.
//
// A mark says that a charge is open. Marks are kept beside the key, as the usage of a
// second key with limits of its own, so they expire as usage does. Were the two
// written or read apart, a charge that has been given back could look settled.
//
// A take that is admitted is marked for its Amount. A reset forgets the marks too.
// A Marking never changes once in use.
type Marking struct {
	// Limits name the marks' zone and windows, with the key's own algorithm.
	// They refuse nothing, and may have one window more than MaxWindows.
	Limits *Limits

	// Release is taken off the mark that Receipt names, if that is still there.
	Release int64
	Receipt *Receipt

	// Renew is marked from now on, whatever the operation's outcome.
	Renew int64
}

// Marks are a key's marks after an operation.
type Marks struct {
	Generation uint32

	// Readings has one element for each window of the Marking. Only the counts
	// and the stamp are set. There are none if the store could not reach the marks,
	// and ran the operation without them.
	Readings []Reading
}

// Receipt returns what a release of this operation's mark must present.
func (h *Marks) Receipt() *Receipt { return newReceipt(h.Generation, h.Readings) }

// IsTake reports whether the operation asks for admission.
func (op *Op) IsTake() bool { return op.Kind == Take || op.Kind == Attempt }

// Marked returns what an operation with the given result adds to the marks.
func (op *Op) Marked(result *Result) int64 {
	if op.IsTake() && result.OK {
		return op.Amount + op.Marking.Renew
	}
	return op.Marking.Renew
}
