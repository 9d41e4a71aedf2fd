// Package reply words the answers that a limiter gives a client itself.
package reply

import (
	"maps"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/body"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/routeinfo"
)

// Format is a way to refuse.
type Format string

// The choices of response.
const (
	Auto    Format = "auto"
	JSON    Format = "json"
	Problem Format = "problem"
	Error   Format = "error"
	HTML    Format = "html"
	OpenAI  Format = "openai"
)

// Reason is why a request is refused.
type Reason struct {
	code, problemType, title string
	status                   int    // 0 for the handler's own
	noRetry                  string // the message when there is no time to retry at
}

const problemTypes = "https://iana.org/assignments/http-problem-types#"

// The reasons that do not lie in a request's body.
var (
	OverLimit   = &Reason{"rate_limited", problemTypes + "quota-exceeded", "Quota exceeded", 0, "This request exceeds the limit"}
	Unavailable = &Reason{"limiter_unavailable", problemTypes + "temporary-reduced-capacity", "Temporarily reduced capacity", http.StatusServiceUnavailable, ""}
	Keyless     = &Reason{"missing_key", "about:blank", "Bad Request", http.StatusBadRequest, "The request's rate limit key is missing or ambiguous"}
)

var bodyReasons = map[body.Problem]*Reason{
	body.Unclear:  {"invalid_body", "about:blank", "Bad Request", http.StatusBadRequest, "The request's body is malformed or compressed, or gives a field in a list or in more than one way"},
	body.TooLarge: {"body_too_large", "about:blank", "Content Too Large", http.StatusRequestEntityTooLarge, "The request's body is too large"},
	body.TooSlow:  {"body_timeout", "about:blank", "Request Timeout", http.StatusRequestTimeout, "The request's body did not arrive in time"},
	body.NoRoom:   Unavailable,
}

// ReasonFor returns the reason to give for a body that could not be read.
func ReasonFor(problem body.Problem) *Reason { return bodyReasons[problem] }

// Status returns the reason's own HTTP status, or 0 if the handler chooses.
func (why *Reason) Status() int { return why.status }

// Naming returns a reason for a 400 that names the field at fault, since the client can mend that.
func (why *Reason) Naming(field *body.Field) *Reason {
	named := *why
	switch why {
	case Keyless:
		named.noRetry = "The request's body gives no " + field.String()
	case bodyReasons[body.Unclear]:
		named.noRetry = strings.Replace(why.noRetry, "a field", field.String(), 1)
	default:
		return why
	}
	return &named
}

// Refusal is what a refused client is told.
type Refusal struct {
	*Reason
	Status     int
	RetryAfter int32 // seconds; 0 if it is no use to retry

	// Reload, unless it is empty, is the URL that a browser is to load after a second.
	Reload string

	// Violated names the policies that refuse. Only a Problem lists them.
	Violated []string

	// These are only for OpenAI: the wait in milliseconds before jitter, and the end of a calendar window that refuses.
	Wait         int64
	QuotaReturns time.Time
}

// Message is the refusal in a sentence.
func (why Refusal) Message() string {
	switch why.RetryAfter {
	case 0:
		return why.noRetry
	case 1:
		return "Try again in 1 second"
	}
	return "Try again in " + strconv.Itoa(int(why.RetryAfter)) + " seconds"
}

// SetFields sets what every refusal carries, even one that an error route writes.
func (why Refusal) SetFields(h http.Header) {
	forbidCaching(h)
	if why.Reload != "" {
		// The Referer of the reload shows a browser that keeps no cookies.
		h["Refresh"], h["Referrer-Policy"] = []string{"1; url=" + why.Reload}, []string{"same-origin"}
	}
	if why.RetryAfter > 0 {
		h["Retry-After"] = []string{strconv.Itoa(int(why.RetryAfter))}
	}
}

// Write sends the refusal in any format but Error.
func (why Refusal) Write(w http.ResponseWriter, r *http.Request, format Format) error {
	switch {
	case format == Problem:
		return why.writeProblem(w)
	case format == OpenAI:
		return why.writeOpenAI(w)
	case format == Auto && isGRPC(r):
		why.writeGRPC(w, r)
		return nil
	case format == Auto && isConnect(r):
		return why.writeConnect(w, r)
	case format == HTML || format == Auto && r.Header.Get("Sec-Fetch-Dest") == "document":
		return why.writePage(w)
	}
	return why.writeJSON(w)
}

// forbidCaching undoes what a site sets for its pages, or a cache would serve one client's answer to all.
func forbidCaching(h http.Header) {
	maps.DeleteFunc(h, func(name string, _ []string) bool { return routeinfo.DirectsCaches(name) })
	h["Cache-Control"] = []string{"no-store"}
}
