package shared

import (
	"context"
	"slices"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/store"
)

// Backend knows one kind of server. It keeps no queue and sets no deadlines, and
// is safe for concurrent use.
//
// Calls travel in pipelines, which the backend names. A pipeline leads to one server,
// and has its own queue, connections and health. A store with one server routes to
// the pipeline named "".
type Backend interface {
	// Route returns the pipeline to the server that holds key. It must not block.
	Route(key store.Key) (pipeline string)

	// Shards returns each server's pipeline, with a key that is routed to it. It returns
	// none while the servers are still to be found.
	Shards() map[string]store.Key

	// Connections returns how many connections a pipeline may have, or 0 if its server is gone.
	Connections(pipeline string) int

	// LocksKeys reports whether a batch holds its keys from one round trip to the
	// next. Two batches in flight then never share a key.
	LocksKeys() bool

	// Connect opens a connection. Once ctx ends, nothing on it may block.
	Connect(ctx context.Context, pipeline string) (Conn, error)

	// Close is called last, when every connection is closed.
	Close()
}

// Conn is one connection. It is used by one goroutine, with the context that it
// was opened with.
type Conn interface {
	// Run gives every call its Result or its Err, and never repeats a call that may
	// have run: that call's Err is a store.InDoubt. It leaves the slice as it is, and
	// reports whether the connection can be used again.
	Run(ctx context.Context, calls []*Call) (usable bool)

	// Scanner lists the keys that this connection's server holds.
	store.Scanner

	Close()
}

// Call is an operation on its way through a Backend. While a batch runs, Result and Err
// belong to the backend. It must not write any other field, because the goroutine that
// keeps the deadlines reads them.
type Call struct {
	Op     store.Op
	Result store.Result
	Err    error

	// Probe is set for a call that tests its zone. Nothing wrong with another zone may fail it.
	Probe bool

	// Redirected is set for a call that a Temporary Retry sent to this pipeline.
	Redirected bool

	queued, deadline time.Duration // on the deadline clock
	dials            int           // how many connections had been begun when it was queued
	retries          int
	sent             bool // the server may have it
	released         bool // its caller has had an answer, if only a timeout
	done             chan error
	late             chan struct{} // for a call that was released in flight; closed when its batch ends
}

// Retry is the Err of a call that certainly did not run, and may well run on
// another connection or in another pipeline.
type Retry struct {
	Cause    error
	Pipeline string

	// Temporary says that the key is moving to the Pipeline's server, and is not routed there yet.
	Temporary bool

	// Stalled says that the server hung up because the node was too slow.
	Stalled bool
}

func (r *Retry) Error() string { return r.Cause.Error() }

func (r *Retry) Unwrap() error { return r.Cause }

// SetErr gives every call the same outcome.
func SetErr(calls []*Call, err error) {
	for _, c := range calls {
		c.Err = err
	}
}

// address names one stored key.
type address struct {
	key  store.Key
	zone Keyspace
}

func (c *Call) address() address { return address{c.Op.Key, KeyspaceOf(c.Op.Limits)} }

// GroupByKey splits calls into groups that each address one stored key, so that a backend
// can read and write the key once. It keeps their order. No call may be for metadata.
func GroupByKey(calls []*Call) [][]*Call {
	groups := make([][]*Call, 0, len(calls))
	if len(calls) == 1 {
		return append(groups, calls)
	}
	index := make(map[address]int, len(calls))
	for i, c := range calls {
		if g, seen := index[c.address()]; seen {
			groups[g] = append(groups[g], c)
			continue
		}
		index[c.address()] = len(groups)
		groups = append(groups, calls[i:i+1:i+1])
	}
	return groups
}

// HasTracking reports whether any of the calls has a Tracking.
func HasTracking(calls []*Call) bool {
	return slices.ContainsFunc(calls, func(c *Call) bool { return c.Op.Tracking != nil })
}
