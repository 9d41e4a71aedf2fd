package redis

import (
	"crypto/rand"
	"strconv"
	"sync"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store/shared"
)

// commitRecord is the key in which a script leaves its reply. The zero value is none.
type commitRecord struct {
	name         string
	number, life int64
}

// commitRecords names the commit records of one connection.
type commitRecords struct {
	id     string // empty until the first round trip, and again once a ticket points to a record
	number int64  // of the round trip
	used   map[string]int
}

func (r *commitRecords) beginRoundTrip() {
	if r.id == "" {
		*r = commitRecords{id: rand.Text()[:13], used: map[string]int{}}
	}
	r.number++
	clear(r.used)
}

// recordFor returns the record of a command that is about to be sent.
func (c *conn) recordFor(cmd *command) (record commitRecord) {
	for _, calls := range cmd.keys {
		for _, call := range calls {
			if call.Op.Writes() {
				record.life = max(record.life, call.Op.CommitLife())
			}
		}
	}
	first := cmd.keys[0][0]
	if record.life == 0 || cmd.script == nil || cmd.keyAlone || first.Probe {
		return commitRecord{}
	}
	// One record serves all the keys of a slot, or there would be as many records as keys.
	name := c.Prefix + ":" + formatVersion + ":" + store.MetadataZone(first.Op.Limits.Zone, store.CommitName) + ":" + c.records.id
	if cmd.oneSlot {
		name += ":{" + slotTags()[slotOf(first.Op.Key)] + "}"
	}
	c.records.used[name]++
	record.name, record.number = name+":"+strconv.Itoa(c.records.used[name]), c.records.number
	return record
}

// slotTags has a hash tag for each slot.
var slotTags = sync.OnceValue(func() *[slotCount]string {
	tags := new([slotCount]string)
	for n, found := int64(0), 0; found < slotCount; n++ {
		tag := strconv.FormatInt(n, 36)
		if slot := slotOfTag([]byte(tag)); tags[slot] == "" {
			tags[slot] = tag
			found++
		}
	}
	return tags
})

// leaveInDoubt fails the calls of a command that may have run.
func (c *conn) leaveInDoubt(cmd *command, cause error) {
	c.records.id = ""
	for k, calls := range cmd.keys {
		offset := 0
		for run := range runs(calls) {
			for position, call := range run {
				var ticket *store.Ticket
				if cmd.record.name != "" {
					ticket = &store.Ticket{Record: cmd.record.name, Number: cmd.record.number, Key: k + 1, Offset: offset, Position: position}
				}
				call.Err = store.Doubt(cause, ticket)
			}
			offset += resultBytes(&run[0].Op)
		}
	}
}

// resolveArguments returns what lua/resolve.lua takes.
func (b *backend) resolveArguments(op *store.Op) []any {
	t := op.Ticket
	return []any{"eval", b.resolveScript, 2, b.keyName(op.Limits.Zone, op), t.Record, t.Number, t.Key, t.Offset + 1, t.Offset + resultBytes(op), store.LongestCommitLife}
}

func readOutcome(call *shared.Call, reply any) error {
	var r reader
	if r.packed, _ = reply.(string); r.packed == "" {
		call.Result.Outcome = new(store.Outcome)
		return nil
	}
	var result store.Result
	succeeded := r.readHead(0, &result)
	for range call.Op.Limits.Windows {
		result.Readings = append(result.Readings, r.reading(call.Op.Limits.Algorithm))
	}
	if r.bad {
		return errBadReply
	}
	result.OK, result.Granted = succeeded > int64(call.Op.Ticket.Position), succeeded
	call.Result.Outcome = new(store.OutcomeOf(&result))
	return nil
}
