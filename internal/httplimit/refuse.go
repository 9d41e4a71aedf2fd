package httplimit

import (
	"cmp"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/algorithms"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/headers"
	"github.com/caddyslidingratelimit/caddy-sliding-ratelimit/internal/limiter"
)

// Response is a way to refuse.
type Response string

// The choices of response.
const (
	RespondAuto    Response = "auto"
	RespondJSON    Response = "json"
	RespondProblem Response = "problem"
	RespondError   Response = "error"
)

// reason is why a request is refused. Its texts go into JSON as they are.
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
)

// retryAfter returns the seconds to tell a refused client, or 0 if it is no use to retry.
func (o *Options) retryAfter(t *limiter.Ticket) int64 {
	wait := int64(1000)
	if t.Verdict == limiter.Refused {
		wait = t.Wait()
	}
	if wait == algorithms.Never {
		return 0
	}
	if o.Jitter > 0 {
		wait += int64(rand.Float64() * o.Jitter * float64(wait))
	}
	return max(1, headers.Seconds(wait))
}

func (g *Gate) refuse(w http.ResponseWriter, r *http.Request, v *visit) error {
	why := overLimit
	if v.keyless {
		why = keyless
	} else if v.ticket.Verdict == limiter.Unavailable {
		why = unavailable
	}
	status := cmp.Or(why.status, g.options.Status)
	if v.retryAfter > 0 {
		w.Header()["Retry-After"] = []string{strconv.FormatInt(v.retryAfter, 10)}
	}

	style := g.options.Response
	// An error raised inside an error route would reach no route.
	if style == RespondError || style == RespondAuto && g.place.HasErrorRoutes(r) && r.Context().Value(caddyhttp.ErrorCtxKey) == nil {
		return caddyhttp.HandlerError{StatusCode: status, Err: errors.New(string(why.appendMessage(nil, v.retryAfter)))}
	}

	body := make([]byte, 0, 96)
	if style == RespondProblem {
		w.Header()["Content-Type"] = []string{"application/problem+json"}
		body = append(body, `{"type":"`+why.problemType+`","title":"`+why.title+`","status":`+strconv.Itoa(status)+violatedPolicies(v)+`,"detail":"`...)
	} else {
		w.Header()["Content-Type"] = []string{"application/json"}
		body = append(append(append(body, `{"error":"`...), why.code...), `","message":"`...)
	}
	body = append(why.appendMessage(body, v.retryAfter), '"')
	if v.retryAfter > 0 {
		body = strconv.AppendInt(append(body, `,"retry_after":`...), v.retryAfter, 10)
	}
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '}')) // a client that has left is not an error
	return nil
}

func (why *reason) appendMessage(text []byte, retryAfter int64) []byte {
	switch retryAfter {
	case 0:
		return append(text, why.noRetry...)
	case 1:
		return append(text, "Try again in 1 second"...)
	}
	return append(strconv.AppendInt(append(text, "Try again in "...), retryAfter, 10), " seconds"...)
}

func violatedPolicies(v *visit) string {
	var names []string
	for i, s := range v.ticket.Statuses {
		if s.Wait > 0 {
			names = append(names, v.plan.policy.Names[i])
		}
	}
	if names == nil {
		return ""
	}
	list, _ := json.Marshal(names)
	return `,"violated-policies":` + string(list)
}
