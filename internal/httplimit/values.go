package httplimit

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/key"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/reply"
)

const bodyVar = moduleName + ".body"

// bodyNeeds are what one handler reads from bodies.
type bodyNeeds struct {
	fields []*body.Field
	inKey  int // how many of the first fields belong to the key
	most   int64
}

// bodyNeeds trusts a body's type in front of an LLM's API. Such an API takes no URL-encoded
// forms, and its prompts may hold any text, such as a link with &model= in it.
func (g *Group) bodyNeeds(o Options) bodyNeeds {
	n := bodyNeeds{fields: g.BodyFields(o.CostBy), inKey: len(key.BodyFields(g.Key.Placeholders()...)), most: o.MaxBody}
	for i, field := range n.fields {
		if i < n.inKey {
			field.Fold = g.Key.Fold
		}
		field.TrustsType = o.Response == reply.OpenAI || g.CostBody.IsLLM()
	}
	return n
}

// bodyOf returns the request's body, which is read once for all zones.
func bodyOf(r *http.Request) *body.Body {
	b, taken := caddyhttp.GetVar(r.Context(), bodyVar).(*body.Body)
	if !taken {
		b = body.Take(r)
		b.Client = clientOf(r, nil)
		caddyhttp.SetVar(r.Context(), bodyVar, b)
	}
	return b
}

// releaseBody is deferred by a handler that may read the body.
func releaseBody(r *http.Request) {
	if b, taken := caddyhttp.GetVar(r.Context(), bodyVar).(*body.Body); taken {
		b.Release()
	}
}

// read finds the fields in the body. A zone that only observes cuts no client off.
// tooLate is for a request whose body a backend may be reading.
func (n *bodyNeeds) read(w http.ResponseWriter, r *http.Request, observing, tooLate bool) (key.Values, body.Problem) {
	var interrupt func()
	if !observing {
		interrupt = interrupter(w)
	}
	all := &withFields{Replacer: replacerOf(r), fields: n.fields, found: make([]string, len(n.fields))}
	if tooLate && caddyhttp.GetVar(r.Context(), bodyVar) == nil {
		return all, 0
	}
	b := bodyOf(r)
	problem := b.Fill(r, n.most, interrupt)
	for i := 0; i < len(n.fields) && problem == 0; i++ {
		all.found[i], problem = b.Value(r, n.fields[i], n.most)
		if problem != 0 || all.lacking == nil && i < n.inKey && strings.TrimSpace(all.found[i]) == "" {
			all.lacking = n.fields[i]
		}
	}
	return all, problem
}

// withFields keeps a body's fields out of the request's replacer, where a log could find them.
type withFields struct {
	*caddy.Replacer
	fields []*body.Field
	found  []string

	lacking *body.Field // the field that is unclear, or else the first of the key's that is missing
}

func (v *withFields) GetString(placeholder string) (value string, known bool) {
	for i, field := range v.fields {
		if field.Is(placeholder) {
			return v.found[i], true
		}
	}
	return v.Replacer.GetString(placeholder)
}
