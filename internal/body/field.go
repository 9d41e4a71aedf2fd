package body

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// Prefix begins the placeholder of a field.
const Prefix = "body."

// Field names a value in a body.
type Field struct {
	name string
	path []string // in JSON
	flat string   // in a form

	// TrustsType says that the backend goes by the headers: it decodes a compressed body, and never reads JSON or multipart as a URL-encoded form.
	TrustsType bool

	// Fold, unless it is nil, gives one spelling to the values that count as the same.
	Fold func(string) string
}

// selector matches what query languages have for an item of a list, for any key, for the root and for a quoted key.
var selector = regexp.MustCompile(`^(-?\d+|[*#$]|["'].*)$`)

// NewField reads a name such as a.b, or a[b].
func NewField(name string) (*Field, error) {
	path := strings.Split(strings.NewReplacer("[", ".", "]", "").Replace(name), ".")
	if slices.Contains(path, "") {
		return nil, fmt.Errorf("{%s%s} names no field; write it as in {body.username}, or {body.user.email} for a nested one", Prefix, name)
	}
	if i := slices.IndexFunc(path, selector.MatchString); i >= 0 {
		return nil, fmt.Errorf("{%s%s} cannot match JSON, because of %s; name a field by the keys of objects alone, as in {body.user.email}, or a form's a[1] as {body.a_1}", Prefix, name, path[i])
	}
	return &Field{name: name, path: path, flat: flattener.Replace(strings.Join(path, "_"))}, nil
}

func (f *Field) String() string { return f.name }

// Is reports whether a placeholder, without its braces, names the field.
func (f *Field) Is(placeholder string) bool { return placeholder == Prefix+f.name }

// oneOf returns the value on which all readings agree.
func (f *Field) oneOf(values []string) (string, Problem) {
	if len(values) == 0 {
		return "", 0
	}
	for _, other := range values[1:] {
		if f.Fold == nil || f.Fold(other) != f.Fold(values[0]) {
			return "", Unclear
		}
	}
	return values[0], 0
}

// PHP reads a.b and "a b" as a_b. It and Rack take quotes and escapes out of a part's name.
var flattener = strings.NewReplacer(".", "_", " ", "_", "'", "", `\`, "")

func isBracket(r rune) bool { return r == '[' || r == ']' }

// matches reports whether some backend would take a form's name for the field, or for
// an element of it. Some ignore case, and some nest at any run of brackets, as at a[b].
func (f *Field) matches(name string) (is, isInside bool) {
	name, _, _ = strings.Cut(name, "\x00")
	longest := 3 * len(f.flat) // a letter's other case can take more bytes
	var flat, joint string
	for segment := range strings.FieldsFuncSeq(flattener.Replace(strings.TrimLeft(name, " []")), isBracket) {
		if is || len(flat)+len(segment) > longest {
			return false, is
		}
		flat, joint = flat+joint+segment, "_"
		is = strings.EqualFold(flat, f.flat)
	}
	isList := strings.HasSuffix(strings.TrimRight(name, "]"), "[")
	return is && !isList, is && isList
}

// mayBegin rules most of a form's escaped names out cheaply, by their first character that no backend drops or replaces.
func (f *Field) mayBegin(escaped string) bool {
	first := func(text string) string {
		r, _ := utf8.DecodeRuneInString(strings.TrimLeft(text, `._ +'\[]`))
		return string(r)
	}
	begins := first(escaped)
	return begins == "%" || strings.EqualFold(begins, first(f.flat))
}
