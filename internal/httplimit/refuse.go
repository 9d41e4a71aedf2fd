package httplimit

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter/decision"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

// Response is a way to refuse.
type Response string

// The choices of response.
const (
	RespondAuto    Response = "auto"
	RespondJSON    Response = "json"
	RespondProblem Response = "problem"
	RespondError   Response = "error"
	RespondHTML    Response = "html"
	RespondOpenAI  Response = "openai"
)

// reason is why a request is refused.
type reason struct {
	code, problemType, title string
	status                   int    // 0 for the handler's own
	noRetry                  string // the message when there is no time to retry at
}

const problemTypes = "https://iana.org/assignments/http-problem-types#"

var (
	overLimit   = &reason{"rate_limited", problemTypes + "quota-exceeded", "Quota exceeded", 0, "This request exceeds the limit"}
	unavailable = &reason{"limiter_unavailable", problemTypes + "temporary-reduced-capacity", "Temporarily reduced capacity", http.StatusServiceUnavailable, ""}
	keyless     = &reason{"missing_key", "about:blank", "Bad Request", http.StatusBadRequest, "The request's rate limit key is missing or ambiguous"}

	bodyReasons = map[body.Problem]*reason{
		body.Unclear:  {"invalid_body", "about:blank", "Bad Request", http.StatusBadRequest, "The request's body is malformed or compressed, or gives a field in more than one way"},
		body.TooLarge: {"body_too_large", "about:blank", "Content Too Large", http.StatusRequestEntityTooLarge, "The request's body is too large"},
		body.TooSlow:  {"body_timeout", "about:blank", "Request Timeout", http.StatusRequestTimeout, "The request's body did not arrive in time"},
		body.NoRoom:   unavailable,
	}
)

// naming returns a reason for a 400 that names the field at fault, since the client can mend that.
func (why *reason) naming(field *body.Field) *reason {
	named := *why
	switch why {
	case keyless:
		named.noRetry = "The request's body gives no " + field.String()
	case bodyReasons[body.Unclear]:
		named.noRetry = strings.Replace(why.noRetry, "a field", field.String(), 1)
	default:
		return why
	}
	return &named
}

func (v *visit) reason() *reason {
	switch {
	case v.problem != 0:
		return bodyReasons[v.problem]
	case v.decision.Outcome == decision.Keyless:
		return keyless
	case v.decision.Outcome == decision.Unavailable:
		return unavailable
	}
	return overLimit
}

func (why refusal) message() string {
	switch why.retryAfter {
	case 0:
		return why.noRetry
	case 1:
		return "Try again in 1 second"
	}
	return "Try again in " + strconv.Itoa(int(why.retryAfter)) + " seconds"
}

// retryAfter returns the seconds to tell a refused client, or 0 if it is no use to retry.
func (o *Options) retryAfter(d decision.Decision) int32 {
	var wait int64
	switch {
	case d.Passes() || d.Outcome == decision.Keyless || d.Wait() == algorithms.Never:
		return 0
	case d.Outcome == decision.Unavailable:
		wait = time.Second.Milliseconds()
	default:
		wait = d.Wait()
	}
	if o.Jitter > 0 {
		wait += int64(rand.Float64() * o.Jitter * float64(wait))
	}
	return int32(max(1, headers.Seconds(wait)))
}

// refusal is what a refused client is told.
type refusal struct {
	*reason
	status     int
	retryAfter int32 // seconds; 0 if it is no use to retry
}

func (g *Gate) refuse(w http.ResponseWriter, r *http.Request, v *visit, from values) error {
	why := refusal{v.reason(), cmp.Or(v.reason().status, g.options.Status), v.retryAfter}
	if read, ok := from.(*withFields); ok && read.lacking != nil {
		why.reason = why.naming(read.lacking)
	}
	why.setRetryAfter(w)
	forbidCaching(w.Header())

	style, auto := g.options.Response, g.options.Response == RespondAuto
	// An error raised inside an error route would reach no route.
	if style == RespondError || auto && !isInErrorRoute(r) && g.place.HandlesError(r, why.status) {
		return caddyhttp.HandlerError{StatusCode: why.status, Err: errors.New(why.message())}
	}
	for _, name := range g.place.DeferredCaching() {
		// The site's value will replace the field in its usual spelling. Caches join both lines, and no-store wins.
		w.Header()[name] = []string{"no-store"}
	}
	switch {
	case style == RespondProblem:
		return why.writeProblem(w, v.violatedPolicies())
	case style == RespondOpenAI:
		return why.writeOpenAI(w)
	case auto && isGRPC(r):
		why.writeGRPC(w, r)
		return nil
	case style == RespondHTML || auto && r.Header.Get("Sec-Fetch-Dest") == "document":
		return why.writePage(w)
	}
	return why.writeJSON(w)
}

// forbidCaching undoes what a site sets for its pages, or a cache would serve one client's refusal to all.
func forbidCaching(h http.Header) {
	maps.DeleteFunc(h, func(name string, _ []string) bool { return routeinfo.DirectsCaches(name) })
	h["Cache-Control"] = []string{"no-store"}
}

func (why refusal) setRetryAfter(w http.ResponseWriter) {
	if why.retryAfter > 0 {
		w.Header().Set("Retry-After", strconv.Itoa(int(why.retryAfter)))
	}
}

func (v *visit) violatedPolicies() (names []string) {
	for i := range v.decision.Rates() {
		if v.decision.Status(i).Wait > 0 {
			names = append(names, v.policy().Names[i])
		}
	}
	return names
}
