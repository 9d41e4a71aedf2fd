package meter

import (
	"cmp"
	"slices"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
)

// Reading is what a response has said.
type Reading struct {
	// Usage is what the fields add up to, and Reported whether there were any.
	Usage    int64
	Reported bool

	// LacksPrompt is whether an LLM has reported no tokens for the prompt.
	LacksPrompt bool

	// Events counts a stream's events, or JSON values. Uncovered are those that Usage does not pay for.
	Events, Uncovered int64

	// Final is whether the stream has said that Usage is complete, so that it no longer matters how the
	// response ends.
	Final bool
}

// tally follows a response from event to event.
type tally struct {
	fields *Fields
	terms  []int64
	event  eventFacts

	events, uncovered int64
	reportedAt        int64 // the number of the last event with usage
	ownReported       bool
	finished, final   bool
}

// eventFacts are what the event that is being read has said.
type eventFacts struct {
	terms           []eventTerm
	finish, closing bool
}

type eventTerm struct {
	term  int
	value int64
}

// note takes a field's value. Those in the items of a list add up.
func (e *eventFacts) note(term int, value int64, inList bool) {
	switch i := slices.IndexFunc(e.terms, func(t eventTerm) bool { return t.term == term }); {
	case i < 0:
		e.terms = append(e.terms, eventTerm{term, value})
	case inList:
		e.terms[i].value = min(e.terms[i].value+value, algorithms.MaxUsage)
	default:
		e.terms[i].value = value
	}
}

func (t *tally) endEvent() {
	e, isLLM := &t.event, t.fields.IsLLM()
	t.events++
	rose := false
	for _, said := range e.terms {
		// Tokens are never taken back, so a later 0 is only a filler.
		if said.value > t.terms[said.term] || !isLLM {
			t.terms[said.term], rose = said.value, isLLM
		}
		t.reportedAt, t.ownReported = t.events, t.ownReported || slices.Contains(t.fields.own, said.term)
	}
	t.finished = t.finished || e.finish
	switch {
	case t.reportedAt == t.events && (t.finished || e.closing):
		t.uncovered, t.final = 0, true
	case e.closing:
		t.endStream()
	case rose: // a running total covers the events so far
		t.uncovered, t.final = 0, false
	default:
		t.uncovered, t.final = t.uncovered+1, false
	}
	*e = eventFacts{terms: e.terms[:0]}
}

// endStream is for a stream's own closing event. An LLM's usage in the first event cannot cover the output after it.
func (t *tally) endStream() {
	if t.final = t.reportedAt > 1 || t.reportedAt == 1 && (t.uncovered == 0 || !t.fields.IsLLM()); t.final {
		t.uncovered = 0
	}
}

func (t *tally) reading() Reading {
	r := Reading{Events: t.events, Uncovered: t.uncovered, Final: t.final}
	for _, f := range t.fields.formulas {
		output := t.sum(f.output)
		if r.Usage = cmp.Or(t.sum(f.total), min(t.sum(f.prompt)+output, algorithms.MaxUsage)); r.Usage > 0 {
			r.Reported, r.LacksPrompt = true, r.Usage <= output
			return r
		}
	}
	for _, term := range t.fields.own {
		r.Usage = min(r.Usage+t.terms[term], algorithms.MaxUsage)
	}
	// Some LLM servers send zeros where they have not counted.
	if r.Reported = t.ownReported; !r.Reported {
		r.LacksPrompt, r.Uncovered, r.Final = t.fields.IsLLM(), t.events, false
	}
	return r
}

func (t *tally) sum(quantities [][]int) (sum int64) {
	for _, terms := range quantities {
		var largest int64
		for _, term := range terms {
			largest = max(largest, t.terms[term])
		}
		sum = min(sum+largest, algorithms.MaxUsage)
	}
	return sum
}
