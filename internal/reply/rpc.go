package reply

import (
	"encoding/binary"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
)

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

const connectStream = "application/connect+"

func isConnect(r *http.Request) bool {
	return r.Header["Connect-Protocol-Version"] != nil || strings.HasPrefix(r.Header.Get("Content-Type"), connectStream) ||
		r.Method == http.MethodGet && strings.Contains(r.URL.RawQuery, "connect=v1")
}

type connectError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// writeConnect sends an error as JSON, or for a stream as its last message under a 200.
func (why Refusal) writeConnect(w http.ResponseWriter, r *http.Request) error {
	failure := connectError{"invalid_argument", why.Message()}
	switch why.Reason {
	case OverLimit:
		failure.Code = "resource_exhausted"
	case Unavailable:
		failure.Code = "unavailable"
	}
	codec, isStream := strings.CutPrefix(r.Header.Get("Content-Type"), connectStream)
	if !isStream {
		return writeJSON(w, why.Status, "application/json", &failure)
	}
	if codec != "json" {
		codec = "proto"
	}
	const endOfStream = 2
	message, err := json.Marshal(map[string]connectError{"error": failure})
	writeBody(w, http.StatusOK, connectStream+codec, append(binary.BigEndian.AppendUint32([]byte{endOfStream}, uint32(len(message))), message...))
	return err
}
