package body

import (
	"bytes"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	jxerrors "github.com/go-faster/errors"
	"github.com/go-faster/jx"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/htmlindex"
)

// This file reads a body in each way that a backend might. Many backends go by the content and not by
// Content-Type, so a client could otherwise show the limiter one value and the backend another.

// The decoder would note a stack frame for each level of a body that is nested too deeply.
func init() { jxerrors.DisableTrace() }

var errUnclear = errors.New("the body is unclear")

// mostSpellings bounds the values that are kept of one field.
const mostSpellings = 4

// readings gathers the values of one field.
type readings struct {
	*Field
	values []string

	charset encoding.Encoding // nil for UTF-8
	inQuery bool
	inList  bool
}

// add records a value. It refuses invalid UTF-8 and NULs, which backends repair or cut short in
// different ways, and more values than mostSpellings.
func (rs *readings) add(value string) error {
	// Many backends ignore the charset, so text that can be UTF-8 is taken as that.
	if rs.charset != nil && !utf8.ValidString(value) {
		if decoded, err := rs.charset.NewDecoder().String(value); err == nil && !strings.ContainsRune(decoded, utf8.RuneError) {
			value = decoded
		}
	}
	switch {
	case rs.inQuery && value == "" || slices.Contains(rs.values, value):
	case len(rs.values) == mostSpellings || !utf8.ValidString(value) || strings.Contains(value, "\x00"):
		return errUnclear
	default:
		rs.values = append(rs.values, strings.Clone(value))
	}
	return nil
}

func (f *Field) valuesIn(r *http.Request, body []byte) ([]string, Problem) {
	rs := readings{Field: f}
	err := rs.readBody(r.Header, body)
	found := len(rs.values) > 0
	if rs.inQuery = true; err == nil && found {
		// Some backends also split a query on semicolons, where Go drops the whole pair.
		err = rs.readPairs(strings.ReplaceAll(r.URL.RawQuery, ";", "&"))
	}
	// JSON in UTF-16 or UTF-32 has a NUL that early, and could hide a form in its strings.
	if err != nil || found && slices.Contains(body[:min(len(body), 4)], 0) {
		return nil, Unclear
	}
	return rs.values, 0
}

func (rs *readings) readBody(header http.Header, body []byte) error {
	mediaType, boundary, err := rs.readType(header["Content-Type"])
	if err != nil {
		return errUnclear
	}
	text := bytes.TrimLeft(bytes.TrimPrefix(body, []byte("\ufeff")), " \t\r\n")
	if strings.Contains(mediaType, "json") || bytes.HasPrefix(text, []byte("{")) || bytes.HasPrefix(text, []byte("[")) && jx.Valid(text) {
		if err := rs.readJSON(text); err != nil {
			return err
		}
	}
	isMultipart := strings.HasPrefix(mediaType, "multipart/")
	switch {
	case strings.Contains(mediaType, "urlencoded"):
		err = rs.readForm(string(body))
	case rs.TrustsType && (isMultipart || strings.Contains(mediaType, "json")):
	case bytes.Contains(body, []byte("=")):
		err = rs.readPairs(string(body))
	}
	if err == nil && isMultipart {
		return rs.readMultipart(body, boundary)
	}
	return err
}

// isAnyOf reports whether a header is absent, or has one of the values.
func isAnyOf(lines []string, values ...string) bool {
	return len(lines) == 0 || len(lines) == 1 && (lines[0] == "" || slices.Contains(values, strings.ToLower(lines[0])))
}

// readType refuses a charset that is no superset of ASCII, and anything that could pass for a second boundary.
func (rs *readings) readType(lines []string) (mediaType, boundary string, err error) {
	if isAnyOf(lines) {
		return "", "", nil
	}
	mediaType, parameters, err := mime.ParseMediaType(lines[0])
	boundaries := strings.Count(strings.ToLower(lines[0]), "boundary") - strings.Count(strings.ToLower(parameters["boundary"]), "boundary")
	if len(lines) > 1 || boundaries > 1 || strings.Contains(lines[0], "*=") {
		return "", "", errUnclear
	}
	if label := parameters["charset"]; label != "" {
		charset, _ := htmlindex.Get(label)
		switch name, _ := htmlindex.Name(charset); name {
		case "", "replacement", "utf-16be", "utf-16le", "iso-2022-jp":
			return "", "", errUnclear
		case "utf-8":
		default:
			rs.charset = charset
		}
	}
	return mediaType, parameters["boundary"], err
}

