// Package accesslog reads requests from access logs as people have them: in
// Caddy's JSON or console format, the Common or Combined one or nginx's JSON,
// compressed or not, and with other lines mixed in.
package accesslog

import (
	"fmt"
	"net/netip"
	"time"
)

// Options say what to read beyond the request line, and what a log cannot say
// of itself.
type Options struct {
	Headers []string // request headers, by their canonical names
	Fields  []string // top-level fields, as log_append writes them

	// TimeLayout is tried before the layouts that Caddy has names for.
	TimeLayout string

	// DurationUnit is the unit of durations that are numbers. Zero infers it.
	DurationUnit time.Duration
}

// Entry is one request. What the log does not record is empty.
type Entry struct {
	Place Place

	Logged   time.Time     // when the request ended, in a log that has durations
	Duration time.Duration // how long before that it began

	// WholeSeconds is set if the log's format drops the fractions of Logged.
	WholeSeconds bool

	ClientIP   string // whom the log takes for the client
	RemoteIP   string // who sent the request to the server
	ClientName string // a host name, logged in the place of both

	// Forwarded is the client's address as RemoteIP forwarded it. It is unset if Caddy has already found
	// the client behind a proxy.
	Forwarded netip.Addr
	// Listed is set if ClientIP and Forwarded are the first of a list of addresses.
	Listed bool

	Method, Host, URI, Proto string
	User                     string

	Headers [][]string // one for each of Options.Headers
	Fields  []string   // one for each of Options.Fields

	// bareDuration is a whole number whose unit only the lines around it can tell.
	bareDuration float64
}

// Start returns when the request began.
func (e *Entry) Start() time.Time {
	if e.WholeSeconds {
		// Fractions would spread one second's requests into the one before.
		return e.Logged.Add(-e.Duration.Round(time.Second))
	}
	return e.Logged.Add(-e.Duration)
}

// Place is a line of a file.
type Place struct {
	File string `json:"file"` // free of control characters
	Line int64  `json:"line"`
}

func (p Place) String() string { return fmt.Sprintf("%s:%d", p.File, p.Line) }
