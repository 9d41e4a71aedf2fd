package reply

import (
	"encoding/json"
	"net/http"
	"strconv"
)

// This file is the refusals in JSON. rpc.go has those of gRPC and Connect, and page.go the one for people.

type jsonBody struct {
	Error      string `json:"error"`
	Message    string `json:"message"`
	RetryAfter int32  `json:"retry_after,omitempty"`
}

// problemBody is an RFC 9457 problem.
type problemBody struct {
	Type             string   `json:"type"`
	Title            string   `json:"title"`
	Status           int      `json:"status"`
	ViolatedPolicies []string `json:"violated-policies,omitempty"`
	Detail           string   `json:"detail"`
	RetryAfter       int32    `json:"retry_after,omitempty"`
}

type openAIBody struct {
	Error struct {
		Message string  `json:"message"`
		Type    string  `json:"type"`
		Param   *string `json:"param"`
		Code    string  `json:"code"`
	} `json:"error"`
}

func writeJSON[Body jsonBody | problemBody | openAIBody | connectError | Usage](w http.ResponseWriter, status int, contentType string, body *Body) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	writeBody(w, status, contentType, text)
	return nil
}

func writeBody(w http.ResponseWriter, status int, contentType string, body []byte) {
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(status)
	_, _ = w.Write(body) // a client that has left is not an error
}

func (why Refusal) writeJSON(w http.ResponseWriter) error {
	return writeJSON(w, why.Status, "application/json", &jsonBody{why.code, why.Message(), why.RetryAfter})
}

func (why Refusal) writeProblem(w http.ResponseWriter) error {
	return writeJSON(w, why.Status, "application/problem+json", &problemBody{why.problemType, why.title, why.Status, why.Violated, why.Message(), why.RetryAfter})
}

// OpenAI's clients take a wait of under a minute at its word. Through a longer one, some would sleep
// in silence and others retry at once. A window of a minute can give a wait that rounding has made longer.
const longestRetry, roundedMinute = 59_999, 61_000

func (why Refusal) writeOpenAI(w http.ResponseWriter) error {
	var body openAIBody
	e := &body.Error
	e.Message, e.Type, e.Code = why.Message(), "invalid_request_error", why.code
	switch why.Reason {
	case OverLimit:
		e.Message, e.Type, e.Code = "Rate limit reached. "+e.Message, "rate_limit_error", "rate_limit_exceeded"
		if !why.QuotaReturns.IsZero() {
			e.Message = "The quota is spent until " + why.QuotaReturns.UTC().Format("2006-01-02 15:04 MST")
			e.Type, e.Code = "insufficient_quota", "insufficient_quota"
		}
		retry := why.RetryAfter > 0 && why.Wait <= roundedMinute
		if w.Header().Set("X-Should-Retry", strconv.FormatBool(retry)); retry {
			w.Header().Set("Retry-After-Ms", strconv.Itoa(min(1000*int(why.RetryAfter), longestRetry)))
		}
	case Unavailable:
		e.Type = "server_error"
	}
	return writeJSON(w, why.Status, "application/json", &body)
}
