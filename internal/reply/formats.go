package reply

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
)

// This file is the refusals that programs read. page.go has the one for people.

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

func writeJSON[Body jsonBody | problemBody | openAIBody | Usage](w http.ResponseWriter, status int, contentType string, body *Body) error {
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

// longestRetry is in seconds. Some of OpenAI's clients would sleep through any wait, in silence.
const longestRetry = 60

func (why Refusal) writeOpenAI(w http.ResponseWriter) error {
	var body openAIBody
	e := &body.Error
	e.Message, e.Type, e.Code = why.Message(), "invalid_request_error", why.code
	switch why.Reason {
	case OverLimit:
		e.Message, e.Type, e.Code = "Rate limit reached. "+e.Message, "rate_limit_error", "rate_limit_exceeded"
		w.Header().Set("X-Should-Retry", strconv.FormatBool(why.RetryAfter > 0 && why.RetryAfter <= longestRetry))
	case Unavailable:
		e.Type = "server_error"
	}
	return writeJSON(w, why.Status, "application/json", &body)
}

func isGRPC(r *http.Request) bool {
	return r.Method == http.MethodPost && strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc")
}

// gRPC's status codes.
const (
	grpcInvalidArgument   = "3"
	grpcResourceExhausted = "8"
	grpcUnavailable       = "14"
)

// writeGRPC sends a response that is only its trailers, which come as headers under a 200.
func (why Refusal) writeGRPC(w http.ResponseWriter, r *http.Request) {
	code, pushback := grpcInvalidArgument, "-1" // which forbids a retry
	switch why.Reason {
	case OverLimit:
		code = grpcResourceExhausted
	case Unavailable:
		code = grpcUnavailable
	}
	if why.RetryAfter > 0 {
		pushback = strconv.FormatInt(1000*int64(why.RetryAfter), 10)
	}
	w.Header().Set("Grpc-Status", code)
	w.Header().Set("Grpc-Message", why.Message())
	w.Header().Set("Grpc-Retry-Pushback-Ms", pushback)
	w.Header().Set("Content-Type", "application/grpc")
	if strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc-web") {
		w.Header().Set("Content-Type", "application/grpc-web+proto")
	}
	w.WriteHeader(http.StatusOK)
}
