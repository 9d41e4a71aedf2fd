// Package body reads fields from a request's body, and leaves the body as it was for the backend.
package body

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Problem is why a body gives no answer. The zero value is none.
type Problem uint8

const (
	// Unclear bodies are compressed or malformed, or could be read in more than one way.
	Unclear Problem = iota + 1
	TooLarge
	TooSlow

	// NoRoom is the node's problem: it holds too many large bodies.
	NoRoom
)

// DefaultMax and LargestMax are bounds on a body's bytes.
const DefaultMax, LargestMax = 1 << 20, 64 << 20

const (
	// A buffer grows with what has arrived, and not with the length that a client declares.
	growth = 4

	// A body has minReadTimeout to arrive, and a second more for each bytesPerSecond that it may have.
	minReadTimeout = 10 * time.Second
	bytesPerSecond = 100 << 10
)

// Body stands in for a request's body, of which it has read the head.
type Body struct {
	rest io.ReadCloser

	// mu guards the fields below, since a proxy reads the body on a goroutine of its own.
	mu      sync.Mutex
	head    []byte
	end     error // what rest gave after head, if anything
	given   int   // how much of head has been read again
	begun   bool  // whether Read has been called
	answers []answer
	share
}

type answer struct {
	field   *Field
	values  []string // that its readings give, once each
	problem Problem
}

// Take replaces the request's body, and reads nothing yet.
func Take(r *http.Request) *Body {
	b := &Body{rest: r.Body}
	if r.Body == nil || r.Body == http.NoBody || r.ContentLength == 0 || r.Method == http.MethodConnect {
		b.end = io.EOF
		return b
	}
	r.Body = b
	return b
}

// String keeps the body out of anything that prints the request's variables.
func (*Body) String() string { return "" }

// Fill reads the body, unless it has more than most bytes. interrupt must end a read that is overdue.
// If interrupt is nil, an overdue read ends only when more bytes arrive, so such bodies may take only
// half the budget.
func (b *Body) Fill(r *http.Request, most int64, interrupt func()) Problem {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.ContentLength > most {
		return TooLarge
	}
	if b.end == nil && !b.begun {
		if r.ContentLength > 0 {
			most = r.ContentLength
		}
		if problem := b.readInTime(most, interrupt); problem != 0 {
			return problem
		}
	}
	switch _, overLimit := errors.AsType[*http.MaxBytesError](b.end); {
	case overLimit || int64(len(b.head)) > most:
		return TooLarge
	case b.end == nil || b.isWhole() || errors.Is(b.end, http.ErrBodyReadAfterClose):
		return 0 // a body that a backend has already read has no fields
	}
	return Unclear
}

// readInTime reads the body under a timer, and interrupts the read when the timer fires. It sets no
// deadline on the connection beforehand, since it could not restore the server's own.
func (b *Body) readInTime(most int64, interrupt func()) Problem {
	var overdue atomic.Bool
	var interrupting sync.WaitGroup
	interrupting.Add(1)
	timer := time.AfterFunc(minReadTimeout+time.Duration(most/bytesPerSecond)*time.Second, func() {
		defer interrupting.Done()
		overdue.Store(true)
		if interrupt != nil {
			interrupt()
		}
	})
	fits, room := true, int64(budget)
	if interrupt == nil {
		room /= 2
	}
	b.interrupt = interrupt
	for fits && b.end == nil && int64(len(b.head)) <= most && !overdue.Load() {
		fits = b.readMore(most, room)
	}
	switch gaveWay := b.arrived(); {
	case !timer.Stop():
		interrupting.Wait()
		return TooSlow
	case !fits || gaveWay:
		return NoRoom
	}
	return 0
}

// readMore reports whether the budget had room.
func (b *Body) readMore(most, room int64) bool {
	if len(b.head) == cap(b.head) {
		size := max(smallBytes, growth*int64(len(b.head)))
		if size >= most {
			size = most + 1 // room to find the end, or that there is more
		}
		if size > smallBytes+1 && !b.reserve(size, room) {
			return false
		}
		b.head = append(make([]byte, 0, size), b.head...)
	}
	n, err := b.rest.Read(b.head[len(b.head):cap(b.head)])
	b.head, b.end = b.head[:len(b.head)+n], err
	return true
}

// Release gives back the body's part of the budget, once the request has been served.
func (b *Body) Release() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.release()
}

// Value returns a field of a body that has been filled, or "" if it has none. most bounds the body once it is decoded.
func (b *Body) Value(r *http.Request, f *Field, most int64) (string, Problem) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.IndexFunc(b.answers, func(a answer) bool { return a.field.name == f.name && a.field.TrustsType == f.TrustsType })
	if i < 0 {
		a := answer{field: f}
		if b.isWhole() && len(b.head) > 0 {
			a.values, a.problem = b.valuesOf(r, f, most)
		}
		if a.problem != 0 && a.problem != Unclear {
			return "", a.problem // another zone may allow more
		}
		i, b.answers = len(b.answers), append(b.answers, a)
	}
	if problem := b.answers[i].problem; problem != 0 {
		return "", problem
	}
	return f.oneOf(b.answers[i].values)
}

// valuesOf returns a field's values. It decodes a compressed body only if the backend goes by the
// headers, since another backend could find a form in the compressed bytes.
func (b *Body) valuesOf(r *http.Request, f *Field, most int64) ([]string, Problem) {
	if isAnyOf(r.Header["Content-Encoding"], "identity") {
		return f.valuesIn(r, b.head)
	}
	decode := DecoderOf(r.Header)
	if decode == nil || !f.TrustsType {
		return nil, Unclear
	}
	reader, err := decode(bytes.NewReader(b.head))
	if err != nil {
		return nil, Unclear
	}
	decoded := &Body{rest: reader}
	defer func() { _ = reader.Close(); decoded.release() }()
	for decoded.end == nil && int64(len(decoded.head)) <= most {
		if !decoded.readMore(most, budget) {
			return nil, NoRoom
		}
	}
	switch {
	case int64(len(decoded.head)) > most:
		return nil, TooLarge
	case !decoded.isWhole():
		return nil, Unclear
	}
	return f.valuesIn(r, decoded.head)
}

// Read gives what the body would have, a failure included.
func (b *Body) Read(p []byte) (int, error) {
	if n, err := b.readHead(p); n > 0 || err != nil {
		return n, err
	}
	return b.rest.Read(p)
}

func (b *Body) readHead(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := copy(p, b.head[b.given:])
	b.given, b.begun = b.given+n, true
	if b.given < len(b.head) {
		return n, nil
	}
	// A response may stream for minutes, so a large body is not kept for zones that might yet ask.
	if len(b.head) > smallBytes {
		b.head, b.given = nil, 0
		b.release()
	}
	return n, b.end
}

// Close implements io.Closer.
func (b *Body) Close() error { return b.rest.Close() }

func (b *Body) isWhole() bool {
	return b.end == io.EOF //nolint:errorlint // an error that wraps it is a broken connection
}
