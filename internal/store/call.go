package store

import "time"

// Call is an operation on its way through a Backend.
type Call struct {
	Op     Op
	Result Result

	// Deadline is when the caller stops waiting.
	Deadline time.Time

	// Done receives the outcome. It has room for it, so Finish never blocks.
	Done chan error
}

// Finish hands the call back to its caller, who may reuse it at once.
func (c *Call) Finish(err error) { c.Done <- err }

// FinishAll finishes every call with the same outcome.
func FinishAll(calls []*Call, err error) {
	for _, c := range calls {
		c.Finish(err)
	}
}

// GroupByKey splits calls into groups that each address one stored key, so
// that a backend can read and write it once. It keeps their order.
func GroupByKey(calls []*Call) [][]*Call {
	type address struct {
		key       Key
		zone      string
		algorithm uint8
	}
	groups := make([][]*Call, 0, len(calls))
	if len(calls) == 1 {
		return append(groups, calls)
	}
	index := make(map[address]int, len(calls))
	for i, c := range calls {
		a := address{c.Op.Key, c.Op.Limits.Zone, uint8(c.Op.Limits.Algorithm)}
		if g, seen := index[a]; seen {
			groups[g] = append(groups[g], c)
			continue
		}
		index[a] = len(groups)
		groups = append(groups, calls[i:i+1:i+1])
	}
	return groups
}
