package store

// A shared store writes a commit record in the same atomic step as each batch. A connection
// has one batch in flight, so it overwrites its last record, until a batch gets no answer.
// That record then says whether the batch has run.
const (
	// CommitName is the name of such records among a zone's metadata.
	CommitName = "commit"

	shortestCommitLife, LongestCommitLife = 60_000, 20 * 60_000
)

// InDoubt is the error of an operation that may have run. After any other error it has not.
type InDoubt struct {
	Cause error

	// Ticket waits for any late answer, which takes no longer than the store's timeout.
	// It returns nil if nothing can tell what became of the operation.
	Ticket func() *Ticket
}

func (e *InDoubt) Error() string { return e.Cause.Error() }

func (e *InDoubt) Unwrap() error { return e.Cause }

// Doubt returns the error of an operation whose ticket is known already, and may be nil.
func Doubt(cause error, ticket *Ticket) *InDoubt {
	return &InDoubt{cause, func() *Ticket { return ticket }}
}

// Ticket is how an operation that was in doubt is resolved. Its JSON is a stored format.
type Ticket struct {
	// Record names the commit record, and Number the batch. Without a Record, Outcome is final.
	Record string `json:"record,omitempty"`
	Number int64  `json:"number,omitempty"`

	// Redis keeps the batch's reply in the record. Key is the place of the operation's key in the
	// reply, Offset where its result begins among the key's, and Position its place among equal operations.
	Key      int `json:"key,omitempty"`
	Offset   int `json:"offset,omitempty"`
	Position int `json:"position,omitempty"`

	// PostgreSQL's nodes decide before they commit, so they know the Outcome if it has run.
	Outcome Outcome `json:"outcome,omitzero"`
}

// Outcome is what became of an operation. The zero value means that it has not run, and never will.
type Outcome struct {
	Ran     bool    `json:"ran"`
	OK      bool    `json:"ok,omitempty"`
	Granted int64   `json:"granted,omitempty"`
	Receipt Receipt `json:"receipt,omitzero"`
}

// OutcomeOf returns the outcome of an operation that has run with the given result.
func OutcomeOf(result *Result) Outcome {
	return Outcome{Ran: true, OK: result.OK, Granted: result.Granted, Receipt: *result.Receipt()}
}

// Writes reports whether the operation can change its key's usage, ban or in-flight records.
func (op *Op) Writes() bool {
	return op.Amount != 0 || op.Kind == Ban || op.Kind == Forgive || op.Tracking != nil && op.Tracking.ID != 0
}

// CommitLife returns how many milliseconds the operation's commit record lasts at least.
func (op *Op) CommitLife() int64 {
	if op.Kind == Ban {
		return LongestCommitLife
	}
	return min(max(2*op.Limits.LongestWindow(), shortestCommitLife), LongestCommitLife)
}
