package replay

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"
)

var noon = time.Date(2026, time.March, 1, 12, 0, 0, 0, time.UTC)

// hit is a request to log. Its zero value is GET example.com/ from 192.0.2.1 at noon.
type hit struct {
	at, took              int64 // milliseconds
	ip, method, host, uri string
	headers               string // the members of a JSON object
	extra                 string // more members of the entry, each with a comma before it
}

func (h hit) String() string {
	return fmt.Sprintf(`{"ts":%d,"logger":"http.log.access","request":{"remote_ip":"10.0.0.1","client_ip":%q,"method":%q,"host":%q,"uri":%q,"headers":{%s}},"duration":"%dms"%s}`+"\n",
		noon.UnixMilli()+h.at+h.took, cmp.Or(h.ip, "192.0.2.1"), cmp.Or(h.method, "GET"), cmp.Or(h.host, "example.com"), cmp.Or(h.uri, "/"), h.headers, h.took, h.extra)
}

func logOf(hits ...hit) string {
	var log strings.Builder
	for _, h := range hits {
		log.WriteString(h.String())
	}
	return log.String()
}

// from returns a request from ip at each of the times.
func from(ip string, times ...int64) (hits []hit) {
	for _, at := range times {
		hits = append(hits, hit{ip: ip, at: at})
	}
	return hits
}

// invoke pipes log into the command, whose arguments hold no spaces.
func invoke(log, args string) (string, error) {
	var out strings.Builder
	cmd := Command()
	cmd.SetArgs(append([]string{}, strings.Fields(args)...))
	cmd.SetIn(strings.NewReader(log))
	cmd.SetOut(&out)
	cmd.SetErr(io.Discard)
	err := cmd.Execute()
	return out.String(), err
}

func replayed(t *testing.T, log, args string) report {
	t.Helper()
	out, err := invoke(log, args+" --json")
	if err != nil {
		t.Fatalf("%s: %v", args, err)
	}
	var r report
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		t.Fatal(err)
	}
	return r
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
