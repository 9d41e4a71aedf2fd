package accesslog

import (
	"bytes"
	"errors"
	"io"

	"github.com/go-faster/jx"
)

// object is a JSON object's members, in order. They point into the line that was read.
type object []member

type member struct {
	name  []byte
	value jx.Raw
}

// get returns the first value with the name, or nil.
func (o object) get(name string) jx.Raw {
	for i := range o {
		if string(o[i].name) == name {
			return o[i].value
		}
	}
	return nil
}

func (o object) has(name string) bool { return o.get(name) != nil }

// record is a line's object, with the two inside it that hold Caddy's request. One pass reads all three.
type record struct {
	object
	request, headers object
}

// read reports whether data is one JSON object.
func (r *record) read(d *jx.Decoder, data []byte) bool {
	r.object, r.request, r.headers = r.object[:0], r.request[:0], r.headers[:0]
	d.ResetBytes(data)
	readHeaders := func() error { return r.headers.read(d, "", nil) }
	readRequest := func() error { return r.request.read(d, "headers", readHeaders) }
	return r.object.read(d, "request", readRequest) == nil && errors.Is(d.Skip(), io.EOF)
}

func (r *record) hasCaddyRequest() bool { return r.get("request").Type() == jx.Object }

var emptyObject = jx.Raw("{}")

// read leaves the first member named inner to readInner if it is an object, and keeps an empty one in its place.
func (o *object) read(d *jx.Decoder, inner string, readInner func() error) error {
	members, err := d.ObjIter()
	for err == nil && members.Next() {
		m := member{name: members.Key()}
		isInner := readInner != nil && string(m.name) == inner
		if isInner && d.Next() == jx.Object {
			m.value, err = emptyObject, readInner()
		} else {
			m.value, err = d.Raw()
		}
		if isInner {
			readInner = nil
		}
		*o = append(*o, m)
	}
	return errors.Join(err, members.Err())
}

func isString(value jx.Raw) bool { return len(value) > 0 && value[0] == '"' }

// unquote returns the content of a string, which may point into value, and nil for other values.
func unquote(value jx.Raw) []byte {
	switch {
	case !isString(value):
		return nil
	case bytes.IndexByte(value, '\\') < 0:
		return value[1 : len(value)-1]
	}
	content, _ := jx.DecodeBytes(value).StrAppend(make([]byte, 0, len(value))) // it was checked with its line
	return content
}

// text returns a copy of a string or a number, and nothing for other values.
func text(value jx.Raw) string {
	if !isString(value) && value.Type() == jx.Number {
		return string(value)
	}
	return string(unquote(value))
}