// hidesEscape reports whether a backslash could be the second byte of a character, as in Shift JIS.
// Backends would then disagree on where a string ends.
func (rs *readings) hidesEscape(text []byte) bool {
	if _, oneByte := rs.charset.(*charmap.Charmap); oneByte || rs.charset == nil {
		return false
	}
	for i := 1; i < len(text); i++ {
		if text[i] == '\\' && text[i-1] >= utf8.RuneSelf {
			return true
		}
	}
	return false
}

func (rs *readings) readJSON(text []byte) error {
	d := jx.DecodeBytes(text)
	if err := rs.readValue(d, rs.path); err != nil {
		return err
	}
	if d.Skip() != io.EOF || rs.hidesEscape(text) { //nolint:errorlint // a wrapped one is the end of a second value
		return errUnclear
	}
	return nil
}

// readValue follows path, in any letter case, as Go's own decoder would.
func (rs *readings) readValue(d *jx.Decoder, path []string) error {
	switch kind := d.Next(); {
	case len(path) > 0 && kind == jx.Object:
		return d.ObjBytes(func(d *jx.Decoder, name []byte) error {
			if !bytes.EqualFold(name, []byte(path[0])) {
				return d.Skip()
			}
			return rs.readValue(d, path[1:])
		})
	case len(path) > 0 && kind == jx.Array:
		outer := rs.inList
		defer func() { rs.inList = outer }()
		rs.inList = true
		return d.Arr(func(d *jx.Decoder) error { return rs.readValue(d, path) })
	case len(path) > 0:
		return d.Skip()
	case rs.inList: // such as a batch of calls, which one charge would not cover
	case kind == jx.String:
		value, err := d.Str()
		return errors.Join(err, rs.add(value))
	case kind == jx.Null:
		return errors.Join(d.Null(), rs.add(""))
	case kind == jx.Number || kind == jx.Bool:
		raw, err := d.Raw()
		return errors.Join(err, rs.add(oneSpelling(strings.TrimSpace(string(raw)))))
	}
	return errUnclear
}

// oneSpelling writes 1e2 and 100.0 as 100. It leaves other numbers, true and false alone.
func oneSpelling(raw string) string {
	if number, err := strconv.ParseFloat(raw, 64); err == nil && strings.ContainsAny(raw, ".eE") {
		return strconv.FormatFloat(number, 'f', -1, 64)
	}
	return raw
}

// readPairs reads text that does not claim to be a form as the laxest backend would, which
// passes over what is malformed, takes any number of pairs, and may also split on semicolons.
func (rs *readings) readPairs(text string) error {
	for pair := range strings.SplitSeq(text, "&") {
		for part := range strings.SplitSeq(pair, ";") {
			escaped, _, hasValue := strings.Cut(part, "=")
			if !hasValue || !rs.mayBegin(escaped) {
				continue
			}
			name, _ := url.QueryUnescape(escaped)
			if is, isInside := rs.matches(name); is || isInside {
				if err := rs.readForm(pair); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (rs *readings) readForm(text string) error {
	form, err := url.ParseQuery(text)
	if err != nil {
		return err
	}
	for name, values := range form {
		is, isInside := rs.matches(name)
		if isInside || is && slices.ContainsFunc(values, func(value string) bool { return rs.add(value) != nil }) {
			return errUnclear
		}
	}
	return nil
}

func (rs *readings) readMultipart(body []byte, boundary string) error {
	parts := multipart.NewReader(bytes.NewReader(body), boundary)
	for boundaries := 1; ; boundaries++ {
		part, err := parts.NextRawPart()
		// Where Go has passed over a boundary, a laxer backend may find one more part.
		if err == io.EOF && bytes.Count(body, []byte("--"+boundary)) == boundaries {
			return nil
		}
		if err != nil {
			return errUnclear
		}
		if err := rs.readPart(part); err != nil {
			return err
		}
	}
}

func (rs *readings) readPart(part *multipart.Part) error {
	dispositions := part.Header["Content-Disposition"]
	// Only some backends read name*, in place of name.
	if len(dispositions) != 1 || part.FormName() == "" || strings.Contains(strings.ReplaceAll(strings.ToLower(dispositions[0]), "filename*", ""), "name*") {
		return errUnclear
	}
	is, isInside := rs.matches(part.FormName())
	if !is && !isInside {
		return nil
	}
	_, _, err := rs.readType(part.Header["Content-Type"])
	if err != nil || isInside || part.FileName() != "" || !isAnyOf(part.Header["Content-Transfer-Encoding"], "7bit", "8bit", "binary") {
		return errUnclear
	}
	value, err := io.ReadAll(part)
	return errors.Join(err, rs.add(string(value)))
}
