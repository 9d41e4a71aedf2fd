package postgres

import (
	"crypto/rand"
	"slices"
	"strconv"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// commitRecord is the row in which a connection's transactions leave their number.
type commitRecord struct {
	key    string // empty until the first writing transaction, and again once a ticket points to it
	number int64
	row    *row // of the running transaction; nil if it cannot write
}

// begin adds the record to the rows of a transaction that may write.
func (r *commitRecord) begin(locked rows, calls []*shared.Call) {
	r.row = nil
	if !slices.ContainsFunc(calls, func(c *shared.Call) bool { return c.Op.Writes() && !c.Probe }) {
		return
	}
	if r.key == "" {
		r.key = store.MetadataZone("", store.CommitName) + ":" + rand.Text()
	}
	r.number++
	r.row = locked.named(r.key)
}

func (r *commitRecord) isLocked() bool { return r.row != nil && r.row.err == nil }

// write stores the transaction's number. Call it only if other rows have changed.
func (r *commitRecord) write(clock int64) {
	if r.isLocked() {
		r.row.set(commitText(r.number), clock+store.LongestCommitLife)
	}
}

func commitText(number int64) string { return "v1 " + strconv.FormatInt(number, 10) }

// leaveInDoubt fails the calls that a transaction has run, when its commit may have happened.
func (r *commitRecord) leaveInDoubt(calls []*shared.Call, cause error) {
	for _, call := range calls {
		switch {
		case call.Err != nil:
		case r.isLocked():
			call.Err = store.Doubt(cause, &store.Ticket{Record: r.key, Number: r.number, Outcome: store.OutcomeOf(&call.Result)})
		default:
			call.Err = store.Doubt(cause, nil)
		}
	}
	r.key = ""
}

// resolve reads a commit record. It needs the lock on the call's key, which the
// transaction in doubt has held until its end.
func resolve(call *shared.Call, unlocked rows) {
	ticket, outcome := call.Op.Ticket, new(store.Outcome)
	if string(unlocked[ticket.Record].state) == commitText(ticket.Number) {
		*outcome = ticket.Outcome
	}
	call.Result.Outcome = outcome
}
