// Package meter finds a request's cost in its response, as that streams by.
package meter

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
)

const maxPaths = 16

// Fields are the JSON fields that add up to a cost.
type Fields struct {
	words []string
	root  node
	terms int // how many numbers are kept

	formulas []formula // of llm's APIs
	own      []int     // the terms of the config's own paths
	free     []string

	// hints are parts of the fields' names. Most events have none, and need no decoding.
	hints [][]byte
}

// formula is an API's usage. Each of its quantities is the largest of some terms.
type formula struct{ total, prompt, output [][]int }

// node is a place in a JSON value.
type node struct {
	children map[string]*node
	items    *node

	isTerm   bool
	term     int
	isFinish bool
	closing  []string // the values that end a stream
}

// String returns one spelling of the fields, which may be nil.
func (f *Fields) String() string {
	if f == nil {
		return "none"
	}
	return strings.Join(f.words, " ")
}

// IsLLM reports whether the fields, which may be nil, include those of llm.
func (f *Fields) IsLLM() bool { return f != nil && f.formulas != nil }

var pathPattern = regexp.MustCompile(`^[\pL\pN_@-]+(\.[\pL\pN_@-]+)*$`)

// ParseFields reads the word llm, and paths such as usage.credits.
func ParseFields(words []string) (*Fields, error) {
	f := &Fields{hints: [][]byte{[]byte(`\u`)}} // a name can be spelled with escapes
	for _, word := range words {
		if strings.EqualFold(word, "llm") {
			word = "llm"
		}
		switch {
		case slices.Contains(f.words, word):
			return nil, fmt.Errorf("%q is listed twice; keep one", word)
		case word == "llm":
			f.addAPIs()
		case slices.Contains([]string{"openai", "anthropic", "gemini", "ollama"}, strings.ToLower(word)):
			return nil, fmt.Errorf("%q would be read as a field's name; write llm, which knows that API", word)
		case !strings.ContainsFunc(word, func(r rune) bool { return unicode.IsLetter(r) || unicode.IsNumber(r) }):
			return nil, fmt.Errorf("%q is not a path, and there is no arithmetic: the fields are added up; list only those to add", word)
		case !pathPattern.MatchString(word):
			return nil, fmt.Errorf("%q is not a path; write llm, or the names that lead to a number with dots between them, as in usage.credits", word)
		case len(f.own) == maxPaths:
			return nil, fmt.Errorf("%d paths are too many; the most is %d", len(words), maxPaths)
		default:
			f.own = append(f.own, f.addTerm(word))
		}
		f.words = append(f.words, word)
	}
	slices.Sort(f.words)
	return f, nil
}

func (f *Fields) addAPIs() {
	for _, a := range apis {
		quantities := func(names string) (all [][]int) {
			for name := range strings.FieldsSeq(names) {
				var terms []int
				for at := range strings.FieldsSeq(a.usageAt) {
					terms = append(terms, f.addTerm(strings.TrimLeft(at+"."+name, ".")))
				}
				all = append(all, terms)
			}
			return all
		}
		f.formulas = append(f.formulas, formula{quantities(a.total), quantities(a.prompt), quantities(a.output)})
		f.free = append(f.free, strings.Fields(a.free)...)
		for path := range strings.FieldsSeq(a.finish) {
			f.root.at(path).isFinish = true
		}
		for pair := range strings.FieldsSeq(a.closing) {
			path, value, _ := strings.Cut(pair, "=")
			n := f.root.at(path)
			n.closing = append(n.closing, value)
		}
	}
}

func (f *Fields) addTerm(path string) int {
	n := f.root.at(path)
	if !n.isTerm {
		n.isTerm, n.term = true, f.terms
		f.terms++
	}
	if hint := hintOf(path); !slices.ContainsFunc(f.hints, func(other []byte) bool { return string(other) == hint }) {
		f.hints = append(f.hints, []byte(hint))
	}
	return n.term
}

// hintOf returns a part of a path. Each hint takes a pass over every event, so llm's paths
// share three, which begin with rare letters: those of tokens, eval_count and timings.
func hintOf(path string) string {
	for _, common := range []string{"ken", "val_", "gs"} {
		if strings.Contains(path, common) {
			return common
		}
	}
	return path[strings.LastIndexByte(path, '.')+1:] + `"`
}

// mayBeIn reports false for JSON that has none of the fields.
func (f *Fields) mayBeIn(json []byte) bool {
	return slices.ContainsFunc(f.hints, func(hint []byte) bool { return bytes.Contains(json, hint) })
}

// at returns the node at a path, which it adds if need be.
func (n *node) at(path string) *node {
	for segment := range strings.SplitSeq(path, ".") {
		name, isList := strings.CutSuffix(segment, "[]")
		if n.children == nil {
			n.children = map[string]*node{}
		}
		if n.children[name] == nil {
			n.children[name] = new(node)
		}
		if n = n.children[name]; isList {
			if n.items == nil {
				n.items = new(node)
			}
			n = n.items
		}
	}
	return n
}
